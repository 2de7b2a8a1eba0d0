# XGrammar, from the sources that scripts/setup fetches. Its own CMake insists on Python bindings.
set(xgrammar_root ${PROJECT_SOURCE_DIR}/.tools/xgrammar)
if(NOT EXISTS ${xgrammar_root})
  message(FATAL_ERROR "${xgrammar_root} is missing. Run scripts/setup.")
endif()
file(GLOB_RECURSE xgrammar_sources CONFIGURE_DEPENDS ${xgrammar_root}/cpp/*.cc)

add_library(xgrammar STATIC EXCLUDE_FROM_ALL ${xgrammar_sources})
set_target_properties(xgrammar PROPERTIES CXX_STANDARD 17)
target_compile_options(xgrammar PRIVATE -w)
target_include_directories(xgrammar SYSTEM
  PUBLIC ${xgrammar_root}/include ${xgrammar_root}/3rdparty/dlpack/include
  PRIVATE ${xgrammar_root}/3rdparty/picojson)
target_link_libraries(xgrammar PUBLIC Threads::Threads)
