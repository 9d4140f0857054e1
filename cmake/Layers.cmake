# Settings that every target of the project shares.
add_library(llmtrain_options INTERFACE)
target_include_directories(llmtrain_options INTERFACE ${PROJECT_SOURCE_DIR}/include
                                                      ${PROJECT_SOURCE_DIR}/src)
target_compile_definitions(llmtrain_options INTERFACE OMPI_SKIP_MPICXX MPICH_SKIP_MPICXX)
set(host_options -Wall -Wextra -Wshadow -Wno-missing-field-initializers)
if(LLMTRAIN_WERROR)
  list(APPEND host_options -Werror)
endif()
if(LLMTRAIN_FUZZ)
  list(APPEND host_options -fsanitize=fuzzer-no-link)
endif()
if(LLMTRAIN_SANITIZE OR LLMTRAIN_FUZZ)
  set(sanitizers -fsanitize=address,undefined -fno-sanitize-recover=all)
  list(APPEND host_options ${sanitizers} -fno-omit-frame-pointer)
  target_link_options(llmtrain_options INTERFACE ${sanitizers})
endif()
target_compile_options(llmtrain_options INTERFACE "$<$<COMPILE_LANGUAGE:CXX>:${host_options}>")

# Builds src/<name>/ as the library llmtrain_<name>; the other arguments are what it links.
# Folders named cuda/ belong to the CUDA build alone.
function(llmtrain_layer name)
  file(GLOB_RECURSE sources CONFIGURE_DEPENDS ${PROJECT_SOURCE_DIR}/src/${name}/*.cpp)
  list(FILTER sources EXCLUDE REGEX "/src/${name}/cuda/")
  add_library(llmtrain_${name} STATIC ${sources})
  target_link_libraries(llmtrain_${name} PUBLIC llmtrain_options ${ARGN})
endfunction()
