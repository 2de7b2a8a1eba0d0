nibble_library(nibble_kernels_reference
  SOURCES adapters.cc attention.cc drafting.cc elementwise.cc experts.cc linear.cc recurrence.cc
          sampling.cc vision.cc
  DEPS nibble_kernels_spec)
