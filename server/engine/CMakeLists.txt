nibble_library(nibble_engine
  SOURCES engine.cc watchdog.cc
  DEPS nibble_base nibble_scheduler nibble_seam)
