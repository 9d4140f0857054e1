cmake_minimum_required(VERSION 3.22)
project(llmtrain VERSION 0.1.0 LANGUAGES C CXX)

option(LLMTRAIN_TESTS "Build the unit tests" ON)
option(LLMTRAIN_CUDA "Build the CUDA back end" OFF)
option(LLMTRAIN_SANITIZE "Build with AddressSanitizer and UndefinedBehaviorSanitizer" OFF)
option(LLMTRAIN_FUZZ "As LLMTRAIN_SANITIZE, and for libFuzzer, which needs Clang" OFF)
option(LLMTRAIN_WERROR "Treat warnings as errors" OFF)
set(LLMTRAIN_CPU "portable" CACHE STRING "portable, or the one processor to build for, by its -march")

if(NOT CMAKE_BUILD_TYPE)
  set(CMAKE_BUILD_TYPE Release CACHE STRING "Build type" FORCE)
endif()
set(CMAKE_CXX_STANDARD 20)
set(CMAKE_CXX_STANDARD_REQUIRED ON)
set(CMAKE_CXX_EXTENSIONS OFF)
set(CMAKE_EXPORT_COMPILE_COMMANDS ON)

include(cmake/Dependencies.cmake)
include(cmake/Layers.cmake)

llmtrain_layer(core PUBLIC fmt::fmt Random123 PRIVATE Eigen3::Eigen PkgConfig::xxhash)
llmtrain_layer(deck PUBLIC llmtrain_core)
llmtrain_layer(device PUBLIC llmtrain_core PRIVATE Kokkos::kokkos OpenMP::OpenMP_CXX)
llmtrain_layer(kernels PUBLIC llmtrain_device PRIVATE Eigen3::Eigen oneDNN)
llmtrain_layer(parallel PUBLIC llmtrain_device MPI::MPI_C)
llmtrain_layer(io PUBLIC llmtrain_parallel nlohmann_json::nlohmann_json
               PRIVATE HDF5::HDF5 ZLIB::ZLIB PkgConfig::zstd PkgConfig::zip)
llmtrain_layer(data PUBLIC llmtrain_deck llmtrain_io
               PRIVATE simdjson::simdjson PkgConfig::pcre2 PkgConfig::utf8proc PkgConfig::xxhash
                       OpenMP::OpenMP_CXX)
llmtrain_layer(model PUBLIC llmtrain_kernels llmtrain_data)
llmtrain_layer(train PUBLIC llmtrain_model)
llmtrain_layer(recipes PUBLIC llmtrain_train PRIVATE Eigen3::Eigen)
include(cmake/Kernels.cmake)
include(cmake/Nccl.cmake)
include(cmake/Cudnn.cmake)

add_executable(llmtrain src/app/main.cpp src/app/command_line.cpp)
target_link_libraries(llmtrain PRIVATE llmtrain_recipes CLI11::CLI11)
target_compile_definitions(llmtrain PRIVATE LLMTRAIN_VERSION="${PROJECT_VERSION}")
include(cmake/Install.cmake)

if(LLMTRAIN_TESTS)
  enable_testing()
  add_subdirectory(tests)
endif()
