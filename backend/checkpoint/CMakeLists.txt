nibble_library(nibble_checkpoint
  SOURCES adapter.cc adapter_config.cc adapter_set.cc banks.cc byte_formats.cc cache_scales.cc
          checkpoint.cc config_overrides.cc drafter_weights.cc folder_checkpoint.cc formats.cc
          four_bit_weights.cc fp4_formats.cc gathered_rows.cc generation_config.cc joined_parts.cc
          mapped_file.cc packed_adapter.cc
          quantization_config.cc random_weights.cc safetensors.cc sigbus_guard.cc stacks.cc
          stored_weights.cc template_files.cc tensor_checks.cc tensor_names.cc tokenizer_stages.cc
          interleaved_banks.cc
          unused_tensors.cc weight_files.cc zero_point_formats.cc gguf/config.cc gguf/file_names.cc
          gguf/files.cc gguf/gguf_checkpoint.cc gguf/header.cc gguf/keys.cc gguf/placement.cc
          gguf/rope_factors.cc gguf/tokenizer.cc gguf/vocabulary.cc gguf/weights.cc
          open/open_checkpoint.cc
          stored_tower.cc gguf/tower.cc gguf/tower_config.cc
  DEPS nibble_json nibble_kernels_spec nibble_model nibble_seam absl::cleanup absl::flat_hash_set
       absl::function_ref nlohmann_json::nlohmann_json spdlog::spdlog)
