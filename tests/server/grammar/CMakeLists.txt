nibble_test(grammar_test SOURCES grammar_test.cc DEPS nibble_grammar)
