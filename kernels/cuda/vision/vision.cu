// The kernels of spec/vision.h. Together they are a small part of a tower's time.
#include "kernels/cuda/arch/formulas.cuh"
#include "kernels/cuda/elementwise/items.cuh"
#include "kernels/spec/vision.h"

namespace nibble::cuda {
namespace {

// An item is one pixel of a patch.
struct CutPatches {
  PatchesParams p;
  const uint8_t* pixels;
  const PatchPlace* places;
  Bf16* y;

  __device__ void operator()(size_t i) const {
    const unsigned area = p.side * p.side, within = i % area;
    const PatchPlace place = places[i / area];
    const size_t row = place.row * p.side + within / p.side;
    const uint8_t* from = pixels + 3 * (row * p.width + place.column * p.side + within % p.side);
#pragma unroll
    for (int c = 0; c < 3; ++c) y[3 * i + c] = ToBf16(from[c] * p.scale[c] + p.shift[c]);
  }
};

// An item is a run of a patch's columns.
struct AddPositions {
  AddPositionsParams p;
  const Bf16* table;
  const PatchPlace* places;
  Bf16* y;

  __device__ void operator()(size_t item) const {
    const int runs = CeilDiv(p.columns, kRunElements);
    const size_t patch = item / runs, first = item % runs * kRunElements, left = p.columns - first;
    Bf16* const target = y + patch * p.columns + first;
    const RunOf<Bf16> before = LoadRun(target, left);
    float sums[kRunElements];
#pragma unroll
    for (int i = 0; i < kRunElements; ++i) sums[i] = ToFloat(before[i]);
#pragma unroll 1
    for (int index = 0; index < kPositionTaps; ++index) {
      const PositionTap tap = TapOf(p, places[patch], index);
      const RunOf<Bf16> entry = LoadRun(table + tap.row * p.columns + first, left);
#pragma unroll
      for (int i = 0; i < kRunElements; ++i) sums[i] = fmaf(tap.weight, ToFloat(entry[i]), sums[i]);
    }
    StoreRun(RoundedRun([&](int i) { return sums[i]; }), target, left);
  }
};

struct TanhGelu {
  GateFormula formula;

  __device__ float operator()(float x) const { return Activate(formula, x, 1); }
};

struct ExactGelu {
  __device__ float operator()(float x) const { return x * normcdff(x); }
};

struct Clamp {
  float low, high;

  __device__ float operator()(float x) const { return AtMost(AtLeast(x, low), high); }
};

// An item is one pair of a token, in up to kHeads of its heads, which share the angle.
struct AxialRope {
  static constexpr int kHeads = 8;

  AxialRopeParams p;
  Bf16* x;
  const int32_t *positions, *pair_axes;
  const uint64_t* turns;

  __host__ __device__ int token_items() const {
    return CeilDiv(p.heads, kHeads) * p.parts * p.pairs;
  }

  __device__ void operator()(size_t item) const {
    const size_t token = item / token_items();
    const int within = item % token_items(), pairs = p.parts * p.pairs;
    const int pair = within % pairs, head = within / pairs * kHeads;
    const int heads = min(kHeads, p.heads - head);
    Bf16* const first = x + (token * p.heads + head) * p.head_dim +
                        pair / p.pairs * (p.head_dim / p.parts) + pair % p.pairs;
    float2 values[kHeads];
#pragma unroll
    for (int i = 0; i < kHeads; ++i) {
      const Bf16* at = first + min(i, heads - 1) * p.head_dim;
      values[i] = {ToFloat(at[0]), ToFloat(at[p.distance])};
    }
    const float2 angle = CosAndSin(turns[pair], positions[token * p.axes + pair_axes[pair]]);
#pragma unroll
    for (int i = 0; i < kHeads; ++i) {
      if (i >= heads) break;
      Rotate(values[i].x, values[i].y, angle, p.magnitude);
      first[i * p.head_dim] = ToBf16(values[i].x);
      first[i * p.head_dim + p.distance] = ToBf16(values[i].y);
    }
  }
};

struct Pool {
  PoolParams p;
  const Bf16* x;
  const float *scale, *shift;
  Bf16* y;

  __device__ void operator()(size_t i) const {
    const size_t row = i / p.columns, column = i % p.columns;
    float sum = 0;
    for (int j = 0; j < p.group; ++j) sum += ToFloat(x[(row * p.group + j) * p.columns + column]);
    y[i] = ToBf16(fmaf(sum / p.group, scale[column], shift[column]));
  }
};

constexpr int kNormWarps = 4;

// A warp takes one row, in three passes: for the mean, for the variance, and for the result. A lane
// has the same runs in each, so y may be x.
__global__ void LayerNormKernel(LayerNormParams p, const Bf16* x, const float* weight,
                                const float* bias, Bf16* y) {
  PdlReleaseAndWait();
  const size_t row = size_t{blockIdx.x} * kNormWarps + WarpIndex();
  if (row >= p.rows) return;
  x += row * p.columns;
  y += row * p.columns;
  const auto for_each_run = [&](auto body) {
    for (int first = LaneIndex() * kRunElements; first < p.columns; first += 32 * kRunElements) {
      body(LoadRun(x + first, p.columns - first), first, p.columns - first);
    }
  };
  const auto mean_of = [&](auto term) {
    float sum = 0;
    for_each_run([&](const RunOf<Bf16>& run, int, int left) {
#pragma unroll
      for (int i = 0; i < kRunElements; ++i) sum += i < left ? term(ToFloat(run[i])) : 0;
    });
    return LaneSum(sum) / p.columns;
  };
  const float mean = mean_of([](float value) { return value; });
  const float variance = mean_of([&](float value) { return (value - mean) * (value - mean); });
  const float scale = rsqrtf(variance + p.eps);
  for_each_run([&](const RunOf<Bf16>& run, int first, int left) {
    const RunOf<float> weights = LoadRun(weight + first, left),
                       biases = LoadRun(bias + first, left);
    const auto result = [&](int i) {
      return fmaf((ToFloat(run[i]) - mean) * scale, weights[i], biases[i]);
    };
    StoreRun(RoundedRun(result), y + first, left);
  });
}

}  // namespace

template <>
cudaError_t Enqueue(const Queue& queue, const PatchesParams& p, const PatchesBuffers& b) {
  return LaunchItems(queue, b.y.size() / 3,
                     CutPatches{p, b.pixels.data(), b.places.data(), b.y.data()});
}

template <>
cudaError_t Enqueue(const Queue& queue, const AddPositionsParams& p, const AddPositionsBuffers& b) {
  return LaunchItems(queue, b.places.size() * CeilDiv(p.columns, kRunElements),
                     AddPositions{p, b.table.data(), b.places.data(), b.y.data()});
}

template <>
cudaError_t Enqueue(const Queue& queue, const LayerNormParams& p, const LayerNormBuffers& b) {
  return Launch<LayerNormKernel>(queue, {dim3(CeilDiv(p.rows, kNormWarps)), 32 * kNormWarps}, p,
                                 b.x.data(), b.weight.data(), b.bias.data(), b.y.data());
}

template <>
cudaError_t Enqueue(const Queue& queue, const GeluParams& p, const GeluBuffers& b) {
  if (p.exact) return LaunchMap(queue, ExactGelu(), b.x, b.x.data());
  return LaunchMap(queue, TanhGelu{GateFormula::Of(Activation::kGeluTanh)}, b.x, b.x.data());
}

template <>
cudaError_t Enqueue(const Queue& queue, const ClampParams& p, const ClampBuffers& b) {
  return LaunchMap(queue, Clamp{p.low, p.high}, b.y, b.x.data());
}

template <>
cudaError_t Enqueue(const Queue& queue, const AxialRopeParams& p, const AxialRopeBuffers& b) {
  const AxialRope rope{p, b.x.data(), b.positions.data(), b.pair_axes.data(), b.turns.data()};
  return LaunchItems(queue, static_cast<size_t>(p.tokens) * rope.token_items(), rope);
}

template <>
cudaError_t Enqueue(const Queue& queue, const PoolParams& p, const PoolBuffers& b) {
  return LaunchItems(queue, b.y.size(),
                     Pool{p, b.x.data(), b.scale.data(), b.shift.data(), b.y.data()});
}

}  // namespace nibble::cuda
