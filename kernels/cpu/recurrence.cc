// Gated DeltaNet on the CPU. Decode and prefill both go token by token, so the bits do not depend
// on where a sequence is cut.
#include <algorithm>
#include <cmath>

#include "kernels/cpu/kernels.h"

namespace nibble::cpu {
namespace {

constexpr int kMaxDim = 128, kHistory = kConvolutionWidth - 1;

float Sigmoid(float x) { return 1 / (1 + std::exp(-x)); }

float SumOfSquares(const float* x, int count) {
  float sum = 0;
  for (int i = 0; i < count; ++i) sum += x[i] * x[i];
  return sum;
}

// The work on one value head of one row.
class Head {
 public:
  Head(const RecurrenceParams& params, const RecurrenceBuffers& buffers, int head)
      : p_(params), b_(buffers), head_(head), dim_(params.heads.dim) {}

  // Updates the row's `to` state in place.
  void Run(const Simd& simd, const RecurrentRow& row) const {
    if (row.repeats != 0) {
      std::copy_n(Tail(row.from) + p_.heads.history_elements(), dim_, Output(row.first_token));
      return;
    }
    Load(row.from, Matrix(row.to), Tail(row.to));
    for (int i = 0; i < row.tokens; ++i) {
      Take(simd, row.first_token + i, Matrix(row.to), Tail(row.to));
      if (row.snapshot != RecurrentRow::kNoState && i + 1 == row.snapshot_tokens) {
        Load(row.to, Matrix(row.snapshot), Tail(row.snapshot));
      }
    }
  }

  // Works on a copy of the state in `scratch`, which has room for two cells.
  void Verify(const Simd& simd, const RecurrentRow& row, float* scratch) const {
    auto* tail = reinterpret_cast<Bf16*>(scratch + dim_ * dim_);
    Load(row.from, scratch, tail);
    for (int i = 0; i < row.tokens; ++i) Take(simd, row.first_token + i, scratch, tail);
  }

  void Commit(const Simd& simd, const RecurrentRow& row, int kept) const {
    Load(row.from, Matrix(row.to), Tail(row.to));
    float read[kMaxDim];
    for (int i = 0; i < kept; ++i) {
      Advance(simd, row.first_token + i, Matrix(row.to), Tail(row.to), read);
    }
  }

 private:
  float* Matrix(int state) const {
    return reinterpret_cast<float*>(&b_.pool[p_.MatrixOffset(&b_.pages[state], head_)]);
  }
  Bf16* Tail(int state) const {
    return reinterpret_cast<Bf16*>(&b_.pool[p_.TailOffset(&b_.pages[state], head_)]);
  }
  Bf16* Output(size_t token) const { return &b_.y[(token * p_.heads.value_heads + head_) * dim_]; }

  // Copies a state, which may already be in that place.
  void Load(int from, float* matrix, Bf16* tail) const {
    if (from == RecurrentRow::kNoState) {
      std::fill_n(matrix, dim_ * dim_, 0.0F);
      std::fill_n(tail, p_.heads.tail_elements(), Bf16{});
      return;
    }
    if (Matrix(from) != matrix) std::copy_n(Matrix(from), dim_ * dim_, matrix);
    if (Tail(from) != tail) std::copy_n(Tail(from), p_.heads.tail_elements(), tail);
  }

  // This also appends the token's input to the convolution's history.
  void Convolve(size_t token, int part, Bf16* tail, float* y) const {
    const size_t first = p_.heads.FirstChannel(head_, part);
    const Bf16* x = &b_.qkv[token * p_.qkv_pitch + first];
    Bf16* history = tail + part * kHistory * dim_;
    for (int c = 0; c < dim_; ++c) {
      const float* weights = &b_.convolution[(first + c) * kConvolutionWidth];
      float sum = weights[kHistory] * ToFloat(x[c]);
      for (int i = 0; i < kHistory; ++i) sum += weights[i] * ToFloat(history[i * dim_ + c]);
      y[c] = sum * Sigmoid(sum);
    }
    std::copy(history + dim_, history + kHistory * dim_, history);
    std::copy_n(x, dim_, history + (kHistory - 1) * dim_);
  }

  // Gives the state one token, and writes S q to `read`.
  void Advance(const Simd& simd, size_t token, float* matrix, Bf16* tail, float* read) const {
    float parts[3][kMaxDim];
    for (int part = 0; part < 3; ++part) Convolve(token, part, tail, parts[part]);
    const auto dim = static_cast<float>(dim_);
    for (const int part : {0, 1}) {
      const float squares = SumOfSquares(parts[part], dim_) + kUnitLengthEps;
      const float factor = 1 / std::sqrt(part == 0 ? squares * dim : squares);
      for (int c = 0; c < dim_; ++c) parts[part][c] *= factor;
    }
    const float log_decay = LogDecay(ToFloat(b_.decay[token * p_.decay_pitch + head_]),
                                     b_.decay_bias[head_], b_.decay_log[head_]);
    const float beta = Sigmoid(ToFloat(b_.beta[token * p_.beta_pitch + head_]));
    simd.delta_rule(parts[0], parts[1], parts[2], std::exp(log_decay), beta, dim_, matrix, read);
  }

  // Advances the state, and writes the token's output.
  void Take(const Simd& simd, size_t token, float* matrix, Bf16* tail) const {
    float read[kMaxDim];
    Advance(simd, token, matrix, tail, read);
    const auto dim = static_cast<float>(dim_);
    const float factor = 1 / std::sqrt(SumOfSquares(read, dim_) / dim + p_.eps);
    const Bf16* gates = &b_.gate[token * p_.gate_pitch + static_cast<size_t>(head_) * dim_];
    Bf16* y = Output(token);
    for (int c = 0; c < dim_; ++c) {
      const float gate = ToFloat(gates[c]);
      y[c] = ToBf16(read[c] * factor * b_.norm_weight[c] * gate * Sigmoid(gate));
    }
    std::copy_n(y, dim_, tail + p_.heads.history_elements());
  }

  const RecurrenceParams& p_;
  const RecurrenceBuffers& b_;
  const int head_, dim_;
};

void WriteLog(const RecurrenceParams& p, const RecurrenceBuffers& b, size_t token) {
  Bf16* entry = &b.log[token * p.heads.log_pitch()];
  entry = std::copy_n(&b.qkv[token * p.qkv_pitch], p.heads.channels(), entry);
  entry = std::copy_n(&b.decay[token * p.decay_pitch], p.heads.value_heads, entry);
  std::copy_n(&b.beta[token * p.beta_pitch], p.heads.value_heads, entry);
}

}  // namespace

template <>
void Run(Context& context, const RecurrenceParams& params, const RecurrenceBuffers& buffers) {
  const int heads = params.heads.value_heads, cell = params.heads.dim * params.heads.dim;
  const int64_t elements = int64_t{params.tokens} * cell / params.rows;
  context.ReserveOwn<float>(2 * cell);
  context.ForEach(int64_t{params.rows} * heads, elements, [&](int64_t index, int thread) {
    const RecurrentRow& row = buffers.rows[index / heads];
    if (row.tokens == 0) return;
    const Head head(params, buffers, static_cast<int>(index % heads));
    if (params.width == 1) return head.Run(context.simd, row);
    head.Verify(context.simd, row, context.own[thread].Get<float>(2 * cell));
    if (index % heads > 0) return;
    for (int i = 0; i < row.tokens; ++i) WriteLog(params, buffers, row.first_token + i);
  });
}

template <>
void Run(Context& context, const RecurrenceCommitParams& params,
         const RecurrenceCommitBuffers& buffers) {
  const int heads = params.heads.value_heads, cell = params.heads.dim * params.heads.dim;
  context.ForEach(int64_t{params.layers} * params.rows * heads, cell, [&](int64_t index, int) {
    const int64_t row = index / heads % params.rows;
    if (buffers.rows[row].tokens == 0) return;
    const auto layer = static_cast<int>(index / heads / params.rows);
    Head(params.Layer(layer), buffers.Layer(params, layer), static_cast<int>(index % heads))
        .Commit(context.simd, buffers.rows[row], buffers.kept[row]);
  });
}

}  // namespace nibble::cpu
