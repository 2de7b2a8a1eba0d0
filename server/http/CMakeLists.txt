nibble_library(nibble_http
  SOURCES call_runner.cc http_server.cc origins.cc session.cc wire.cc
  DEPS nibble_base nibble_guard nibble_log nibble_net Boost::headers OpenSSL::SSL spdlog::spdlog)
