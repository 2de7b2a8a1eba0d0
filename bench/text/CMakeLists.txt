nibble_benchmark(text_scaling SOURCES scaling.cc DEPS nibble_template)
