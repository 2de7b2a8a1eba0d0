#include <algorithm>
#include <cstring>

#include "base/math.h"
#include "kernels/cpu/kernels.h"
#include "kernels/cpu/matrix.h"
#include "kernels/cpu/panel_product.h"

namespace nibble::cpu {
namespace {

// Tokens go through in bands, so that their fp32 copy stays small.
constexpr int kBandTokens = 44 * kTileTokens;
// With fewer tokens in a task, dequantizing its panel costs too large a share.
constexpr int kMinTaskTokens = 8 * kTileTokens;

// Widens the tokens [first, first + count) into the shared scratch.
Strided<const float> WidenTokens(Context& context, const PanelMatrix& matrix, const Bf16* x,
                                 size_t first, int count) {
  const int columns = matrix.shape().columns;
  const size_t stride = WideStride(columns);
  const Strided<float> wide{context.shared.Get<float>(count * stride), stride};
  context.ForEach(count, columns, [&](int64_t token, int) {
    WidenToken(context.simd, matrix, x + (first + token) * columns, wide.row(token));
  });
  return {wide.data, stride};
}

// Adds the bias to one token's sums for one panel, and writes them out.
void WriteSums(const Simd& simd, const LinearParams& params, const LinearBuffers& buffers,
               size_t token, int64_t panel, float* sums) {
  const int64_t first_row = panel * simd.panel_rows;
  const int rows = std::min<int64_t>(simd.panel_rows, params.matrix.rows - first_row);
  if (params.has_bias) {
    for (int row = 0; row < rows; ++row) sums[row] += buffers.bias[first_row + row];
  }
  std::byte* y = &buffers.y[(token * params.matrix.rows + first_row) * BytesOf(params.output)];
  if (params.output == FloatType::kF32) {
    std::memcpy(y, sums, rows * sizeof(float));
  } else {
    simd.narrow(sums, rows, reinterpret_cast<Bf16*>(y));
  }
}

void Gemv(Context& context, const LinearParams& params, const LinearBuffers& buffers,
          const PanelMatrix& matrix) {
  const Simd& simd = context.simd;
  const Strided<const float> x = WidenTokens(context, matrix, buffers.x.data(), 0, 1);
  const int columns = matrix.padded_columns();
  context.ForEach(matrix.panels(), int64_t{columns} * simd.panel_rows, [&](int64_t panel, int) {
    alignas(64) float sums[kMaxPanelRows];
    MultiplyPanel(simd, matrix, panel, x, 1, {sums, 0});
    WriteSums(simd, params, buffers, 0, panel, sums);
  });
}

void QmmBand(Context& context, const LinearParams& params, const LinearBuffers& buffers,
             const PanelMatrix& matrix, size_t first_token, int tokens) {
  const Simd& simd = context.simd;
  const size_t panel_rows = simd.panel_rows;
  const int columns = matrix.padded_columns();
  const Strided<const float> x =
      WidenTokens(context, matrix, buffers.x.data(), first_token, tokens);

  // Where panels alone are too few to keep every thread busy, the tokens are shared out too.
  const int wanted_parts = CeilDiv<int64_t>(8 * context.pool->threads(), matrix.panels());
  const int task_tokens =
      std::max(kMinTaskTokens, RoundUp(CeilDiv(tokens, wanted_parts), kTileTokens));
  const int parts = CeilDiv(tokens, task_tokens);

  const size_t scratch_floats = kBandTokens * panel_rows;
  context.ReserveOwn<float>(scratch_floats);
  context.ForEach(matrix.panels() * parts, columns * panel_rows, [&](int64_t task, int thread) {
    const int64_t panel = task / parts;
    const int first = task % parts * task_tokens, count = std::min(task_tokens, tokens - first);
    const Strided<float> sums{context.own[thread].Get<float>(scratch_floats), panel_rows};
    MultiplyPanel(simd, matrix, panel, {x.row(first), x.stride}, count, sums);
    for (int t = 0; t < count; ++t) {
      WriteSums(simd, params, buffers, first_token + first + t, panel, sums.row(t));
    }
  });
}

}  // namespace

template <>
void Run(Context& context, const LinearPlan& plan, const LinearBuffers& buffers) {
  const LinearParams& params = *plan.spec;
  const auto& matrix = static_cast<const PanelMatrix&>(*buffers.weights);
  if (plan.path == LinearPath::kGemv) return Gemv(context, params, buffers, matrix);
  for (int64_t first = 0; first < params.tokens; first += kBandTokens) {
    const int tokens = std::min<int64_t>(kBandTokens, params.tokens - first);
    QmmBand(context, params, buffers, matrix, first, tokens);
  }
}

template <>
void Run(Context& context, const EmbeddingParams& params, const EmbeddingBuffers& buffers) {
  const auto& matrix = static_cast<const PanelMatrix&>(*buffers.weights);
  const int columns = params.matrix.columns, panel_rows = context.simd.panel_rows;
  context.ForEach(params.tokens, int64_t{columns} * panel_rows, [&](int64_t token, int) {
    const int32_t given = buffers.ids[token];
    const int32_t id = given < 0 ? std::max(buffers.recent[-1 - given], 0) : given;
    const Panel panel = matrix.panel(id / panel_rows);
    const int lane = id % panel_rows;
    const auto put = [&](int column, float weight) {
      buffers.y[token * columns + column] = ToBf16(ToFloat(ToBf16(weight)) * params.scale);
    };
    if (matrix.has_k_blocks()) {
      for (int i = 0; i < columns; ++i) {
        put(i, KBlockWeight({panel.format.bits}, panel.words + lane, panel_rows, i));
      }
      return;
    }
    // A row shares its cache lines with its panel, so dequantizing the whole panel costs little
    // more.
    alignas(64) float weights[kBlockColumns * kMaxPanelRows];
    for (int begin = 0; begin < columns; begin += kBlockColumns) {
      const int count = std::min(kBlockColumns, columns - begin);
      context.simd.dequantize(panel, begin, begin + count, weights);
      for (int i = 0; i < count; ++i) put(begin + i, weights[i * panel_rows + lane]);
    }
  });
}

}  // namespace nibble::cpu
