nibble_library(nibble_backend_cpu
  SOURCES load.cc
  DEPS nibble_kernels_cpu nibble_runtime nibble_seam)
