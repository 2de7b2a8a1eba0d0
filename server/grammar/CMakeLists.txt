nibble_library(nibble_grammar
  SOURCES compiler.cc preamble.cc schema.cc schema_checks.cc schema_keywords.cc schema_scalars.cc
          vocabulary.cc
  DEPS nibble_text nlohmann_json::nlohmann_json xgrammar)
