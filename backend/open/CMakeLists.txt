nibble_library(nibble_backend
  SOURCES estimate.cc load.cc
  DEPS nibble_backend_cpu nibble_backend_cuda nibble_checkpoint nibble_kernels_cpu
       nibble_kernels_cuda nibble_model nibble_runtime nibble_seam spdlog::spdlog)
