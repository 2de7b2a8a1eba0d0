#pragma once

// Marks plain C++ that CUDA kernels call too, so that the CPU can test it.
#ifdef __CUDACC__
#define NIBBLE_HD __host__ __device__ inline
#else
#define NIBBLE_HD inline
#endif
