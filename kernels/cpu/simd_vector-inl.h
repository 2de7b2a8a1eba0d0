// Vector types, loads and stores. A part of simd.cc, which includes it once for each target.

HWY_BEFORE_NAMESPACE();
namespace nibble::cpu::HWY_NAMESPACE {

namespace hn = hwy::HWY_NAMESPACE;

constexpr hn::ScalableTag<float> kF32;
constexpr hn::RebindToUnsigned<decltype(kF32)> kU32;
constexpr hn::RebindToSigned<decltype(kF32)> kI32;
constexpr hn::Rebind<uint16_t, decltype(kF32)> kU16;
constexpr int kLanes = hn::MaxLanes(kF32);

using Floats = hn::Vec<decltype(kF32)>;
using Words = hn::Vec<decltype(kU32)>;

HWY_INLINE Floats Splat(float value) { return hn::Set(kF32, value); }

HWY_INLINE Floats Load(const float* from) { return hn::LoadU(kF32, from); }

HWY_INLINE Floats Load(const Bf16* from) {
  const Words bits = hn::PromoteTo(kU32, hn::LoadU(kU16, &from->bits));
  return hn::BitCast(kF32, hn::ShiftLeft<16>(bits));
}

HWY_INLINE Floats Load(const F16* from) {
  const hn::Rebind<hwy::float16_t, decltype(kF32)> halves;
  return hn::PromoteTo(kF32, hn::LoadU(halves, reinterpret_cast<const hwy::float16_t*>(from)));
}

// The shift leaves the sign in the two top bits, and the mask clears the second.
HWY_INLINE Floats Load(const Fp8* from) {
  const hn::Rebind<int8_t, decltype(kF32)> bytes;
  const hn::Rebind<int16_t, decltype(kF32)> shorts;
  const hn::Rebind<hwy::float16_t, decltype(kF32)> halves;
  const auto codes = hn::PromoteTo(shorts, hn::LoadU(bytes, reinterpret_cast<const int8_t*>(from)));
  const auto bits = hn::And(hn::ShiftLeft<7>(hn::BitCast(kU16, codes)), hn::Set(kU16, 0xbfff));
  return hn::PromoteTo(kF32, hn::BitCast(halves, bits));
}

HWY_INLINE void Store(Floats values, float* to) { hn::StoreU(values, kF32, to); }

// Rounds as ToBf16 does; Highway's own conversion truncates in some releases.
HWY_INLINE void Store(Floats values, Bf16* to) {
  const Words bits = hn::BitCast(kU32, values);
  const Words odd = hn::And(hn::ShiftRight<16>(bits), hn::Set(kU32, 1));
  const Words rounded = hn::Add(bits, hn::Add(odd, hn::Set(kU32, 0x7fff)));
  const Words result = hn::IfThenElse(hn::RebindMask(kU32, hn::IsNaN(values)),
                                      hn::Or(bits, hn::Set(kU32, 0x400000)), rounded);
  hn::StoreU(hn::DemoteTo(kU16, hn::BitCast(kI32, hn::ShiftRight<16>(result))), kU16, &to->bits);
}

// The forms for an array of which only `left` elements remain. Missing ones read as zero. The end
// of an array thus takes the same arithmetic as the rest.
template <class T>
HWY_INLINE Floats Load(const T* from, int left) {
  if (HWY_LIKELY(left >= kLanes)) return Load(from);
  T padded[kLanes] = {};
  std::copy_n(from, left, padded);
  return Load(padded);
}

template <class T>
HWY_INLINE void Store(Floats values, T* to, int left) {
  if (HWY_LIKELY(left >= kLanes)) return Store(values, to);
  T padded[kLanes];
  Store(values, padded);
  std::copy_n(padded, left, to);
}

HWY_INLINE float SumOfLanes(Floats values) { return hn::GetLane(hn::SumOfLanes(kF32, values)); }
HWY_INLINE float MaxOfLanes(Floats values) { return hn::GetLane(hn::MaxOfLanes(kF32, values)); }

// exp(x) for x <= 0. Gives 0 for NaN, and well before the subnormals, on which processors are slow.
HWY_INLINE Floats ExpOrZero(Floats x) {
  const auto in_range = hn::Ge(x, Splat(-70));
  return hn::IfThenElseZero(in_range, hn::Exp(kF32, hn::IfThenElseZero(in_range, x)));
}

}  // namespace nibble::cpu::HWY_NAMESPACE
HWY_AFTER_NAMESPACE();
