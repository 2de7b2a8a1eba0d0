#pragma once

#include <array>
#include <cstddef>
#include <memory>
#include <utility>
#include <vector>

#include "base/thread_pool.h"
#include "kernels/cpu/simd.h"
#include "kernels/spec/experts.h"
#include "kernels/spec/linear.h"

namespace nibble::cpu {

// A matrix as a sequence of Panels, the last of them padded with rows of zeros. Codes and scales
// keep their stored precision. Zero points become biases in fp32, which holds their products.
class PanelMatrix final : public Matrix {
 public:
  using List = std::vector<std::unique_ptr<PanelMatrix>>;

  // The sources must be valid, and have the same number of rows. They load in one parallel loop,
  // into one block of memory.
  static absl::StatusOr<List> Load(const std::vector<const MatrixSource*>& sources, int panel_rows,
                                   ThreadPool& pool);

  size_t bytes() const override { return panels() * panel_bytes(); }

  int64_t panels() const;
  Panel panel(int64_t index) const;
  // Dense rows are padded with a zero to fill their last word.
  int padded_columns() const { return padded_columns_; }
  const std::vector<int32_t>& order() const { return order_; }  // MatrixSource::ColumnOrder()
  // If this holds, a Panel has only its format and its words, which are KBlocks.
  bool has_k_blocks() const { return has_k_blocks_; }
  // Whether WidenToken gives the same for both.
  bool TakesInputOf(const PanelMatrix& other) const {
    return order_ == other.order_ && has_k_blocks_ == other.has_k_blocks_;
  }

 private:
  class RowWriter;

  PanelMatrix(const MatrixSource& source, int panel_rows);
  size_t panel_bytes() const { return code_bytes_ + scale_bytes_ + bias_bytes_; }
  std::byte* panel_memory(int64_t index) const;

  int panel_rows_, padded_columns_;
  bool has_k_blocks_;
  WeightFormat format_;  // As Panel::format.
  // One panel holds these, in this order.
  size_t code_bytes_ = 0, scale_bytes_ = 0, bias_bytes_ = 0;
  std::array<float, 16> table_;
  std::vector<int32_t> order_;
  std::shared_ptr<void> memory_;
};

// Each matrix keeps a format of its own.
class PanelBank final : public Bank {
 public:
  // The source must be valid.
  static absl::StatusOr<std::unique_ptr<Bank>> Load(const BankSource& source, int panel_rows,
                                                    ThreadPool& pool);

  PanelBank(const BankShape& shape, PanelMatrix::List matrices, std::vector<float> biases)
      : Bank(shape), matrices_(std::move(matrices)), biases_(std::move(biases)) {}

  size_t bytes() const override;

  const PanelMatrix& expert(int index) const { return *matrices_[index]; }
  const PanelMatrix& up(int index) const { return *matrices_[shape().experts + index]; }
  // An expert's biases, which those of its up follow. The shape must be `biased`.
  const float* biases(int index) const {
    return &biases_[biases_.size() / shape().experts * index];
  }

 private:
  PanelMatrix::List matrices_;
  std::vector<float> biases_;
};

}  // namespace nibble::cpu
