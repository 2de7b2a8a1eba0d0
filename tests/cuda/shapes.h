#pragma once

namespace nibble::test {

struct Shape {
  int rows, columns;
};

// The products that the benchmarks time: q, k and v; the output; gate and up; down.
inline constexpr Shape kLlama8bProjections[] = {
    {6144, 4096}, {4096, 4096}, {28672, 4096}, {4096, 14336}};
inline constexpr Shape kLlama8bHead = {128256, 4096};
// q, k and v; the output; the router.
inline constexpr Shape kQwen30bProjections[] = {{5120, 2048}, {2048, 4096}, {128, 2048}};
inline constexpr Shape kQwen30bHead = {151936, 2048};

}  // namespace nibble::test
