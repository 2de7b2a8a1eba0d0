nibble_library(nibble_log
  SOURCES log.cc log_queue.cc
  DEPS nibble_base nibble_text nlohmann_json::nlohmann_json spdlog::spdlog)
