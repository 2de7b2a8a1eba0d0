nibble_library(nibble_parse
  SOURCES answer_parser.cc atem_calls.cc call_grammar.cc call_writer.cc content.cc dialect.cc
          json_calls.cc json_text.cc messages.cc named_calls.cc parameter_writer.cc tools.cc
          value_reader.cc value_strings.cc xml_calls.cc
  DEPS nibble_base nibble_grammar nibble_text nlohmann_json::nlohmann_json)
