#include "server/image/filter.h"

#define HWY_DISABLED_TARGETS (~(HWY_AVX2 | HWY_NEON | HWY_EMU128 | HWY_SCALAR))

// Highway includes this file again for each target.
#undef HWY_TARGET_INCLUDE
#define HWY_TARGET_INCLUDE "server/image/filter.cc"
// clang-format off
#include <hwy/foreach_target.h>
#include <hwy/highway.h>
// clang-format on

HWY_BEFORE_NAMESPACE();
namespace nibble::HWY_NAMESPACE {

namespace hn = hwy::HWY_NAMESPACE;

// Writes one vector's worth of weighted sums. Term i has its bytes at source(i).
template <class Lanes, class Source>
HWY_INLINE void Weigh(Lanes lanes, std::span<const int32_t> weights, Source source,
                      uint8_t* target) {
  const hn::Rebind<uint8_t, Lanes> bytes;
  auto sums = hn::Set(lanes, 1 << (kFilterFractionBits - 1));
  for (size_t i = 0; i < weights.size(); ++i) {
    const auto values = hn::PromoteTo(lanes, hn::LoadU(bytes, source(i)));
    sums = hn::Add(sums, hn::Mul(values, hn::Set(lanes, weights[i])));
  }
  hn::StoreU(hn::DemoteTo(bytes, hn::ShiftRight<kFilterFractionBits>(sums)), bytes, target);
}

void Across(const uint8_t* source, std::span<const Taps> all, uint8_t* target) {
  const hn::CappedTag<int32_t, 4> lanes;
  for (const Taps& taps : all) {
    for (size_t channel = 0; channel < 3; channel += hn::Lanes(lanes)) {
      const uint8_t* first = source + 3 * taps.first + channel;
      Weigh(
          lanes, taps.weights, [first](size_t i) { return first + 3 * i; }, target + channel);
    }
    target += 3;
  }
}

void Down(std::span<const uint8_t* const> rows, std::span<const int32_t> weights,
          std::span<uint8_t> target) {
  const hn::ScalableTag<int32_t> lanes;
  size_t at = 0;
  const auto source = [&](size_t i) { return rows[i] + at; };
  for (; at + hn::Lanes(lanes) <= target.size(); at += hn::Lanes(lanes)) {
    Weigh(lanes, weights, source, &target[at]);
  }
  for (; at < target.size(); ++at) Weigh(hn::CappedTag<int32_t, 1>(), weights, source, &target[at]);
}

}  // namespace nibble::HWY_NAMESPACE
HWY_AFTER_NAMESPACE();

#if HWY_ONCE
namespace nibble {

HWY_EXPORT(Across);
HWY_EXPORT(Down);

void FilterAcross(const uint8_t* source, std::span<const Taps> all, uint8_t* target) {
  HWY_DYNAMIC_DISPATCH(Across)(source, all, target);
}

void FilterDown(std::span<const uint8_t* const> rows, std::span<const int32_t> weights,
                std::span<uint8_t> target) {
  HWY_DYNAMIC_DISPATCH(Down)(rows, weights, target);
}

}  // namespace nibble
#endif
