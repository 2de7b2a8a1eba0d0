nibble_test(text_test SOURCES stream_test.cc tokenizer_test.cc DEPS nibble_text)
