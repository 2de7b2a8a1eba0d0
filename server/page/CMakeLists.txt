# The page's files become string literals. A change to one of them configures the build again.
set(literals "")
foreach(name index.html chat.css chat.js api.js images.js markdown.js)
  file(READ ${name} text)
  string(APPEND literals "File{\"${name}\", R\"nibble_page(${text})nibble_page\"},\n")
  set_property(DIRECTORY APPEND PROPERTY CMAKE_CONFIGURE_DEPENDS ${name})
endforeach()
file(CONFIGURE OUTPUT page_files.inc CONTENT "@literals@" @ONLY)

nibble_library(nibble_page SOURCES page.cc DEPS nibble_http)
target_include_directories(nibble_page PRIVATE ${CMAKE_CURRENT_BINARY_DIR})
