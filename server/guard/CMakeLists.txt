nibble_library(nibble_guard
  SOURCES api_keys.cc guard.cc tls_settings.cc
  DEPS nibble_json nibble_log OpenSSL::SSL spdlog::spdlog)
