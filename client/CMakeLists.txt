nibble_library(nibble_client SOURCES client.cc DEPS nibble_base nibble_proto)

add_subdirectory(command)
