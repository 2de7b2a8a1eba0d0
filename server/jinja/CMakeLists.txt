nibble_library(nibble_jinja
  SOURCES access.cc arguments.cc arithmetic.cc characters.cc collection_filters.cc compare.cc
          evaluate.cc expression_parser.cc filters.cc format.cc from_json.cc globals.cc
          interpreter.cc lexer.cc loop.cc marked_string.cc parser.cc predicates.cc print.cc
          string_methods.cc template.cc value.cc
  DEPS nibble_base nibble_text nlohmann_json::nlohmann_json PkgConfig::UTF8PROC)
