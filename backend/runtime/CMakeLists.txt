nibble_library(nibble_runtime
  SOURCES device_backend.cc loader.cc model.cc plain_blocks.cc plan_check.cc sizing.cc
          slot_table.cc start.cc step_inputs.cc workspace.cc
  DEPS nibble_checkpoint nibble_kernels_spec nibble_model spdlog::spdlog)
