#include "kernels/cpu/simd.h"

#include <algorithm>
#include <cmath>
#include <cstring>
#include <numeric>

#include "kernels/spec/sampling.h"

// Each target costs build time, and the tiles need vectors whose size the compiler knows.
#define HWY_DISABLED_TARGETS (~(HWY_AVX3 | HWY_AVX2 | HWY_NEON | HWY_EMU128 | HWY_SCALAR))

// Highway includes this file again for each target, and with it the four parts below.
#undef HWY_TARGET_INCLUDE
#define HWY_TARGET_INCLUDE "kernels/cpu/simd.cc"
// clang-format off
#include <hwy/foreach_target.h>
#include <hwy/highway.h>
#include <hwy/cache_control.h>
#include <hwy/contrib/math/math-inl.h>

#include "kernels/cpu/simd_vector-inl.h"
#include "kernels/cpu/simd_matrix-inl.h"
#include "kernels/cpu/simd_k_blocks-inl.h"
#include "kernels/cpu/simd_rows-inl.h"
// clang-format on

namespace nibble::cpu::HWY_NAMESPACE {

const Simd* Loops() {
  static constexpr Simd kLoops = {.panel_rows = kPanelRows,
                                  .gemv = Gemv,
                                  .dequantize = Dequantize,
                                  .to_k_inputs = ToKInputs,
                                  .multiply_k_blocks = MultiplyKBlocks,
                                  .multiply = Multiply<Strided<const float>>,
                                  .bf16 = {Widen<Bf16>, Multiply<const Strips<Bf16>&>},
                                  .fp8 = {Widen<Fp8>, Multiply<const Strips<Fp8>&>},
                                  .dots = Dots,
                                  .narrow = Narrow,
                                  .add = AddTo,
                                  .rms_norm = RmsNorm,
                                  .gate = Gate,
                                  .rotate = Rotate,
                                  .delta_rule = DeltaRule,
                                  .softmax_block = SoftmaxBlock,
                                  .soft_cap = SoftCap,
                                  .screen_logits = ScreenLogits,
                                  .max = MaxOf,
                                  .exponentials = Exponentials};
  return &kLoops;
}

}  // namespace nibble::cpu::HWY_NAMESPACE

#if HWY_ONCE
namespace nibble::cpu {

HWY_EXPORT(Loops);

const Simd& ChooseSimd() { return *HWY_DYNAMIC_DISPATCH(Loops)(); }

}  // namespace nibble::cpu
#endif
