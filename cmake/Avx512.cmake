# A second copy of the kernels, which device::run_on_host picks where the processor has AVX-512.
add_library(llmtrain_avx512 OBJECT)
compile_kernels_again(llmtrain_avx512 avx512 cpp)
target_link_libraries(llmtrain_avx512 PRIVATE llmtrain_device Eigen3::Eigen)
target_compile_options(llmtrain_avx512 PRIVATE ${vector_options} -march=x86-64-v4
                       $<$<CXX_COMPILER_ID:GNU>:-fno-gnu-unique>)
target_compile_definitions(llmtrain_avx512 PRIVATE LLMTRAIN_FOR_AVX512)
target_compile_definitions(llmtrain_device PUBLIC LLMTRAIN_WITH_AVX512)

# The linker keeps one copy of each inline function, and might give all callers the AVX-512 one. So
# these objects become one, in which only the operations' entry points have global names.
# That fails for names of GCC's "unique" kind, hence the option above.
set(sealed ${PROJECT_BINARY_DIR}/avx512/sealed.o)
add_custom_command(
  OUTPUT ${sealed}
  COMMAND ${CMAKE_LINKER} -r --force-group-allocation -o ${sealed} $<TARGET_OBJECTS:llmtrain_avx512>
  COMMAND ${CMAKE_OBJCOPY} --wildcard --keep-global-symbol=*3runE*Avx512Queue* ${sealed}
  DEPENDS llmtrain_avx512 $<TARGET_OBJECTS:llmtrain_avx512>
  COMMAND_EXPAND_LISTS VERBATIM)
target_sources(llmtrain_kernels PRIVATE ${sealed})
