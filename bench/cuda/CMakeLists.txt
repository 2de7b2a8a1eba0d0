if(NIBBLE_HAS_CUDA)
  nibble_benchmark(cuda_bench SOURCES cuda_bench.cc experts.cc timing.cc
                   DEPS nibble_kernels_cuda CLI11::CLI11)
endif()
