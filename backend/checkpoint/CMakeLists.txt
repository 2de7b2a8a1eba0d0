nibble_library(nibble_checkpoint
  SOURCES banks.cc formats.cc generation_config.cc mapped_file.cc random_weights.cc safetensors.cc
          stored_weights.cc tensor_names.cc weight_files.cc
  DEPS nibble_model spdlog::spdlog)
