nibble_library(nibble_client SOURCES client.cc DEPS nibble_base nibble_proto)

add_subdirectory(command)
target_compile_features(nibble_client PUBLIC cxx_std_20)
