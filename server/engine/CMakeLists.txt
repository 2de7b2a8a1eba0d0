nibble_library(nibble_engine SOURCES engine.cc watchdog.cc DEPS nibble_scheduler)
