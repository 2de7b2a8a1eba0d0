nibble_library(nibble_kernels_spec
  SOURCES adapters.cc attention.cc device.cc drafting.cc elementwise.cc experts.cc gguf_blocks.cc
          linear.cc lookup.cc recurrence.cc rope.cc sampling.cc sizes.cc speculation.cc
          vision.cc weights.cc
  DEPS nibble_base)
