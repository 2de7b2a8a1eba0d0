nibble_test_library(nibble_test_support SOURCES files.cc DEPS nibble_base)
