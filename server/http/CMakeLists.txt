nibble_library(nibble_http SOURCES http_server.cc DEPS nibble_base Boost::headers)
