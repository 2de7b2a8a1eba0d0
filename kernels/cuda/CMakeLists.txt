nibble_library(nibble_kernels_cuda SOURCES absent.cc DEPS nibble_base)
