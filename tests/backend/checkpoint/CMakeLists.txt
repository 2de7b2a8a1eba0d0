nibble_test(checkpoint_test
  SOURCES adapter_test.cc banks_test.cc config_test.cc families_test.cc files_test.cc
          formats_test.cc gguf_test.cc qwen3_next_test.cc scales_test.cc weights_test.cc
  DEPS nibble_checkpoint)
