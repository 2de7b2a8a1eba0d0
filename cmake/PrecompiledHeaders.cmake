# Nearly every source includes these headers, and parsing them is a quarter of a build. Sources still
# include what they use: clang-tidy and other compilers go without.
set(CMAKE_PCH_WARN_INVALID OFF)  # A source with flags of its own simply parses them.
if(NOT CMAKE_CXX_COMPILER_ID STREQUAL GNU)
  set(CMAKE_DISABLE_PRECOMPILE_HEADERS ON)
endif()

# Declares a target that others name in nibble_use_headers. Further arguments are more headers.
function(nibble_precompile name)
  file(CONFIGURE OUTPUT ${name}.cc CONTENT "")
  add_library(${name} OBJECT ${CMAKE_CURRENT_BINARY_DIR}/${name}.cc)
  target_link_libraries(${name} PRIVATE absl::statusor)
  target_precompile_headers(${name} PRIVATE
    <algorithm> <chrono> <filesystem> <functional> <map> <memory> <mutex> <optional> <set> <span>
    <string> <vector> <absl/status/statusor.h> <absl/strings/str_cat.h> ${ARGN})
endfunction()

function(nibble_use_headers name headers)
  if(CMAKE_DISABLE_PRECOMPILE_HEADERS)
    return()
  endif()
  target_precompile_headers(${name} REUSE_FROM ${headers})
  # For ccache.
  target_compile_options(${name} PRIVATE "$<$<COMPILE_LANGUAGE:CXX>:-fpch-preprocess>")
endfunction()

nibble_precompile(nibble_headers)
