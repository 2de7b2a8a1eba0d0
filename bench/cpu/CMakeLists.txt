nibble_benchmark(cpu_kernels_bench
  SOURCES experts_bench.cc kernels_bench.cc
  DEPS nibble_kernels_cpu benchmark::benchmark)
