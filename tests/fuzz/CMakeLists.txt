nibble_test_library(nibble_fuzz_targets
  SOURCES checkpoints.cc gguf.cc images.cc requests.cc schemas.cc text.cc
  DEPS nibble_anthropic nibble_checkpoint nibble_fake_backend nibble_image nibble_openai
       nibble_rpc nibble_test_support)
nibble_test(fuzz_test SOURCES fuzz_test.cc DEPS nibble_fuzz_targets)

if(CMAKE_CXX_FLAGS MATCHES "fuzzer-no-link")
  nibble_program(fuzz SOURCES libfuzzer.cc DEPS nibble_fuzz_targets)
  target_link_options(fuzz PRIVATE -fsanitize=fuzzer)
endif()
