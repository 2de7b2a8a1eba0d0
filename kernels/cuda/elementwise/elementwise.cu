// The kernels that work element by element, and RMSNorm. Each of the former is a formula for Map or
// a functor for ItemKernel, whose item is one element unless its comment says otherwise. Fusion
// keeps most of them off the hot path, so they are plain and not tuned.
#include "kernels/cuda/arch/formulas.cuh"
#include "kernels/cuda/attention/cache_store.cuh"
#include "kernels/cuda/elementwise/elementwise.h"
#include "kernels/cuda/elementwise/items.cuh"
#include "kernels/spec/stored.h"

namespace nibble::cuda {
namespace {

struct Convert {
  FloatType from, to;
  const std::byte* x;
  std::byte* y;

  __device__ void operator()(size_t i) const {
    const float value = FloatAt(x, from, i);
    if (to == FloatType::kF32) {
      memcpy(y + 4 * i, &value, 4);
    } else {
      const uint16_t bits = to == FloatType::kBf16 ? ToBf16(value).bits : ToF16(value).bits;
      memcpy(y + 2 * i, &bits, 2);
    }
  }
};

struct Gate {
  GateFormula formula;

  __device__ float operator()(float gate, float up) const { return Activate(formula, gate, up); }
};

// An item is kCount consecutive elements. Their gates are either consecutive too, or a single
// value.
template <int kCount>
struct SigmoidGate {
  SigmoidGateParams p;
  const Bf16* gate;
  Bf16* y;

  __device__ void operator()(size_t i) const {
    using Run = Values<Bf16, kCount>;
    const unsigned width = p.groups * p.columns / kCount;
    const size_t row = i / width;
    const unsigned within = (i - row * width) * kCount;
    const Bf16* from = gate + row * p.row_stride + size_t{within / p.columns} * p.group_stride +
                       size_t{within % p.columns} * p.column_stride;
    Run values = reinterpret_cast<const Run*>(y)[i], gates;
    if (p.column_stride == 0) {
      for (Bf16& each : gates.items) each = *from;
    } else {
      gates = *reinterpret_cast<const Run*>(from);
    }
#pragma unroll
    for (int j = 0; j < kCount; ++j) {
      values[j] = ToBf16(ToFloat(values[j]) * Sigmoid(ToFloat(gates[j])));
    }
    reinterpret_cast<Run*>(y)[i] = values;
  }
};

struct Add {
  float x_scale, scale;

  __device__ float operator()(float x, float y) const { return fmaf(x_scale, x, y) * scale; }
};

struct SoftCap {
  float cap;
  float* logits;

  __device__ void operator()(size_t i) const { logits[i] = cap * tanhf(logits[i] / cap); }
};

// An item is 16 bits, whatever the type of the rows.
struct TakeRows {
  size_t units;
  int adapter;
  const uint16_t* x;
  const int32_t *adapters, *sources;
  uint16_t* y;

  __device__ void operator()(size_t i) const {
    const size_t row = i / units;
    if (adapters[sources != nullptr ? sources[row] : row] == adapter) y[i] = x[i];
  }
};

// The item of a pair's first element writes both, so that y may be x.
struct Rope {
  int heads, head_dim, pairs, distance;
  float magnitude;
  PositionFactor factor;
  const Bf16* x;
  const int32_t* positions;
  const uint64_t* turns;
  Bf16* y;

  __device__ void operator()(size_t i) const {
    const int element = static_cast<int>(i % head_dim);
    if (element < pairs) {
      float first = ToFloat(x[i]), second = ToFloat(x[i + distance]);
      const int position = positions[i / head_dim / heads];
      Rotate(first, second, CosAndSin(turns[element], position), magnitude * factor.At(position));
      y[i] = ToBf16(first);
      y[i + distance] = ToBf16(second);
    } else if (element < distance || element >= distance + pairs) {
      y[i] = x[i];
    }
  }
};

// An item is one `Unit` of a row.
template <class Unit>
struct CopyRows {
  static constexpr int kElements = sizeof(Unit) / sizeof(Bf16);

  CopyRowsParams p;
  const Bf16* x;
  Bf16* y;
  const int32_t *sources, *targets;  // Either may be null.

  __device__ void operator()(size_t i) const {
    const size_t units = p.columns / kElements;
    const int64_t row = i / units, source = sources != nullptr ? sources[row] : row,
                  target = targets != nullptr ? targets[row] : row;
    if (source < 0) return;
    reinterpret_cast<Unit*>(y + target * p.y_pitch)[i % units] =
        reinterpret_cast<const Unit*>(x + source * p.x_pitch)[i % units];
  }
};

// An item is a run of a key, and the same of its value.
struct Append {
  ScaledCache cache;
  const Bf16 *k, *v;
  const int32_t* places;

  __device__ void operator()(size_t item) const {
    const size_t first = item * kRunElements, head_index = first / cache.head_dim;
    const int place = places[head_index / cache.kv_heads];
    if (place < 0) return;
    const int head = head_index % cache.kv_heads, element = first % cache.head_dim;
    const RunOf<Bf16> key = LoadRun(k + first), value = LoadRun(v + first);
    Store(key, place, head, element);
    Store(value, place, cache.kv_heads + head, element);
  }

  __device__ void Store(const RunOf<Bf16>& run, int place, int head, int element) const {
    if (cache.format == KvFormat::kBf16)
      return StoreRun(run, cache.At<Bf16>(place, head) + element);
#pragma unroll
    for (int i = 0; i < kRunElements; ++i) StoreInCache(cache, place, head, element + i, run[i]);
  }
};

// The embedding. A negative id stands for the token that batch slot -1 - id has just sampled.
struct Lookup {
  TiledMatrix matrix;
  float scale;
  const int32_t *ids, *recent;
  Bf16* y;

  __device__ void operator()(size_t i) const {
    const int id = ids[i / matrix.columns];
    y[i] = ToBf16(ToFloat(matrix.At(id < 0 ? max(recent[-1 - id], 0) : id, i % matrix.columns)) *
                  scale);
  }
};

// A block takes one row. It adds up the squares in one pass, and scales the row in a second.
__global__ void RmsNormKernel(const Bf16* x, const float* weight, Bf16* y, int columns, float eps) {
  __shared__ float warp_sums[32];
  PdlLaunchDependents();
  if (weight != nullptr) {
    for (int i = 8 * threadIdx.x; i < columns; i += 8 * blockDim.x) PrefetchToL2(weight + i);
  }
  PdlWait();
  x += size_t{blockIdx.x} * columns;
  y += size_t{blockIdx.x} * columns;
  float sum = 0;
#pragma unroll 4
  for (int i = threadIdx.x; i < columns; i += blockDim.x) sum += ToFloat(x[i]) * ToFloat(x[i]);
  sum = LaneSum(sum);
  if (LaneIndex() == 0) warp_sums[threadIdx.x / 32] = sum;
  __syncthreads();
  sum = LaneSum(LaneIndex() < blockDim.x / 32 ? warp_sums[LaneIndex()] : 0);
  const float scale = InverseRms(sum, columns, eps);
  for (int i = threadIdx.x; i < columns; i += blockDim.x) {
    y[i] = ToBf16(ToFloat(x[i]) * scale * (weight != nullptr ? weight[i] : 1));
  }
}

}  // namespace

template <>
cudaError_t Enqueue(const Queue& queue, const ConvertParams& p, const ConvertBuffers& b) {
  return LaunchItems(queue, p.elements, Convert{p.from, p.to, b.x.data(), b.y.data()});
}

template <>
cudaError_t Enqueue(const Queue& queue, const RmsNormParams& p, const RmsNormBuffers& b) {
  const int threads = RoundUp(CeilDiv(std::min(p.columns, 4096), 4), 32);
  return Launch<RmsNormKernel>(queue, {dim3(p.rows), threads}, b.x.data(),
                               p.weighted ? b.weight.data() : nullptr, b.y.data(), p.columns,
                               p.eps);
}

template <>
cudaError_t Enqueue(const Queue& queue, const GatedActivationParams& p,
                    const GatedActivationBuffers& b) {
  return LaunchMap(queue, Gate{GateFormula::Of(p.activation)}, b.y, b.gate.data(), b.up.data());
}

template <>
cudaError_t Enqueue(const Queue& queue, const SigmoidGateParams& p, const SigmoidGateBuffers& b) {
  const auto is_aligned = [&](const Bf16* values) {
    return p.columns % 64 == 0 && reinterpret_cast<uintptr_t>(values) % 16 == 0;
  };
  const bool wide_gates = p.column_stride == 1 && p.row_stride % 8 == 0 &&
                          p.group_stride % 8 == 0 && is_aligned(b.gate.data());
  if (is_aligned(b.y.data()) && (wide_gates || p.column_stride == 0)) {
    return LaunchItems(queue, b.y.size() / 8, SigmoidGate<8>{p, b.gate.data(), b.y.data()});
  }
  return LaunchItems(queue, b.y.size(), SigmoidGate<1>{p, b.gate.data(), b.y.data()});
}

template <>
cudaError_t Enqueue(const Queue& queue, const SoftCapParams& p, const SoftCapBuffers& b) {
  return LaunchItems(queue, b.logits.size(), SoftCap{p.cap, b.logits.data()});
}

template <>
cudaError_t Enqueue(const Queue& queue, const AddParams& p, const AddBuffers& b) {
  return LaunchMap(queue, Add{p.x_scale, p.scale}, b.y, b.x.data(), b.y.data());
}

template <>
cudaError_t Enqueue(const Queue& queue, const CopyRowsParams& p, const CopyRowsBuffers& b) {
  const auto launch = [&]<class Unit>(Unit) {
    const auto list = [](std::span<const int32_t> of) { return of.empty() ? nullptr : of.data(); };
    return LaunchItems(queue, static_cast<size_t>(p.rows) * p.columns / CopyRows<Unit>::kElements,
                       CopyRows<Unit>{p, b.x.data(), b.y.data(), list(b.sources), list(b.targets)});
  };
  const auto addresses =
      reinterpret_cast<uintptr_t>(b.x.data()) | reinterpret_cast<uintptr_t>(b.y.data());
  const bool aligned = addresses % 16 == 0 && (p.columns | p.x_pitch | p.y_pitch) % 8 == 0;
  return aligned ? launch(uint4{}) : launch(Bf16{});
}

template <>
cudaError_t Enqueue(const Queue& queue, const GatherParams& p, const GatherBuffers& b) {
  const auto rows = static_cast<int>(b.indices.size());
  return Enqueue(queue, CopyRowsParams{rows, p.columns, p.columns, p.columns},
                 {.x = b.x, .y = b.y, .sources = b.indices});
}

template <>
cudaError_t Enqueue(const Queue& queue, const TakeRowsParams& p, const TakeRowsBuffers& b) {
  return LaunchItems(queue, b.y.size() / 2,
                     TakeRows{static_cast<size_t>(p.units), p.adapter,
                              reinterpret_cast<const uint16_t*>(b.x.data()), b.adapters.data(),
                              p.has_sources ? b.sources.data() : nullptr,
                              reinterpret_cast<uint16_t*>(b.y.data())});
}

template <>
cudaError_t Enqueue(const Queue& queue, const RopeParams& p, const RopeBuffers& b) {
  const Rotation& r = p.rotation;
  return LaunchItems(queue, b.y.size(),
                     Rope{p.heads, r.head_dim, r.rotary_dim / 2, r.pairing_dim / 2, r.magnitude,
                          p.factor, b.x.data(), b.positions.data(), b.turns.data(), b.y.data()});
}

template <>
cudaError_t Enqueue(const Queue& queue, const CacheAppendParams& p, const CacheAppendBuffers& b) {
  const auto cache = ScaledCache::Of(p.cache, b.cache, b.scales);
  return LaunchItems(queue, b.k.size() / kRunElements,
                     Append{cache, b.k.data(), b.v.data(), b.places.data()});
}

cudaError_t LaunchEmbedding(const Queue& queue, const TiledMatrix& matrix, float scale,
                            const EmbeddingBuffers& b) {
  return LaunchItems(queue, b.y.size(),
                     Lookup{matrix, scale, b.ids.data(), b.recent.data(), b.y.data()});
}

}  // namespace nibble::cuda
