nibble_library(nibble_net
  SOURCES descriptors.cc listen_address.cc
  DEPS nibble_base nibble_log)
