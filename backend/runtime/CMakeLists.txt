nibble_library(nibble_runtime
  SOURCES blocks/adapter_memory.cc blocks/attention_block.cc blocks/block_parts.cc
          blocks/embedding_block.cc blocks/expert_banks.cc blocks/feed_forward_block.cc
          blocks/head_block.cc blocks/loader.cc blocks/low_ranks.cc blocks/model.cc
          blocks/plain_blocks.cc blocks/recurrence_block.cc blocks/scratch.cc
          cache/cache_layout.cc cache/kv_cache.cc
          draft/block_drafter.cc draft/chain_drafter.cc draft/draft_model.cc draft/drafter_parts.cc
          draft/lookup_drafter.cc draft/state_commit.cc
          startup/draft_choice.cc startup/expert_switch.cc startup/own_rows.cc
          startup/route_spread.cc startup/sizing.cc startup/start.cc startup/weight_sizes.cc
          step/decode_graphs.cc step/device_backend.cc step/forward_pass.cc step/plan_check.cc
          step/slot_table.cc step/speculator.cc step/step_inputs.cc step/workspace.cc
          startup/tower_choice.cc tower/tower.cc tower/tower_parts.cc
  DEPS nibble_base nibble_checkpoint nibble_kernels_spec nibble_model nibble_seam spdlog::spdlog)
