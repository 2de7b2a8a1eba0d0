# Sets NIBBLE_NVCC to a CUDA compiler of version 12.8 or later, if there is one. Distributions
# package older ones. With `cmake -P`, as scripts/setup runs it, it prints the path.
function(nibble_check_nvcc result path)
  execute_process(COMMAND ${path} --version OUTPUT_VARIABLE text ERROR_QUIET)
  if(NOT text MATCHES "release ([0-9.]+)" OR CMAKE_MATCH_1 VERSION_LESS 12.8)
    set(${result} FALSE PARENT_SCOPE)
  endif()
endfunction()

if(DEFINED ENV{CUDACXX})
  set(NIBBLE_NVCC $ENV{CUDACXX})
endif()
cmake_path(GET CMAKE_CURRENT_LIST_DIR PARENT_PATH nibble_root)
find_program(NIBBLE_NVCC nvcc HINTS ${nibble_root}/.tools/cuda/bin PATHS /usr/local/cuda/bin
             VALIDATOR nibble_check_nvcc NO_CACHE)

if(CMAKE_SCRIPT_MODE_FILE AND NIBBLE_NVCC)
  message(${NIBBLE_NVCC})
endif()
