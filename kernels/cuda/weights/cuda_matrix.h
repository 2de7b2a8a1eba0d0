#pragma once

#include <utility>

#include "kernels/cuda/weights/tiles.h"
#include "kernels/spec/device.h"

namespace nibble::cuda {

// The Matrix that a CudaDevice loads: its tiles, and the memory that holds them.
class CudaMatrix : public Matrix {
 public:
  CudaMatrix(const MatrixShape& shape, const TiledMatrix& tiles, Array<std::byte> memory,
             Array<int32_t> order)
      : Matrix(shape), tiles_(tiles), memory_(std::move(memory)), order_(std::move(order)) {}

  static const TiledMatrix& TilesOf(const Matrix& matrix) {
    return static_cast<const CudaMatrix&>(matrix).tiles_;
  }
  // Returns what Gemm::column_order takes.
  static const int32_t* OrderOf(const Matrix& matrix) {
    return static_cast<const CudaMatrix&>(matrix).order_.data();
  }
  size_t bytes() const override { return memory_.size() + order_.span().size_bytes(); }

 private:
  TiledMatrix tiles_;
  Array<std::byte> memory_;
  Array<int32_t> order_;
};

}  // namespace nibble::cuda
