#pragma once

namespace nibble::test {

struct Shape {
  int rows, columns;
};

// The products that the benchmarks time: q, k and v; the output; gate and up; down.
inline constexpr Shape kLlama8bProjections[] = {
    {6144, 4096}, {4096, 4096}, {28672, 4096}, {4096, 14336}};
inline constexpr Shape kLlama8bHead = {128256, 4096};

}  // namespace nibble::test
