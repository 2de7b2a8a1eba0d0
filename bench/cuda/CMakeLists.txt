if(NIBBLE_HAS_CUDA)
  nibble_benchmark(cuda_bench SOURCES attention.cc cuda_bench.cc experts.cc roof.cu table.cc timing.cc
                   DEPS nibble_kernels_cuda CLI11::CLI11)
  target_compile_options(cuda_bench PRIVATE $<$<COMPILE_LANGUAGE:CUDA>:--expt-relaxed-constexpr>)
endif()
