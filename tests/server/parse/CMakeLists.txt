nibble_test(parse_test
  SOURCES answer_parser_test.cc harmony_test.cc muse_test.cc slips_test.cc
  DEPS nibble_parse)
