nibble_test(grammar_test
  SOURCES grammar_test.cc limits_test.cc regex_test.cc scalars_test.cc schema_test.cc
  DEPS nibble_grammar)
