#pragma once

#include <list>
#include <map>
#include <memory>
#include <mutex>
#include <span>
#include <string>
#include <vector>

#include "backend/checkpoint/weights.h"
#include "base/thread_pool.h"

namespace nibble {

// One row of a stored matrix as floats. `order` is the source's ColumnOrder.
void DequantizeRow(const MatrixSource& source, std::span<const int32_t> order, int row,
                   std::span<float> weights);

// Other weights, with every matrix that --quantize affine4 would pack in at most 4 bits. Those that
// are stored in wider codes are quantized again on the host, and kept as long as this object.
class FourBitWeights final : public Weights {
 public:
  // `stored` must outlive it.
  explicit FourBitWeights(const Weights& stored) : stored_(stored) {}

  // The shape that a device gives this object's form of a stored matrix. It converts nothing.
  static MatrixShape ShapeOf(const MatrixSource& stored, MatrixSpec::Role role);
  static MatrixShape StackedShape(int rows, int columns);

  // One matrix with the rows of all these, whatever their formats.
  absl::StatusOr<MatrixSource> Stacked(std::span<const MatrixSpec> parts) const;

  absl::StatusOr<MatrixSource> Matrix(const MatrixSpec& spec) const override;
  absl::StatusOr<BankSource> Bank(const BankSpec& spec) const override;
  absl::StatusOr<std::vector<float>> Vector(const VectorSpec& spec) const override {
    return stored_.Vector(spec);
  }
  void Release(const MatrixSource& source) const override { stored_.Release(source); }
  bool head_is_embedding() const override { return stored_.head_is_embedding(); }

 private:
  absl::StatusOr<MatrixSource> Narrowed(const MatrixSource& source, MatrixSpec::Role role,
                                        const std::string& key) const;
  absl::StatusOr<MatrixSource> Repack(std::span<const MatrixSource> parts) const;

  const Weights& stored_;
  mutable std::mutex mutex_;  // It guards the rest.
  mutable std::unique_ptr<ThreadPool> pool_;
  mutable std::map<std::string, MatrixSource> repacked_;
  mutable std::list<std::vector<std::byte>> memory_;
};

}  // namespace nibble
