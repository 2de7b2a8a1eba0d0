nibble_library(nibble_runtime
  SOURCES cache_layout.cc
          attention_block.cc block_parts.cc embedding_block.cc expert_banks.cc expert_switch.cc
          feed_forward_block.cc head_block.cc plain_blocks.cc scratch.cc
          device_backend.cc loader.cc model.cc plan_check.cc sizing.cc
          slot_table.cc start.cc step_inputs.cc workspace.cc
  DEPS nibble_capacity nibble_checkpoint nibble_kernels_spec nibble_model spdlog::spdlog)
