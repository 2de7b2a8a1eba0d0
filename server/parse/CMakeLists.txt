nibble_library(nibble_parse
  SOURCES answer_parser.cc calls.cc json_text.cc syntax.cc tools.cc
  DEPS nibble_base nlohmann_json::nlohmann_json)
