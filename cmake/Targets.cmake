# How a folder declares its target: nibble_library(name SOURCES a.cc DEPS nibble_base), and alike.

function(nibble_configure_target name)
  cmake_parse_arguments(ARG "" "" "SOURCES;DEPS" ${ARGN})
  target_sources(${name} PRIVATE ${ARG_SOURCES})
  target_include_directories(${name} PUBLIC ${PROJECT_SOURCE_DIR})
  target_link_libraries(${name} PUBLIC ${ARG_DEPS})
  target_compile_options(${name} PRIVATE "$<$<COMPILE_LANGUAGE:CXX>:${NIBBLE_WARNINGS}>")
endfunction()

function(nibble_library name)
  add_library(${name} STATIC)
  nibble_configure_target(${name} ${ARGN})
  nibble_use_headers(${name} nibble_headers)
  set_target_properties(${name} PROPERTIES COMPILE_WARNING_AS_ERROR ${NIBBLE_WERROR})
endfunction()

function(nibble_program name)
  add_executable(${name})
  nibble_configure_target(${name} ${ARGN})
  nibble_use_headers(${name} nibble_headers)
  set_target_properties(${name} PROPERTIES COMPILE_WARNING_AS_ERROR ${NIBBLE_WERROR})
endfunction()

# Code that only tests use. It is compiled without optimization, which halves its build time.
function(nibble_test_library name)
  add_library(${name} STATIC)
  nibble_configure_target(${name} ${ARGN})
  target_link_libraries(${name} PUBLIC GTest::gmock)
  nibble_use_headers(${name} nibble_test_headers)
  target_compile_options(${name} PRIVATE "$<$<COMPILE_LANGUAGE:CXX>:-O0>")
endfunction()

# A GoogleTest program, run by ctest as a whole. The target `tests` builds them all.
function(nibble_test name)
  add_executable(${name})
  nibble_configure_target(${name} ${ARGN})
  target_link_libraries(${name} PRIVATE nibble_test_support GTest::gmock_main)
  nibble_use_headers(${name} nibble_test_headers)
  target_compile_options(${name} PRIVATE "$<$<COMPILE_LANGUAGE:CXX>:-O0>")
  add_test(NAME ${name} COMMAND ${name} WORKING_DIRECTORY ${PROJECT_SOURCE_DIR})
  add_dependencies(tests ${name})
endfunction()

# A benchmark program. The target `benchmarks` builds them all.
function(nibble_benchmark name)
  nibble_program(${name} ${ARGN})
  add_dependencies(benchmarks ${name})
endfunction()
