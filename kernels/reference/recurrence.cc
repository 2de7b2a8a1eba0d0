#include "kernels/reference/recurrence.h"

#include <cmath>
#include <numeric>

namespace nibble::reference {
namespace {

using Vector = std::vector<double>;

double Sigmoid(double x) { return 1 / (1 + std::exp(-x)); }
double Dot(const Vector& a, const Vector& b) {
  return std::inner_product(a.begin(), a.end(), b.begin(), 0.0);
}

// A query (part 0), a key or a value.
Vector Part(const RecurrenceParams& p, const RecurrenceBuffers& b, int token, int head, int part) {
  const RecurrentHeads& heads = p.heads;
  const int key_head = head * heads.key_heads / heads.value_heads;
  const size_t first =
      size_t{1} * (part * heads.key_heads + (part < 2 ? key_head : head)) * heads.dim;
  Vector x(heads.dim);
  for (size_t c = 0; c < x.size(); ++c) {
    for (int back = 0; back < kConvolutionWidth && back <= token; ++back) {
      x[c] += double{b.convolution[(first + c + 1) * kConvolutionWidth - 1 - back]} *
              ToFloat(b.qkv[static_cast<size_t>(token - back) * p.qkv_pitch + first + c]);
    }
    x[c] *= Sigmoid(x[c]);
  }
  if (part == 2) return x;
  const double length = std::sqrt((Dot(x, x) + kUnitLengthEps) * (part == 0 ? heads.dim : 1));
  for (double& element : x) element /= length;
  return x;
}

}  // namespace

Values Recurrence(const RecurrenceParams& p, const RecurrenceBuffers& b, double operand_rounding) {
  const int dim = p.heads.dim;
  Values y(p.output_elements());
  for (int head = 0; head < p.heads.value_heads; ++head) {
    std::vector<Vector> state(dim, Vector(dim));
    for (int token = 0; token < p.tokens; ++token) {
      const auto at = [&](std::span<const Bf16> input, size_t pitch, size_t index) -> double {
        return ToFloat(input[token * pitch + index]);
      };
      const Vector q = Part(p, b, token, head, 0), k = Part(p, b, token, head, 1),
                   v = Part(p, b, token, head, 2);
      const double rate = std::exp(double{b.decay_log[head]});
      const double decay =
          std::pow(1 + std::exp(at(b.decay, p.decay_pitch, head) + b.decay_bias[head]), -rate);
      const double beta = Sigmoid(at(b.beta, p.beta_pitch, head));
      Vector read(dim), lengths(dim);
      for (int i = 0; i < dim; ++i) {
        for (double& element : state[i]) element *= decay;
        const double added = beta * (v[i] - Dot(state[i], k));
        for (int j = 0; j < dim; ++j) state[i][j] += added * k[j];
        read[i] = Dot(state[i], q);
        lengths[i] = std::sqrt(Dot(state[i], state[i]));
      }

      // Each element of a row of S is off by a few roundings of the typical element, in its own
      // direction. What tokens added to the row is off as a whole, even where it cancels. Both move
      // the norm.
      const double typical = std::sqrt(Dot(lengths, lengths) / dim);
      const double spread = std::sqrt(Dot(q, q) / dim);
      const double rms = std::sqrt(Dot(read, read) / dim + p.eps);
      for (int i = 0; i < dim; ++i) {
        const double error = 4 * operand_rounding *
                             ((lengths[i] + typical) * spread + rms +
                              std::fabs(read[i]) * (1 + typical * spread / rms));
        const double gate = at(b.gate, p.gate_pitch, size_t{1} * head * dim + i);
        const double factor = b.norm_weight[i] * gate * Sigmoid(gate) / rms;
        y[(static_cast<size_t>(token) * p.heads.value_heads + head) * dim + i] =
            RoundedToBf16({read[i] * factor, error * std::fabs(factor)});
      }
    }
  }
  return y;
}

}  // namespace nibble::reference
