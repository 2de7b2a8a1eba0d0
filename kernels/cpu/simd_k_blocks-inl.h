// The loops over the panels of k_blocks.h. A part of simd.cc, which includes it once for each
// target. A lane's word is a pair of 16-bit integers, for two neighbouring columns.

HWY_BEFORE_NAMESPACE();
namespace nibble::cpu::HWY_NAMESPACE {

using Ints = hn::Vec<decltype(kI32)>;

#if HWY_TARGET == HWY_AVX3 || HWY_TARGET == HWY_AVX2
constexpr hn::Repartition<int16_t, decltype(kI32)> kI16;

HWY_INLINE Ints SumOfProducts(Ints a, Ints b) {
  Ints unused = hn::Zero(kI32);  // On x86 the first sum gets both products.
  return hn::ReorderWidenMulAccumulate(kI32, hn::BitCast(kI16, a), hn::BitCast(kI16, b),
                                       hn::Zero(kI32), unused);
}
HWY_INLINE Ints MultiplyPairs(Ints a, Ints b) {
  return hn::BitCast(kI32, hn::Mul(hn::BitCast(kI16, a), hn::BitCast(kI16, b)));
}
HWY_INLINE Ints SubtractFromPairs(Ints a, int16_t b) {
  return hn::BitCast(kI32, hn::Sub(hn::BitCast(kI16, a), hn::Set(kI16, b)));
}
// Sums of integers may be reordered, which would put those of a whole tile on the stack.
HWY_INLINE void KeepInOrder(Ints& sum) { asm("" : "+v"(sum.raw)); }
#else
HWY_INLINE Ints First(Ints pair) { return hn::ShiftRight<16>(hn::ShiftLeft<16>(pair)); }
HWY_INLINE Ints Second(Ints pair) { return hn::ShiftRight<16>(pair); }
HWY_INLINE Ints Paired(Ints first, Ints second) {
  return hn::Or(hn::And(first, hn::Set(kI32, 0xffff)), hn::ShiftLeft<16>(second));
}
HWY_INLINE Ints SumOfProducts(Ints a, Ints b) {
  return hn::Add(hn::Mul(First(a), First(b)), hn::Mul(Second(a), Second(b)));
}
HWY_INLINE Ints MultiplyPairs(Ints a, Ints b) {
  return Paired(hn::Mul(First(a), First(b)), hn::Mul(Second(a), Second(b)));
}
HWY_INLINE Ints SubtractFromPairs(Ints a, int16_t b) {
  return Paired(hn::Sub(First(a), hn::Set(kI32, b)), hn::Sub(Second(a), hn::Set(kI32, b)));
}
HWY_INLINE void KeepInOrder(Ints&) {}
#endif

HWY_INLINE Ints SplatPair(const KInput& input, int pair) {
  int32_t both;
  std::memcpy(&both, &input.values[2 * pair], sizeof both);
  return hn::Set(kI32, both);
}

void ToKInputs(const Bf16* x, int blocks, KInput* inputs) {
  constexpr hn::Rebind<int16_t, decltype(kI32)> kNarrow;
  for (KInput* input = inputs; input < inputs + blocks; ++input, x += kKBlockColumns) {
    Floats largest = hn::Zero(kF32), total = hn::Zero(kF32);
    for (int i = 0; i < kKBlockColumns; i += kLanes) {
      largest = hn::Max(largest, hn::Abs(Load(x + i)));
      total = hn::Add(total, hn::Abs(Load(x + i)));
    }
    const float sum = SumOfLanes(total);
    const float least_step =
        std::max({MaxOfLanes(largest) / INT16_MAX, sum / KInput::kMaxSum, 0x1p-100f});
    const auto step = BitCast<float>((BitCast<uint32_t>(least_step) + 0x7fffff) & 0x7f800000);
    // An activation that is not finite makes every sum NaN, whatever the integers are.
    input->step = std::isfinite(sum) ? step : NAN;
    const Floats inverse = Splat(std::isfinite(sum) ? 1 / step : 0);
    for (int i = 0; i < kKBlockColumns; i += kLanes) {
      const Floats value = hn::Mul(Load(x + i), inverse);
      hn::StoreU(hn::DemoteTo(kNarrow, hn::NearestInt(hn::IfThenZeroElse(hn::IsNaN(value), value))),
                 kNarrow, input->values + i);
    }
    for (int group = 0; group < 8; ++group) {
      const int16_t* values = input->values + 32 * group;
      const int first = std::accumulate(values, values + 16, 0);
      const int second = std::accumulate(values + 16, values + 32, 0);
      input->sums_of_16[2 * group] = static_cast<float>(first) * step;
      input->sums_of_16[2 * group + 1] = static_cast<float>(second) * step;
      input->sums_of_32[group] = static_cast<float>(first + second) * step;
    }
  }
}

// The rows of one vector, in one block.
template <int kBits>
struct KLanes {
  static constexpr KBlock kLayout{kBits};
  static constexpr int kGroups = kLayout.groups(), kGroupPairs = kKBlockColumns / 2 / kGroups;

  const uint32_t* words;

  // `pair` is below 16, and counts within a run of 32 columns.
  HWY_INLINE Ints Codes(int run, int pair) const {
    Words codes = Plane(run, kLayout.PlaceOf(pair, false), kLayout.low_bits(), 0);
    if (kLayout.high_bits() > 0) {
      codes = hn::Or(
          codes, Plane(run, kLayout.PlaceOf(pair, true), kLayout.high_bits(), kLayout.low_bits()));
    }
    const Ints pairs = hn::BitCast(kI32, codes);
    return kLayout.has_mins() ? pairs : SubtractFromPairs(pairs, kLayout.middle());
  }
  HWY_INLINE Ints Scale(int group) const { return Byte(kLayout.scales_at(), group); }
  HWY_INLINE Floats d() const {
    return Half(hn::And(Word(kLayout.floats_at()), hn::Set(kU32, 0xffff)));
  }
  HWY_INLINE Floats m() const { return Half(hn::ShiftRight<16>(Word(kLayout.floats_at()))); }
  HWY_INLINE Floats Bias(Floats m, int group) const {
    return hn::Mul(m, hn::ConvertTo(kF32, Byte(kLayout.mins_at(), group)));
  }
  HWY_INLINE static const float* SumsOf(const KInput& input) {
    return kGroups == 8 ? input.sums_of_32 : input.sums_of_16;
  }

 private:
  HWY_INLINE Words Word(int index) const { return hn::LoadU(kU32, words + index * kPanelRows); }
  HWY_INLINE Words Plane(int run, KBlock::Place place, int width, int at) const {
    const Words word = Word(run * kBits + place.word);
    const Words moved = place.shift >= at ? hn::ShiftRightSame(word, place.shift - at)
                                          : hn::ShiftLeftSame(word, at - place.shift);
    return hn::And(moved, hn::Set(kU32, (((1u << width) - 1) << at) * 0x10001));
  }
  HWY_INLINE Ints Byte(int at, int index) const {
    return hn::ShiftRight<24>(
        hn::BitCast(kI32, hn::ShiftLeftSame(Word(at + index / 4), 24 - index % 4 * 8)));
  }
  HWY_INLINE static Floats Half(Words bits) {
    const hn::Rebind<hwy::float16_t, decltype(kF32)> halves;
    return hn::PromoteTo(kF32, hn::BitCast(halves, hn::DemoteTo(kU16, hn::BitCast(kI32, bits))));
  }
};

// One token. It takes the same steps in floats as MultiplyKTile, so both give the same bits.
template <int kBits>
HWY_NOINLINE void KGemv(const uint32_t* words, int blocks, const KInput* inputs, float* sums) {
  using Lanes = KLanes<kBits>;
  constexpr int kRunGroups = Lanes::kGroups / 8, kBlockWords = Lanes::kLayout.words() * kPanelRows;
  std::fill_n(sums, kPanelRows, 0.0f);
  for (const KInput* input = inputs; input < inputs + blocks; ++input, words += kBlockWords) {
    Ints totals[kPanelVectors];
    for (Ints& total : totals) total = hn::Zero(kI32);
    for (int run = 0; run < 8; ++run) {
      for (int i = 0; i < CeilDiv(kBlockWords / 8, 16); ++i) {
        hwy::Prefetch(words + kPrefetchWords + run * kBlockWords / 8 + 16 * i);
      }
#pragma GCC unroll 2
      for (int half = 0; half < kRunGroups; ++half) {
        Ints parts[kPanelVectors];
#pragma GCC unroll 16
        for (int i = 0; i < Lanes::kGroupPairs; ++i) {
          const int pair = half * Lanes::kGroupPairs + i;
          const Ints x = SplatPair(*input, 16 * run + pair);
#pragma GCC unroll 4
          for (int v = 0; v < kPanelVectors; ++v) {
            const Ints products = SumOfProducts(Lanes{words + v * kLanes}.Codes(run, pair), x);
            parts[v] = i == 0 ? products : hn::Add(parts[v], products);
            KeepInOrder(parts[v]);
          }
        }
#pragma GCC unroll 4
        for (int v = 0; v < kPanelVectors; ++v) {
          const Ints scale = Lanes{words + v * kLanes}.Scale(run * kRunGroups + half);
          totals[v] = hn::Add(totals[v], hn::Mul(parts[v], scale));
        }
      }
    }
#pragma GCC unroll 4
    for (int v = 0; v < kPanelVectors; ++v) {
      const Lanes lanes{words + v * kLanes};
      Floats sum = hn::Mul(hn::ConvertTo(kF32, totals[v]), hn::Mul(lanes.d(), Splat(input->step)));
      const Floats m = lanes.m();
#pragma GCC unroll 16
      for (int g = 0; g < (Lanes::kLayout.has_mins() ? Lanes::kGroups : 0); ++g) {
        sum = hn::NegMulAdd(lanes.Bias(m, g), Splat(Lanes::SumsOf(*input)[g]), sum);
      }
      Store(hn::Add(Load(sums + v * kLanes), sum), sums + v * kLanes);
    }
  }
}

// With only 16 registers, a tile takes the panel in two halves.
constexpr int kKTileVectors =
    HWY_TARGET == HWY_AVX3 || HWY_TARGET == HWY_NEON ? kPanelVectors : kPanelVectors / 2;

// Some rows of a block, unpacked once for all the tokens.
struct KUnpacked {
  Ints weights[kKBlockColumns / 2][kKTileVectors];  // Each is scale * code.
  Floats d[kKTileVectors], biases[16][kKTileVectors];
  int bias_count;
};

template <int kBits>
HWY_NOINLINE void UnpackKBlock(const uint32_t* words, KUnpacked& to) {
  using Lanes = KLanes<kBits>;
  to.bias_count = Lanes::kLayout.has_mins() ? Lanes::kGroups : 0;
  for (int v = 0; v < kKTileVectors; ++v) {
    const Lanes lanes{words + v * kLanes};
    for (int run = 0; run < 8; ++run) {
      Ints twice = hn::Zero(kI32);
#pragma GCC unroll 16
      for (int pair = 0; pair < 16; ++pair) {
        if (pair % Lanes::kGroupPairs == 0) {
          const Ints scale = lanes.Scale((16 * run + pair) / Lanes::kGroupPairs);
          twice = hn::Or(hn::And(scale, hn::Set(kI32, 0xffff)), hn::ShiftLeft<16>(scale));
        }
        to.weights[16 * run + pair][v] = MultiplyPairs(lanes.Codes(run, pair), twice);
      }
    }
    to.d[v] = lanes.d();
    const Floats m = lanes.m();
    for (int g = 0; g < to.bias_count; ++g) to.biases[g][v] = lanes.Bias(m, g);
  }
}

// Adds one block's terms to the sums of kTokens tokens.
template <int kTokens>
HWY_NOINLINE void MultiplyKTile(const KUnpacked& block, Strided<const float> inputs,
                                Strided<float> sums) {
  const auto input = [&](int t) -> const KInput& {
    return *reinterpret_cast<const KInput*>(inputs.row(t));
  };
  Ints totals[kTokens][kKTileVectors];
#pragma GCC unroll 24
  for (int i = 0; i < kTokens * kKTileVectors; ++i) {
    totals[i / kKTileVectors][i % kKTileVectors] = hn::Zero(kI32);
  }
#pragma GCC unroll 2
  for (int pair = 0; pair < kKBlockColumns / 2; ++pair) {
#pragma GCC unroll 24
    for (int i = 0; i < kTokens * kKTileVectors; ++i) {
      const int t = i / kKTileVectors, v = i % kKTileVectors;
      totals[t][v] =
          hn::Add(totals[t][v], SumOfProducts(block.weights[pair][v], SplatPair(input(t), pair)));
      KeepInOrder(totals[t][v]);
    }
  }
  Floats tile[kTokens][kKTileVectors];
#pragma GCC unroll 24
  for (int i = 0; i < kTokens * kKTileVectors; ++i) {
    const int t = i / kKTileVectors, v = i % kKTileVectors;
    tile[t][v] =
        hn::Mul(hn::ConvertTo(kF32, totals[t][v]), hn::Mul(block.d[v], Splat(input(t).step)));
  }
  for (int g = 0; g < block.bias_count; ++g) {
#pragma GCC unroll 24
    for (int i = 0; i < kTokens * kKTileVectors; ++i) {
      const int t = i / kKTileVectors, v = i % kKTileVectors;
      const float* group_sums = block.bias_count == 8 ? input(t).sums_of_32 : input(t).sums_of_16;
      tile[t][v] = hn::NegMulAdd(block.biases[g][v], Splat(group_sums[g]), tile[t][v]);
    }
  }
#pragma GCC unroll 24
  for (int i = 0; i < kTokens * kKTileVectors; ++i) {
    float* to = sums.row(i / kKTileVectors) + i % kKTileVectors * kLanes;
    Store(hn::Add(Load(to), tile[i / kKTileVectors][i % kKTileVectors]), to);
  }
}

void MultiplyKBlocks(KBlock layout, const uint32_t* words, int blocks, Strided<const float> inputs,
                     int tokens, Strided<float> sums) {
  static constexpr decltype(&KGemv<2>) kGemvs[] = {KGemv<2>, KGemv<3>, KGemv<4>, KGemv<5>,
                                                   KGemv<6>};
  static constexpr decltype(&UnpackKBlock<2>) kUnpackers[] = {
      UnpackKBlock<2>, UnpackKBlock<3>, UnpackKBlock<4>, UnpackKBlock<5>, UnpackKBlock<6>};
  static constexpr decltype(&MultiplyKTile<1>) kTiles[kTileTokens] = {
      MultiplyKTile<1>, MultiplyKTile<2>, MultiplyKTile<3>,
      MultiplyKTile<4>, MultiplyKTile<5>, MultiplyKTile<6>};
  if (tokens == 1) {
    return kGemvs[layout.bits - 2](words, blocks, reinterpret_cast<const KInput*>(inputs.data),
                                   sums.data);
  }
  for (int t = 0; t < tokens; ++t) std::fill_n(sums.row(t), kPanelRows, 0.0f);
  KUnpacked unpacked;
  const int block_words = layout.words() * kPanelRows;
  for (int block = 0; block < blocks; ++block, words += block_words) {
    for (int i = 0; i < block_words; i += 16) hwy::Prefetch(words + block_words + i);
    for (int first = 0; first < kPanelRows; first += kKTileVectors * kLanes) {
      kUnpackers[layout.bits - 2](words + first, unpacked);
      for (int t = 0; t < tokens; t += kTileTokens) {
        kTiles[std::min(kTileTokens, tokens - t) - 1](
            unpacked, {inputs.row(t) + block * sizeof(KInput) / sizeof(float), inputs.stride},
            {sums.row(t) + first, sums.stride});
      }
    }
  }
}

}  // namespace nibble::cpu::HWY_NAMESPACE
HWY_AFTER_NAMESPACE();
