nibble_benchmark(grammar_walk SOURCES walk.cc DEPS nibble_grammar)
