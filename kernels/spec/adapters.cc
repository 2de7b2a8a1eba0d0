#include "kernels/spec/adapters.h"

#include "base/math.h"
#include "kernels/spec/buffer_check.h"
#include "kernels/spec/sizes.h"

namespace nibble {

absl::Status LowRankParams::Validate() const {
  constexpr char kKernel[] = "low rank";
  RETURN_IF_ERROR(CheckExtents(kKernel, {{"tokens", tokens}, {"rows", rows}}));
  RETURN_IF_ERROR(
      CheckExtents(kKernel, {{"tokens", tokens}, {"columns", columns}, {"max_rank", max_rank}}));
  RETURN_IF_ERROR(CheckExtents(kKernel, {{"groups", groups}, {"adapters", adapters}}));
  if (max_rank > kMaxRank || max_rank % kRankStep != 0) {
    return Invalid(kKernel, ": max_rank must be a multiple of ", kRankStep, " up to ", kMaxRank,
                   ", but is ", max_rank);
  }
  if (columns % kLowRankAlignment != 0) {
    return Invalid(kKernel, ": columns must be a multiple of ", kLowRankAlignment, ", but are ",
                   columns);
  }
  return absl::OkStatus();
}

size_t LowRankParams::output_elements() const { return static_cast<size_t>(tokens) * rows; }

size_t LowRankParams::workspace_floats() const {
  return static_cast<size_t>(tokens) * max_rank * CeilDiv(columns, kSegmentColumns);
}

absl::Status LowRankBuffers::Check(const LowRankParams& params) const {
  return CheckLowRank(params, *this, /*parts=*/1);
}

absl::Status CheckLowRank(const LowRankParams& params, const LowRankBuffers& buffers,
                          size_t parts) {
  RETURN_IF_ERROR(CheckAligned("low rank", {{"x", buffers.x.data()}, {"y", buffers.y.data()}}));
  const size_t tokens = params.tokens, groups = params.groups;
  return CheckBuffers("low rank",
                      {{"x", buffers.x.size(), tokens * params.columns},
                       {"groups", buffers.groups.size(), groups},
                       {"factors", buffers.factors.size(), parts * params.adapters},
                       {"workspace", buffers.workspace.size(), parts * params.workspace_floats()},
                       {"y", buffers.y.size(), params.output_elements()}});
}

absl::Status TakeRowsParams::Validate() const {
  RETURN_IF_ERROR(CheckExtents("take rows", {{"tokens", tokens}}));
  RETURN_IF_ERROR(CheckExtents("take rows", {{"rows", rows}, {"units", units}}));
  if (has_sources || rows == tokens) return absl::OkStatus();
  return Invalid("take rows: without sources, rows (", rows, ") must be tokens (", tokens, ")");
}

size_t TakeRowsParams::output_bytes() const { return size_t{2} * rows * units; }

absl::Status TakeRowsBuffers::Check(const TakeRowsParams& params) const {
  const size_t tokens = params.tokens, source_count = params.has_sources ? params.rows : 0;
  return CheckBuffers(params.kName, {{"x", x.size(), params.output_bytes()},
                                     {"adapters", adapters.size(), tokens},
                                     {"sources", sources.size(), source_count},
                                     {"y", y.size(), params.output_bytes()}});
}

}  // namespace nibble
