#include "kernels/cuda/matmul/gemm.h"

#include <algorithm>
#include <array>
#include <utility>

#include "kernels/cuda/launch/errors.h"
#include "kernels/cuda/matmul/copy_input.h"
#include "kernels/cuda/matmul/dispatch.h"
#include "kernels/cuda/matmul/round_input.h"
#include "kernels/cuda/matmul/sm90/launch.h"

namespace nibble::cuda {
namespace {

template <class Plan>
cudaError_t LaunchPlan(const Queue& queue, const Gemm& gemm, const Plan& plan) {
  static constexpr auto kLaunchers = []<int... kShard>(std::integer_sequence<int, kShard...>) {
    return std::array{&LaunchShard<kShard, Plan>...};
  }
  (std::make_integer_sequence<int, kShards>());
  return kLaunchers[ShardOf(gemm.matrix.kernels)](queue, gemm, plan);
}

// Returns the same unrouted product for `count` of its tokens. Its x has no padding.
Gemm PartOf(const Gemm& gemm, size_t first_token, int count) {
  const size_t columns = gemm.matrix.columns;
  Gemm part = gemm;
  part.tokens = count;
  part.x += first_token * columns;
  if (part.norm.squares != nullptr)
    part.norm.squares += first_token * (columns / kColumnsPerSquare);
  part.epilogue = gemm.epilogue.FromToken(first_token, gemm.matrix.rows);
  return part;
}

absl::Status PlanAndLaunch(const Queue& queue, Gemm gemm) {
  const GemmPlan plan = PlanGemm(gemm.matrix, gemm.tokens, queue.limits);
  // Few blocks share a small matrix, so their rings hold only part of it during the PDL wait. They
  // prefetch the rest.
  if (std::holds_alternative<MmaPlan>(plan) && gemm.lookahead.chunks == 0 &&
      gemm.matrix.bytes() <= kSmallMatrixBytes) {
    gemm.lookahead = Lookahead::Of({gemm.matrix.data, gemm.matrix.bytes()}, kSmallMatrixBytes);
  }
  if (!queue.limits.pdl) gemm.lookahead = {};
  return ToStatus(LaunchGemm(queue, gemm, plan), "launch a matrix product");
}

bool KernelReorders(const Gemm& gemm, const GpuLimits& limits) {
  const GemmPlan plan = PlanGemm(gemm.matrix, gemm.tokens, limits);
  const auto* gemv = std::get_if<GemvPlan>(&plan);
  return gemv != nullptr && gemv->CanReorderInput(gemm.matrix);
}

// Logits and a router's scores keep their precision. An addend would get the input's scale.
bool MayRoundInput(const Gemm& gemm) {
  return gemm.epilogue.kind != Epilogue::Kind::kF32 && gemm.epilogue.addend == nullptr &&
         gemm.x_readable_signal == nullptr && gemm.column_order == nullptr &&
         IsGemmInput(gemm.x, gemm.matrix.columns);
}

// Multiplies equal parts of the tokens, each of which fits in `copy`.
absl::Status MultiplyInFp8(const Queue& queue, const Gemm& gemm, std::span<Bf16> copy) {
  const size_t room = std::min<size_t>(copy.size_bytes() / Fp8Pitch(gemm.matrix), kMaxNormTokens);
  for (int first = 0, parts = CeilDiv<size_t>(gemm.tokens, room); parts > 0; --parts) {
    Gemm part = PartOf(gemm, first, CeilDiv(gemm.tokens - first, parts));
    const std::optional<WgmmaPlan> plan = PlanFp8Gemm(part.matrix, part.tokens, queue.limits);
    if (!plan)
      return Invalid("linear: ", gemm.matrix.columns, " columns are too many for FP8 inputs");
    RETURN_IF_ERROR(ToStatus(LaunchRoundToFp8(queue, part, copy.data()), "round an input"));
    RETURN_IF_ERROR(ToStatus(LaunchGemm(queue, part, *plan), "launch a matrix product"));
    first += part.tokens;
  }
  return absl::OkStatus();
}

}  // namespace

cudaError_t LaunchGemm(const Queue& queue, const Gemm& gemm, const GemmPlan& plan) {
  if (const auto* wgmma = std::get_if<WgmmaPlan>(&plan); wgmma != nullptr && wgmma->fp8) {
    return LaunchFp8Wgmma(queue, gemm, *wgmma);
  }
  return std::visit([&](const auto& typed) { return LaunchPlan(queue, gemm, typed); }, plan);
}

absl::Status Multiply(const Queue& queue, const Gemm& gemm, const InputCopies& copies) {
  if (MayRoundInput(gemm) && PlanFp8Gemm(gemm.matrix, gemm.tokens, queue.limits)) {
    return MultiplyInFp8(queue, gemm, copies.reordered);
  }
  const int columns = gemm.matrix.columns, pitch = gemm.x_pitch();
  const int32_t* order = gemm.column_order;
  if (IsGemmInput(gemm.x, columns) && (order == nullptr || KernelReorders(gemm, queue.limits))) {
    return PlanAndLaunch(queue, gemm);
  }

  const std::span<Bf16> copy = order != nullptr ? copies.reordered : copies.padded;
  const auto at_once = static_cast<int>(copy.size() / pitch);
  if (at_once == 0) return Invalid("linear: ", columns, " columns are too many to pad");
  for (int first = 0; first < gemm.tokens; first += at_once) {
    Gemm part = PartOf(gemm, first, std::min(at_once, gemm.tokens - first));
    RETURN_IF_ERROR(ToStatus(order != nullptr
                                 ? LaunchReorder(queue, part, part.tokens, order, copy.data())
                                 : LaunchPad(queue, part.x, part.tokens, columns, copy.data()),
                             "prepare an input"));
    part.x = copy.data();
    part.column_order = nullptr;
    RETURN_IF_ERROR(PlanAndLaunch(queue, part));
  }
  return absl::OkStatus();
}

}  // namespace nibble::cuda
