#include "kernels/spec/elementwise.h"

#include <climits>
#include <cmath>

#include "kernels/spec/buffer_check.h"
#include "kernels/spec/sizes.h"

namespace nibble {

absl::Status ConvertParams::Validate() const {
  return CheckExtents("convert", {{"elements", elements}});
}

size_t ConvertParams::output_bytes() const { return elements * BytesOf(to); }

absl::Status ConvertBuffers::Check(const ConvertParams& params) const {
  const size_t input_bytes = params.elements * BytesOf(params.from);
  return CheckBuffers(params.kName,
                      {{"x", x.size(), input_bytes}, {"y", y.size(), params.output_bytes()}});
}

absl::Status RmsNormParams::Validate() const {
  RETURN_IF_ERROR(CheckExtents("rms norm", {{"rows", rows}, {"columns", columns}}));
  if (!std::isfinite(eps) || eps < 0) {
    return Invalid("rms norm: eps must be finite and not negative, but is ", eps);
  }
  return absl::OkStatus();
}

size_t RmsNormParams::output_elements() const { return static_cast<size_t>(rows) * columns; }

absl::Status RmsNormBuffers::Check(const RmsNormParams& params) const {
  const size_t count = params.output_elements();
  const size_t weights = params.weighted ? params.columns : 0;
  return CheckBuffers(
      params.kName,
      {{"x", x.size(), count}, {"weight", weight.size(), weights}, {"y", y.size(), count}});
}

absl::Status GatedActivationParams::Validate() const {
  return CheckExtents("gated activation", {{"rows", rows}, {"columns", columns}});
}

size_t GatedActivationParams::output_elements() const {
  return static_cast<size_t>(rows) * columns;
}

absl::Status GatedActivationBuffers::Check(const GatedActivationParams& params) const {
  const size_t count = params.output_elements();
  return CheckBuffers(
      params.kName,
      {{"gate", gate.size(), count}, {"up", up.size(), count}, {"y", y.size(), count}});
}

absl::Status SigmoidGateParams::Validate() const {
  RETURN_IF_ERROR(
      CheckExtents("sigmoid gate", {{"groups", groups}, {"columns", columns}}, INT_MAX));
  RETURN_IF_ERROR(
      CheckExtents("sigmoid gate", {{"rows", rows}, {"groups", groups}, {"columns", columns}}));
  if (row_stride < 0 || group_stride < 0 || column_stride < 0) {
    return Invalid("sigmoid gate: no stride may be negative");
  }
  return absl::OkStatus();
}

size_t SigmoidGateParams::gate_elements() const {
  return static_cast<size_t>(rows - 1) * row_stride +
         static_cast<size_t>(groups - 1) * group_stride +
         static_cast<size_t>(columns - 1) * column_stride + 1;
}

size_t SigmoidGateParams::output_elements() const {
  return static_cast<size_t>(rows) * groups * columns;
}

absl::Status SigmoidGateBuffers::Check(const SigmoidGateParams& params) const {
  return CheckBuffers(params.kName, {{"gate", gate.size(), params.gate_elements()},
                                     {"y", y.size(), params.output_elements()}});
}

absl::Status AddParams::Validate() const {
  RETURN_IF_ERROR(CheckExtents("add", {{"rows", rows}, {"columns", columns}}));
  RETURN_IF_ERROR(CheckFinite("add", "x_scale", x_scale));
  return CheckFinite("add", "scale", scale);
}

size_t AddParams::output_elements() const { return static_cast<size_t>(rows) * columns; }

absl::Status AddBuffers::Check(const AddParams& params) const {
  const size_t count = params.output_elements();
  return CheckBuffers(params.kName, {{"x", x.size(), count}, {"y", y.size(), count}});
}

absl::Status SoftCapParams::Validate() const {
  RETURN_IF_ERROR(CheckExtents("soft cap", {{"rows", rows}, {"columns", columns}}));
  if (!std::isfinite(cap) || cap <= 0) {
    return Invalid("soft cap: cap must be finite and positive, but is ", cap);
  }
  return absl::OkStatus();
}

size_t SoftCapParams::output_elements() const { return static_cast<size_t>(rows) * columns; }

absl::Status SoftCapBuffers::Check(const SoftCapParams& params) const {
  return CheckBuffers(params.kName, {{"logits", logits.size(), params.output_elements()}});
}

absl::Status GatherParams::Validate() const {
  RETURN_IF_ERROR(CheckExtents("gather", {{"input_rows", input_rows}, {"columns", columns}}));
  return CheckExtents("gather", {{"output_rows", output_rows}, {"columns", columns}});
}

size_t GatherParams::output_elements() const { return static_cast<size_t>(output_rows) * columns; }

absl::Status GatherBuffers::Check(const GatherParams& params) const {
  const size_t index_count = params.output_rows;
  return CheckBuffers(params.kName, {{"x", x.size(), Elements(params.input_rows, params.columns)},
                                     {"indices", indices.size(), index_count},
                                     {"y", y.size(), params.output_elements()}});
}

absl::Status CopyRowsParams::Validate() const {
  RETURN_IF_ERROR(CheckExtents(kName, {{"rows", rows}, {"columns", columns}}));
  if (x_pitch >= columns && y_pitch >= columns) return absl::OkStatus();
  return Invalid(kName, ": a pitch is less than the ", columns, " columns");
}

absl::Status CopyRowsBuffers::Check(const CopyRowsParams& params) const {
  const size_t rows = params.rows;
  // Of an array with indices, only the first row is known to be needed.
  const auto needed = [&](size_t size, bool indexed, int pitch) {
    return std::max(size, Elements(indexed ? 0 : params.rows - 1, pitch) + params.columns);
  };
  return CheckBuffers(params.kName,
                      {{"x", x.size(), needed(x.size(), !sources.empty(), params.x_pitch)},
                       {"y", y.size(), needed(y.size(), !targets.empty(), params.y_pitch)},
                       {"sources", sources.size(), sources.empty() ? 0 : rows},
                       {"targets", targets.size(), targets.empty() ? 0 : rows}});
}

}  // namespace nibble
