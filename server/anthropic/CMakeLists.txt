nibble_library(nibble_anthropic
  SOURCES message_writer.cc messages.cc request.cc routes.cc signature.cc tools.cc
  DEPS nibble_api nibble_base nibble_generation nibble_http nibble_json nibble_log nibble_parse
       nibble_text)
