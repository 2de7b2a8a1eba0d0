nibble_library(nibble_runtime
  SOURCES attention_block.cc block_parts.cc cache_layout.cc device_backend.cc embedding_block.cc
          expert_banks.cc expert_switch.cc feed_forward_block.cc head_block.cc loader.cc low_ranks.cc
          model.cc
          own_rows.cc plain_blocks.cc plan_check.cc recurrence_block.cc route_spread.cc scratch.cc sizing.cc
          slot_table.cc start.cc step_inputs.cc workspace.cc
  DEPS nibble_capacity nibble_checkpoint nibble_kernels_spec nibble_model spdlog::spdlog)
