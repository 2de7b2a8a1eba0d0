#include "backend/runtime/startup/weight_sizes.h"

#include "backend/checkpoint/quantize_rule.h"

namespace nibble {

size_t LeastBytes(const MatrixShape& shape) {
  if (shape.format.kind == WeightFormat::Kind::kDense) {
    return static_cast<size_t>(shape.rows) * shape.columns * sizeof(Bf16);
  }
  const size_t values_per_group = shape.format.has_offsets() ? 2 : 1;
  return shape.data_bytes() + shape.scale_count() * values_per_group * sizeof(Bf16);
}

absl::StatusOr<WeightSizes> MeasureWeights(const ModelSpec& spec, const Weights& weights,
                                           const AdapterSet& adapters,
                                           size_t (*bytes_of)(const MatrixShape&)) {
  WeightSizes sizes;
  sizes.quantized_bytes = sizes.bytes = adapters.device_bytes();
  const auto add = [&](MatrixSource source, MatrixSpec::Role role) {
    sizes.bytes += bytes_of(source.loaded_shape());
    sizes.formats.insert(source.format_name());
    source.quantize = MatrixSource::Quantize::kNo;
    sizes.quantized_bytes +=
        bytes_of(WithQuantize(source, role, MatrixSource::Quantize::kAffine4).loaded_shape());
  };
  for (const MatrixSpec& matrix : spec.Matrices()) {
    if (matrix.role == MatrixSpec::Role::kHead && weights.head_is_embedding()) continue;
    ASSIGN_OR_RETURN(const MatrixSource source, weights.Matrix(matrix));
    add(source, matrix.role);
    if (!source.column_groups.empty()) RETURN_IF_ERROR(InContext(matrix.name, source.Validate()));
    sizes.has_column_order |= source.has_unread_column_groups || !source.ColumnOrder().empty();
  }
  for (const BankSpec& bank : spec.Banks()) {
    ASSIGN_OR_RETURN(const BankSource source, weights.Bank(bank));
    sizes.bytes += bank.shape.bias_count() * sizeof(float);
    sizes.quantized_bytes += bank.shape.bias_count() * sizeof(float);
    for (const MatrixSource& expert : source.experts) add(expert, MatrixSpec::Role::kProjection);
    for (const MatrixSource& expert : source.up) add(expert, MatrixSpec::Role::kProjection);
  }
  return sizes;
}

}  // namespace nibble
