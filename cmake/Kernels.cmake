# A kernel's source is the .cpp that includes kernels/kernel.hpp. It alone is compiled for each
# vector width of the compute nodes, and once more by nvcc.
file(GLOB candidates CONFIGURE_DEPENDS ${PROJECT_SOURCE_DIR}/src/kernels/*.cpp)
set(kernel_sources)
foreach(source ${candidates})
  file(STRINGS ${source} includes_kernel REGEX "#include \"kernels/kernel.hpp\"")
  if(includes_kernel)
    list(APPEND kernel_sources ${source})
  endif()
endforeach()

function(compile_kernels_again target folder extension)
  foreach(source ${kernel_sources})
    cmake_path(GET source STEM name)
    file(CONFIGURE OUTPUT ${folder}/${name}.${extension} CONTENT "#include \"${source}\"\n")
    target_sources(${target} PRIVATE ${PROJECT_BINARY_DIR}/${folder}/${name}.${extension})
  endforeach()
endfunction()

# Without errno and traps, loops over lanes vectorise.
set(vector_options -fno-math-errno -fno-trapping-math -ffp-contract=fast -fopenmp-simd)
if(CMAKE_CXX_COMPILER_ID STREQUAL "GNU")
  # GCC 12 warns about its own AVX-512 header.
  list(APPEND vector_options -Wno-uninitialized -Wno-maybe-uninitialized)
endif()
if(CMAKE_SYSTEM_PROCESSOR MATCHES "x86_64|AMD64")
  list(APPEND vector_options -mprefer-vector-width=512)
  if(LLMTRAIN_CPU STREQUAL "portable")
    include(cmake/Avx512.cmake)
    list(APPEND vector_options -march=x86-64-v3)
  endif()
endif()
if(NOT LLMTRAIN_CPU STREQUAL "portable")
  list(APPEND vector_options -march=${LLMTRAIN_CPU})
endif()
set_source_files_properties(${kernel_sources} PROPERTIES COMPILE_OPTIONS "${vector_options}")
target_compile_definitions(llmtrain_device PRIVATE LLMTRAIN_CPU="${LLMTRAIN_CPU}")

if(NOT LLMTRAIN_CUDA)
  return()
endif()

if(DEFINED CMAKE_CUDA_ARCHITECTURES OR DEFINED ENV{CUDAARCHS})
  enable_language(CUDA)
else()
  enable_language(CUDA)
  # Ampere, whose code Ada runs too, Hopper and Blackwell. Later GPUs compile the last one's PTX.
  set(gpus 80-real 90-real 100)
  if(CMAKE_CUDA_COMPILER_VERSION VERSION_LESS 12.8)
    set(gpus 80-real 90)
  endif()
  set(CMAKE_CUDA_ARCHITECTURES ${gpus} CACHE STRING "GPU architectures" FORCE)
endif()
set_target_properties(llmtrain_kernels PROPERTIES CUDA_ARCHITECTURES "${CMAKE_CUDA_ARCHITECTURES}")
# CMake learnt this flag in 3.25.2.
set(CMAKE_CUDA20_STANDARD_COMPILE_OPTION -std=c++20)
set(CMAKE_CUDA20_EXTENSION_COMPILE_OPTION -std=c++20)
find_package(CUDAToolkit 12.0 REQUIRED)

compile_kernels_again(llmtrain_kernels cuda cu)
# fmt 9 turns constexpr off under nvcc, and then fails its own compile-time checks.
target_compile_options(llmtrain_kernels PRIVATE
                       "$<$<COMPILE_LANGUAGE:CUDA>:--expt-relaxed-constexpr;-DFMT_USE_CONSTEXPR=1>")
# A kernel that spills registers or keeps an array in local memory is a fault.
set(ptxas_options --warn-on-spills,--warn-on-local-memory-usage)
if(LLMTRAIN_WERROR)
  string(APPEND ptxas_options ,--warning-as-error)
endif()
target_compile_options(llmtrain_kernels PRIVATE "$<$<COMPILE_LANGUAGE:CUDA>:-Xptxas=${ptxas_options}>")

foreach(layer device kernels)
  file(GLOB sources CONFIGURE_DEPENDS ${PROJECT_SOURCE_DIR}/src/${layer}/cuda/*.cpp)
  target_sources(llmtrain_${layer} PRIVATE ${sources})
  target_link_libraries(llmtrain_${layer} PRIVATE CUDA::cudart_static CUDA::cublasLt)
endforeach()
list(JOIN CMAKE_CUDA_ARCHITECTURES " " gpus)
target_compile_definitions(llmtrain_device PUBLIC LLMTRAIN_WITH_CUDA PRIVATE LLMTRAIN_GPUS="${gpus}")
