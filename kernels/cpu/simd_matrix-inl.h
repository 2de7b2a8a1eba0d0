// The loops over weight panels. A part of simd.cc, which includes it once for each target.

HWY_BEFORE_NAMESPACE();
namespace nibble::cpu::HWY_NAMESPACE {

// Four independent sums hide the latency of a multiply-add even for a single token.
constexpr int kPanelVectors = 4;
constexpr int kPanelRows = kPanelVectors * kLanes;
static_assert(kPanelRows <= kMaxPanelRows && kKeyBlock % kPanelRows == 0);

// Processors do not prefetch across pages by themselves.
constexpr int kPrefetchWords = 4096 / sizeof(uint32_t);

using Kind = WeightFormat::Kind;

// table[code] for the code in the low four bits of each lane.
class CodeTable {
 public:
  explicit HWY_INLINE CodeTable(const float* values) {
    for (int i = 0; i < 16 / kLanes; ++i) parts_[i] = Load(values + i * kLanes);
  }

  HWY_INLINE Floats operator()(Words codes) const {
#if HWY_TARGET == HWY_AVX3
    // The permutations of x86 ignore the upper bits of an index.
    return hn::TableLookupLanes(parts_[0], hn::Indices512<float>{codes.raw});
#elif HWY_TARGET == HWY_AVX2
    const hn::Indices256<float> indices{codes.raw};
    const Floats low = hn::TableLookupLanes(parts_[0], indices);
    const Floats high = hn::TableLookupLanes(parts_[1], indices);
    return Floats{
        _mm256_blendv_ps(low.raw, high.raw, hn::BitCast(kF32, hn::ShiftLeft<28>(codes)).raw)};
#else
    return hn::GatherIndex(kF32, reinterpret_cast<const float*>(parts_),
                           hn::BitCast(kI32, hn::And(codes, hn::Set(kU32, 15))));
#endif
  }

 private:
  Floats parts_[16 / kLanes];
};

HWY_INLINE Floats LoadAs(FloatType type, const std::byte* data, size_t index) {
  if (type == FloatType::kBf16) return Load(reinterpret_cast<const Bf16*>(data) + index);
  if (type == FloatType::kF16) return Load(reinterpret_cast<const F16*>(data) + index);
  return Load(reinterpret_cast<const float*>(data) + index);
}

// Code `index` of each lane's stream in the low bits, with whatever follows it above.
template <int kBits>
HWY_INLINE Words CodesAt(const uint32_t* words, int index) {
  const int shift = index * kBits % 32;
  words += index * kBits / 32 * kPanelRows;
  const Words low = hn::ShiftRightSame(hn::LoadU(kU32, words), shift);
  if (shift + kBits <= 32) return low;
  return hn::Or(low, hn::ShiftLeftSame(hn::LoadU(kU32, words + kPanelRows), 32 - shift));
}

// Converts the E4M3 code in the low byte of each lane. No step has a subnormal float, on which some
// processors are slow: a subnormal code is read as a normal one, x, and then mended to 2x - 2^-6.
HWY_INLINE Floats FromE4M3(Words codes) {
  const Words magnitude = hn::And(hn::ShiftLeft<20>(codes), hn::Set(kU32, 0x7f << 20));
  const Floats x = hn::BitCast(kF32, hn::Add(magnitude, hn::Set(kU32, 120 << 23)));
  return hn::CopySignToAbs(hn::Min(x, hn::MulSub(x, Splat(2), Splat(0x1p-6f))),
                           hn::BitCast(kF32, hn::ShiftLeft<24>(codes)));
}

template <Kind kKind, int kBits>
HWY_INLINE Floats WeightsOf(Words codes, const CodeTable& table, Floats scale, Floats bias) {
  if (kKind == Kind::kDense) return hn::BitCast(kF32, hn::ShiftLeft<16>(codes));
  if (kKind == Kind::kTable || kKind == Kind::kNvfp4) return hn::Mul(table(codes), scale);
  if (kKind == Kind::kFp8) return hn::Mul(FromE4M3(codes), scale);
  const Words code = hn::And(codes, hn::Set(kU32, (1u << kBits) - 1));
  return hn::MulAdd(hn::ConvertTo(kF32, hn::BitCast(kI32, code)), scale, bias);
}

// Hands the weights of columns [begin, end) to sink.Take(column, vector, weights), in order.
template <Kind kKind, int kBits, class Sink>
HWY_NOINLINE void Decode(const Panel& panel, int begin, int end, Sink sink) {
  // So many codes fill a whole number of words, after which the shifts repeat.
  constexpr int kPeriod = 32 / std::gcd(32, kBits);
  constexpr int kPeriodWords = kPeriod * kBits / 32 * kPanelRows;
  const CodeTable table(panel.table);
  const WeightFormat format = panel.format;
  const uint32_t* words = panel.words + static_cast<size_t>(begin / kPeriod) * kPeriodWords;
  Floats sums[kPanelVectors], scales[kPanelVectors], biases[kPanelVectors];
  for (int v = 0; v < kPanelVectors; ++v) sums[v] = scales[v] = biases[v] = hn::Zero(kF32);

  int column = begin;
  for (size_t group = begin / format.group; column < end; ++group) {
    for (int v = 0; v < kPanelVectors; ++v) {
      const size_t index = group * kPanelRows + v * kLanes;
      if (kKind != Kind::kDense) scales[v] = LoadAs(format.type, panel.scales, index);
      if (kKind == Kind::kAffine) biases[v] = LoadAs(format.type, panel.biases, index);
      if (kKind == Kind::kSymmetric) biases[v] = hn::Mul(scales[v], Splat(-(1 << (kBits - 1))));
      if (kKind == Kind::kNvfp4) {
        scales[v] = hn::Mul(scales[v], LoadAs(FloatType::kF32, panel.biases, v * kLanes));
      }
    }
    const auto group_end = static_cast<int>(std::min<size_t>(end, (group + 1) * format.group));
    for (; column < group_end; column += kPeriod, words += kPeriodWords) {
      for (int i = 0; i < kPeriodWords; i += 16) hwy::Prefetch(words + kPrefetchWords + i);
#pragma GCC unroll 32
      for (int i = 0; i < kPeriod; ++i) {
#pragma GCC unroll 4
        for (int v = 0; v < kPanelVectors; ++v) {
          const Words codes = CodesAt<kBits>(words + v * kLanes, i);
          const Floats weights = WeightsOf<kKind, kBits>(codes, table, scales[v], biases[v]);
          sink.Take(column - begin + i, v, weights, sums[v]);
        }
      }
    }
  }
  for (int v = 0; v < kPanelVectors; ++v) sink.Finish(v, sums[v]);
}

template <class Sink>
HWY_INLINE void DecodeAnyFormat(const Panel& panel, int begin, int end, Sink sink) {
  const int bits = panel.format.bits;
  switch (panel.format.kind) {
    case Kind::kDense:
      return Decode<Kind::kDense, 16>(panel, begin, end, sink);
    case Kind::kTable:
      return Decode<Kind::kTable, 4>(panel, begin, end, sink);
    case Kind::kFp8:
      return Decode<Kind::kFp8, 8>(panel, begin, end, sink);
    case Kind::kNvfp4:
      return Decode<Kind::kNvfp4, 4>(panel, begin, end, sink);
    case Kind::kSymmetric:  // PanelMatrix has made narrower ones affine.
      return Decode<Kind::kSymmetric, 8>(panel, begin, end, sink);
    case Kind::kAffine:
    case Kind::kZeroPoint:  // PanelMatrix has turned its zero points into biases.
      break;
  }
  if (bits == 2) return Decode<Kind::kAffine, 2>(panel, begin, end, sink);
  if (bits == 3) return Decode<Kind::kAffine, 3>(panel, begin, end, sink);
  if (bits == 4) return Decode<Kind::kAffine, 4>(panel, begin, end, sink);
  if (bits == 5) return Decode<Kind::kAffine, 5>(panel, begin, end, sink);
  if (bits == 6) return Decode<Kind::kAffine, 6>(panel, begin, end, sink);
  return Decode<Kind::kAffine, 8>(panel, begin, end, sink);
}

struct SumProducts {
  const float* x;
  float* sums;

  HWY_INLINE void Take(size_t column, int, Floats weights, Floats& sum) const {
    sum = hn::MulAdd(Splat(x[column]), weights, sum);
  }
  HWY_INLINE void Finish(int vector, Floats sum) const { Store(sum, sums + vector * kLanes); }
};

struct KeepWeights {
  float* to;

  HWY_INLINE void Take(size_t column, int vector, Floats weights, Floats&) const {
    Store(weights, to + column * kPanelRows + vector * kLanes);
  }
  HWY_INLINE void Finish(int, Floats) const {}
};

void Gemv(const Panel& panel, int columns, const float* x, float* sums) {
  DecodeAnyFormat(panel, 0, columns, SumProducts{x, sums});
}

void Dequantize(const Panel& panel, int begin, int end, float* weights) {
  DecodeAnyFormat(panel, begin, end, KeepWeights{weights});
}

// The weights of a row, from a lane on.
HWY_INLINE Floats LoadRow(Strided<const float> weights, size_t row, int lane) {
  return Load(weights.row(row) + lane);
}
template <class T>
HWY_INLINE Floats LoadRow(const Strips<T>& weights, size_t row, int lane) {
  const int strip = lane / kStripLanes;
  const size_t offset = row * weights.stride + lane % kStripLanes;
  if (lane % kStripLanes == 0) hwy::Prefetch(weights.ahead[strip] + offset);
  return Load(weights.starts[strip] + offset);
}

template <int kTokens, class Weights>
HWY_NOINLINE void MultiplyTile(Strided<const float> x, Weights weights, int depth,
                               Strided<float> sums, bool accumulate) {
  // With only 16 registers, a tall tile takes the panel in two halves.
  constexpr bool kManyRegisters = HWY_TARGET == HWY_AVX3 || HWY_TARGET == HWY_NEON;
  constexpr int kVectors = kManyRegisters || kTokens <= 2 ? kPanelVectors : kPanelVectors / 2;
  for (int first = 0; first < kPanelRows; first += kVectors * kLanes) {
    Floats tile[kTokens][kVectors];
#pragma GCC unroll 24
    for (int i = 0; i < kTokens * kVectors; ++i) {
      const int t = i / kVectors, v = i % kVectors;
      tile[t][v] = accumulate ? Load(sums.row(t) + first + v * kLanes) : hn::Zero(kF32);
    }
    for (size_t c = 0; c < depth; ++c) {
      Floats row[kVectors];
#pragma GCC unroll 4
      for (int v = 0; v < kVectors; ++v) row[v] = LoadRow(weights, c, first + v * kLanes);
#pragma GCC unroll 24
      for (int i = 0; i < kTokens * kVectors; ++i) {
        const int t = i / kVectors, v = i % kVectors;
        tile[t][v] = hn::MulAdd(Splat(x.row(t)[c]), row[v], tile[t][v]);
      }
    }
#pragma GCC unroll 24
    for (int i = 0; i < kTokens * kVectors; ++i) {
      const int t = i / kVectors, v = i % kVectors;
      Store(tile[t][v], sums.row(t) + first + v * kLanes);
    }
  }
}

template <class Weights>
void Multiply(Strided<const float> x, int tokens, Weights weights, int depth, Strided<float> sums,
              bool accumulate) {
  static constexpr decltype(&MultiplyTile<1, Weights>) kTiles[kTileTokens] = {
      MultiplyTile<1, Weights>, MultiplyTile<2, Weights>, MultiplyTile<3, Weights>,
      MultiplyTile<4, Weights>, MultiplyTile<5, Weights>, MultiplyTile<6, Weights>};
  for (int t = 0; t < tokens; t += kTileTokens) {
    kTiles[std::min(kTileTokens, tokens - t) - 1]({x.row(t), x.stride}, weights, depth,
                                                  {sums.row(t), sums.stride}, accumulate);
  }
}

}  // namespace nibble::cpu::HWY_NAMESPACE
HWY_AFTER_NAMESPACE();
