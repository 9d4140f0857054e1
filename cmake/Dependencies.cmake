set(MPI_CXX_SKIP_MPICXX ON)
find_package(MPI REQUIRED COMPONENTS C)
find_package(OpenMP REQUIRED COMPONENTS CXX)

set(HDF5_PREFER_PARALLEL ON)
find_package(HDF5 REQUIRED COMPONENTS C)
if(NOT HDF5_IS_PARALLEL)
  message(FATAL_ERROR "The HDF5 in ${HDF5_INCLUDE_DIRS} is serial. Set HDF5_ROOT to a parallel one.")
endif()

find_package(CLI11 REQUIRED)
# Asking for 3.4 would exclude Eigen 5.
find_package(Eigen3 REQUIRED NO_MODULE)
if(Eigen3_VERSION VERSION_LESS 3.4)
  message(FATAL_ERROR "Eigen ${Eigen3_VERSION} is too old; 3.4 is needed.")
endif()
find_package(fmt REQUIRED)
find_package(nlohmann_json REQUIRED)
find_package(simdjson REQUIRED)
find_package(ZLIB REQUIRED)

find_package(PkgConfig REQUIRED)
pkg_check_modules(pcre2 REQUIRED IMPORTED_TARGET libpcre2-8)
pkg_check_modules(utf8proc REQUIRED IMPORTED_TARGET libutf8proc)
pkg_check_modules(xxhash REQUIRED IMPORTED_TARGET libxxhash)
pkg_check_modules(zip REQUIRED IMPORTED_TARGET libzip)
pkg_check_modules(zstd REQUIRED IMPORTED_TARGET libzstd)

find_path(RANDOM123_INCLUDE_DIR Random123/threefry.h REQUIRED)
add_library(Random123 INTERFACE IMPORTED)
target_include_directories(Random123 INTERFACE ${RANDOM123_INCLUDE_DIR})

# Debian's DNNL package file asks for OpenCL, which the CPU engine does not need.
find_path(DNNL_INCLUDE_DIR dnnl.hpp REQUIRED)
find_library(DNNL_LIBRARY dnnl REQUIRED)
add_library(oneDNN INTERFACE IMPORTED)
target_include_directories(oneDNN INTERFACE ${DNNL_INCLUDE_DIR})
target_link_libraries(oneDNN INTERFACE ${DNNL_LIBRARY})

# A site's own Kokkos comes first. Debian's is 3.4 inside Trilinos, under other names.
find_package(Kokkos 3.7 QUIET)
if(NOT TARGET Kokkos::kokkos)
  find_path(KOKKOS_INCLUDE_DIR Kokkos_Core.hpp PATH_SUFFIXES trilinos kokkos REQUIRED)
  find_library(KOKKOS_LIBRARY NAMES kokkoscore trilinos_kokkoscore REQUIRED)
  add_library(Kokkos::kokkos INTERFACE IMPORTED)
  target_include_directories(Kokkos::kokkos INTERFACE ${KOKKOS_INCLUDE_DIR})
  target_link_libraries(Kokkos::kokkos INTERFACE ${KOKKOS_LIBRARY} ${CMAKE_DL_LIBS})
endif()
