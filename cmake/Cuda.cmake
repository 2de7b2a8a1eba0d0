# Sets NIBBLE_HAS_CUDA, and enables the language where there is a compiler.
set(NIBBLE_CUDA AUTO CACHE STRING "Build the CUDA back end: ON, OFF, or AUTO (if nvcc is found)")
set(NIBBLE_CUDA_ARCHITECTURES native CACHE STRING
    "native (this host's GPUs, else 90), or a list such as 80;90;120-virtual")

# This host's compute capabilities, such as 89. A card that is too old counts as 80, so that the
# server builds and says so itself.
function(nibble_host_architectures result)
  find_program(smi nvidia-smi PATHS /usr/lib/wsl/lib NO_CACHE)
  execute_process(COMMAND ${smi} --query-gpu=compute_cap --format=csv,noheader
                  OUTPUT_VARIABLE text RESULT_VARIABLE status ERROR_QUIET)
  string(REGEX MATCHALL "[0-9]+\\.[0-9]" found "${text}")
  if(NOT status EQUAL 0 OR NOT found)
    set(found 9.0)
  endif()
  list(TRANSFORM found REPLACE "^[0-7]\\..$" 8.0)
  list(TRANSFORM found REPLACE "\\." "")
  list(REMOVE_DUPLICATES found)
  set(${result} ${found} PARENT_SCOPE)
endfunction()

set(NIBBLE_HAS_CUDA OFF)
if(NIBBLE_CUDA)
  include(${CMAKE_CURRENT_LIST_DIR}/FindNvcc.cmake)
  if(NIBBLE_NVCC)
    set(CMAKE_CUDA_COMPILER ${NIBBLE_NVCC} CACHE FILEPATH "CUDA compiler")
  endif()
  if(CMAKE_CUDA_COMPILER)
    set(NIBBLE_HAS_CUDA ON)
  elseif(NOT NIBBLE_CUDA STREQUAL "AUTO")
    message(FATAL_ERROR "NIBBLE_CUDA is ON, but there is no nvcc 12.8+. Run scripts/setup nvcc.")
  endif()
endif()

if(NIBBLE_HAS_CUDA)
  set(CMAKE_CUDA_ARCHITECTURES ${NIBBLE_CUDA_ARCHITECTURES})
  if(NIBBLE_CUDA_ARCHITECTURES STREQUAL "native")
    nibble_host_architectures(CMAKE_CUDA_ARCHITECTURES)
  endif()
  # A plain number is machine code without PTX, and Hopper's needs the "a" for wgmma.
  list(TRANSFORM CMAKE_CUDA_ARCHITECTURES REPLACE "^90$" 90a)
  list(TRANSFORM CMAKE_CUDA_ARCHITECTURES APPEND -real REGEX "^[0-9]+a?$")
  message(STATUS "CUDA architectures: ${CMAKE_CUDA_ARCHITECTURES}")

  set(CMAKE_CUDA_RUNTIME_LIBRARY Static)
  enable_language(CUDA)
  # Debian 12's CMake, 3.25.1, does not know nvcc's flag for C++20.
  set(CMAKE_CUDA20_STANDARD_COMPILE_OPTION -std=c++20)
  set(CMAKE_CUDA20_EXTENSION_COMPILE_OPTION -std=c++20)
  set(CMAKE_CUDA_STANDARD 20)
  set(CMAKE_CUDA_STANDARD_REQUIRED ON)
  # Only sm_90a compiles without a spill, so NIBBLE_WERROR leaves nvcc alone for any other list.
  if(NOT CMAKE_CUDA_ARCHITECTURES STREQUAL "90a-real")
    set(CMAKE_CUDA_COMPILE_OPTIONS_WARNING_AS_ERROR "")
  endif()
  # ccache knows a compiler by its file's time, and pip gives that file the time of installation.
  cmake_path(IS_PREFIX PROJECT_SOURCE_DIR ${CMAKE_CUDA_COMPILER} nvcc_is_from_pip)
  if(NIBBLE_CCACHE AND nvcc_is_from_pip)
    list(INSERT CMAKE_CUDA_COMPILER_LAUNCHER -1 CCACHE_COMPILERCHECK=content)
  endif()
endif()
