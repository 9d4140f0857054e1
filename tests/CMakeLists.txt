find_package(GTest REQUIRED)

add_library(llmtrain_test_support STATIC support/main.cpp support/support.cpp)
target_include_directories(llmtrain_test_support PUBLIC ${CMAKE_CURRENT_SOURCE_DIR})
target_compile_definitions(llmtrain_test_support PRIVATE LLMTRAIN_ROOT="${PROJECT_SOURCE_DIR}")
target_link_libraries(llmtrain_test_support PUBLIC llmtrain_parallel GTest::gtest GTest::gmock
                      ZLIB::ZLIB PkgConfig::zstd)

# One program per layer. Suites named *OnRanks run a second time, on three ranks.
foreach(layer core deck device kernels parallel io data model train)
  file(GLOB_RECURSE sources CONFIGURE_DEPENDS ${layer}/*.cpp)
  add_executable(${layer}_tests ${sources})
  target_link_libraries(${layer}_tests PRIVATE llmtrain_${layer} llmtrain_test_support)
  add_test(NAME ${layer} COMMAND ${layer}_tests)
  if(layer MATCHES "^(parallel|io|data|train)$")
    add_test(NAME ${layer}_on_3_ranks
             COMMAND ${MPIEXEC_EXECUTABLE} -n 3 --oversubscribe --allow-run-as-root --bind-to none
                     $<TARGET_FILE:${layer}_tests> --gtest_filter=*OnRanks*)
  endif()
endforeach()

# The parsers under seeded mutations, and under libFuzzer.
add_library(llmtrain_parsers STATIC fuzz/parsers.cpp fuzz/mutate.cpp)
target_link_libraries(llmtrain_parsers PUBLIC llmtrain_data llmtrain_test_support)
add_executable(fuzz_tests fuzz/limits_test.cpp fuzz/mutations_test.cpp)
target_link_libraries(fuzz_tests PRIVATE llmtrain_parsers)
add_test(NAME fuzz COMMAND fuzz_tests)
if(LLMTRAIN_FUZZ)
  add_executable(fuzzer fuzz/fuzzer.cpp)
  target_link_libraries(fuzzer PRIVATE llmtrain_parsers -fsanitize=fuzzer)
endif()

# Stands in for the driver's libnvidia-ml.so.1.
add_library(mock_nvml MODULE support/mock_nvml.cpp)
add_dependencies(train_tests mock_nvml)
target_compile_definitions(train_tests PRIVATE LLMTRAIN_MOCK_NVML="$<TARGET_FILE:mock_nvml>")

# As on a processor without bf16 instructions.
add_test(NAME kernels_without_avx512 COMMAND kernels_tests --gtest_filter=*Products*:*Attending*)
set_tests_properties(kernels_without_avx512 PROPERTIES ENVIRONMENT DNNL_MAX_CPU_ISA=AVX2)

foreach(layer kernels model)
  add_test(NAME ${layer}_rehearsed COMMAND ${layer}_tests)
  set_tests_properties(${layer}_rehearsed PROPERTIES ENVIRONMENT LLMTRAIN_TEST_DEVICE=late)
endforeach()

# A rank that fails alone leaves the others waiting.
get_property(all_tests DIRECTORY PROPERTY TESTS)
set_tests_properties(${all_tests} PROPERTIES TIMEOUT 300)
