#include "backend/checkpoint/packed_adapter.h"

#include <cmath>

#include "base/math.h"
#include "kernels/spec/adapters.h"
#include "kernels/spec/stored.h"

namespace nibble {
namespace {

// Appends a factor as bf16, padded with zeros. False if a value is not finite.
bool Append(const MatrixSource& factor, size_t rows, size_t columns, std::vector<Bf16>& values) {
  const StoredMatrix stored = StoredMatrix::Of(factor);
  const size_t start = values.size();
  values.resize(start + rows * columns);
  for (int64_t row = 0, index = 0; row < factor.shape.rows; ++row) {
    for (int column = 0; column < factor.shape.columns; ++column) {
      const float value = stored.Dense(index++);
      if (!std::isfinite(value)) return false;
      values[start + row * columns + column] = ToBf16(value);
    }
  }
  return true;
}

}  // namespace

absl::StatusOr<PackedAdapter> PackedAdapter::Of(const Adapter& adapter) {
  PackedAdapter packed;
  packed.values.reserve(adapter.factor_values());
  for (const auto& [name, source] : adapter.low_ranks()) {
    const int rank = RoundUp(source.a.shape.rows, kRankStep);
    const size_t a = packed.values.size(), columns = source.a.shape.columns;
    packed.factors[name] = {a, a + rank * columns, rank, source.scale};
    if (!Append(source.a, rank, columns, packed.values) ||
        !Append(source.b, source.b.shape.rows, rank, packed.values)) {
      return Invalid(adapter.file(), ": the factors of ", name,
                     " are not finite; use an earlier checkpoint of the training");
    }
  }
  RETURN_IF_ERROR(adapter.CheckUnchanged());
  return packed;
}

}  // namespace nibble
