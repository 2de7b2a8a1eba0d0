nibble_test(text_test SOURCES gguf_tokenizer_test.cc stream_test.cc tokenizer_test.cc DEPS nibble_text)
