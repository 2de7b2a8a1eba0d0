nibble_library(nibble_engine SOURCES engine.cc DEPS nibble_scheduler)
