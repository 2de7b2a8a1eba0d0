nibble_library(nibble_kernels_cpu
  SOURCES adapters.cc attention.cc device.cc drafting.cc
          elementwise.cc experts.cc k_blocks.cc linear.cc matrix.cc memory.cc
          recurrence.cc routing.cc sampling.cc simd.cc speculation.cc vision.cc
  DEPS nibble_base nibble_kernels_spec hwy::hwy)
# The tiles stay in registers only if their loops are unrolled. Without contraction, an expression
# rounds alike wherever it is inlined, so that results cannot depend on the batch.
target_compile_options(nibble_kernels_cpu PRIVATE -O3 -ffp-contract=off)
