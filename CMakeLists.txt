cmake_minimum_required(VERSION 3.25)
project(nibble VERSION 0.1.0 LANGUAGES C CXX)

option(NIBBLE_BUILD_TESTS "Define the test and benchmark targets" ON)

include(cmake/Toolchain.cmake)
include(cmake/Cuda.cmake)
include(cmake/Targets.cmake)
include(cmake/Dependencies.cmake)
include(cmake/PrecompiledHeaders.cmake)

add_subdirectory(base)
add_subdirectory(proto)
add_subdirectory(kernels)
add_subdirectory(backend)
add_subdirectory(server)
add_subdirectory(client)
include(cmake/Install.cmake)

if(NIBBLE_BUILD_TESTS)
  enable_testing()
  add_subdirectory(tests)
  add_subdirectory(bench)
endif()
