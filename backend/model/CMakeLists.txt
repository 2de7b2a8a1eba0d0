nibble_library(nibble_model
  SOURCES config.cc decoder.cc llama.cc mistral.cc model_spec.cc qwen2.cc qwen3.cc rope_config.cc
  DEPS nibble_json nibble_kernels_spec)
