// The matrix product y = x W^T, for every weight format and any number of tokens, with what is
// fused to it. docs/matmul.md is the guide to this folder.
#pragma once

#include <cstdint>
#include <span>

#include "base/status.h"
#include "kernels/cuda/launch/queue.h"
#include "kernels/cuda/matmul/epilogue.h"
#include "kernels/cuda/matmul/lookahead.h"
#include "kernels/cuda/matmul/plan.h"
#include "kernels/cuda/matmul/routes.h"
#include "kernels/cuda/weights/tiles.h"

namespace nibble::cuda {

// One product, as every kernel gets it in its parameters. A named constructor sets what it must
// have, and the caller may then set the options that follow.
struct Gemm {
  static Gemm Of(const TiledMatrix& matrix, const Bf16* x, int tokens, const Epilogue& epilogue) {
    return {matrix, x, tokens, epilogue};
  }
  // `first` is the first of the experts' matrices, which follow each other in memory.
  static Gemm OfExperts(const TiledMatrix& first, const Bf16* x, int tokens,
                        const ExpertRoutes& routes, const Epilogue& epilogue) {
    Gemm gemm(first, x, tokens * (routes.routed == Routed::kReduced ? 1 : routes.top_k), epilogue);
    gemm.routes = routes;
    return gemm;
  }
  // This is for a kernel that runs an epilogue on sums that it gets elsewhere.
  static Gemm OfEpilogue(int rows, int tokens, const Epilogue& epilogue) {
    return {{.rows = rows}, nullptr, tokens, epilogue};
  }

  NIBBLE_HD int x_rows() const { return routes.x_by_token ? tokens / routes.top_k : tokens; }
  int x_pitch() const { return matrix.column_tiles() * kTileColumns; }

  const Bf16* x;
  int tokens;  // The rows of the output, which are assignments for kSelected and kGrouped.
  NormInput norm;
  Epilogue epilogue;
  ExpertRoutes routes;
  Lookahead lookahead;
  // The matrix's MatrixSource::ColumnOrder, followed by its inverse as uint16_t, if it has one.
  // Multiply applies it, or leaves that to the GEMV.
  const int32_t* column_order = nullptr;
  // LowRankProduct::x_readable_signal, for a plan that CanRunBesideAdapters. The product then waits
  // for this signal in place of its first PDL wait, so it runs beside the adapters' two kernels,
  // and waits for them only before its epilogue or, on wgmma, after its first segment. It must not
  // be set with a column_order, since the GEMV has no path for both and its barriers would differ.
  const unsigned* x_readable_signal = nullptr;
  // A kernel pays a cache miss for each line of its parameters that it reads, and few read the
  // matrix's bands. So it comes last here, and a Gemm comes after the small fields of a launch.
  TiledMatrix matrix;

 private:
  Gemm(const TiledMatrix& weights, const Bf16* input, int count, const Epilogue& output)
      : x(input), tokens(count), epilogue(output), matrix(weights) {}
};

// Whether the kernels can read rows of this length from this address as they are.
inline bool IsGemmInput(const Bf16* x, size_t columns) {
  return columns % kTileColumns == 0 && reinterpret_cast<uintptr_t>(x) % 16 == 0;
}

// Launches one kernel. Its x must be aligned to 16 bytes, with each row padded with zeros to whole
// tiles.
cudaError_t LaunchGemm(const Queue& queue, const Gemm& gemm, const GemmPlan& plan);

// Device memory for copies of an input that the kernels cannot read as it is.
struct InputCopies {
  std::span<Bf16> padded, reordered;  // The second also takes an input that is rounded to FP8.
};

// Plans and launches an unrouted product, whose x may have any alignment and has no padding.
absl::Status Multiply(const Queue& queue, const Gemm& gemm, const InputCopies& copies);

}  // namespace nibble::cuda
