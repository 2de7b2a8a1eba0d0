// The loops over activations and logits. A part of simd.cc, which includes it once for each target.

HWY_BEFORE_NAMESPACE();
namespace nibble::cpu::HWY_NAMESPACE {

void Dots(const Bf16* x, const Bf16* weights, int rows, int columns, float* y) {
  for (int row = 0; row < rows; ++row, weights += columns) {
    Floats sums = hn::Zero(kF32);
    for (int i = 0; i < columns; i += kLanes) {
      sums = hn::MulAdd(Load(x + i, columns - i), Load(weights + i, columns - i), sums);
    }
    y[row] = SumOfLanes(sums);
  }
}

template <class T>
void Widen(const T* x, int rows, int columns, Strided<float> y, const T* ahead) {
  if (ahead == nullptr) ahead = x;
  for (int row = 0; row < rows; ++row, x += columns, ahead += columns) {
    int i = 0;
    for (; i <= columns - kLanes; i += kLanes) {
      hwy::Prefetch(ahead + i);
      Store(Load(x + i), y.row(row) + i);
    }
    if (i < columns) Store(Load(x + i, columns - i), y.row(row) + i, columns - i);
  }
}

void Narrow(const float* x, int count, Bf16* y) {
  for (int i = 0; i < count; i += kLanes) Store(Load(x + i, count - i), y + i, count - i);
}

void AddTo(const Bf16* x, int count, float x_scale, float scale, Bf16* y) {
  for (int i = 0; i < count; i += kLanes) {
    const Floats sum = hn::MulAdd(Load(x + i, count - i), Splat(x_scale), Load(y + i, count - i));
    Store(hn::Mul(sum, Splat(scale)), y + i, count - i);
  }
}

void RmsNorm(const Bf16* x, const float* weight_or_null, int count, float eps, Bf16* y) {
  Floats squares = hn::Zero(kF32);
  for (int i = 0; i < count; i += kLanes) {
    const Floats values = Load(x + i, count - i);
    squares = hn::MulAdd(values, values, squares);
  }
  const Floats factor = Splat(1 / std::sqrt(SumOfLanes(squares) / static_cast<float>(count) + eps));
  for (int i = 0; i < count; i += kLanes) {
    Floats values = hn::Mul(Load(x + i, count - i), factor);
    if (weight_or_null != nullptr) values = hn::Mul(values, Load(weight_or_null + i, count - i));
    Store(values, y + i, count - i);
  }
}

// dim is a multiple of every target's lanes.
void DeltaRule(const float* q, const float* k, const float* v, float decay, float beta, int dim,
               float* state, float* y) {
  for (int value = 0; value < dim; ++value, state += dim) {
    Floats recalled = hn::Zero(kF32), read = hn::Zero(kF32);
    for (int i = 0; i < dim; i += kLanes) {
      recalled = hn::MulAdd(Load(state + i), Load(k + i), recalled);
    }
    const Floats change = Splat(beta * (v[value] - decay * SumOfLanes(recalled)));
    for (int i = 0; i < dim; i += kLanes) {
      const Floats next = hn::MulAdd(change, Load(k + i), hn::Mul(Load(state + i), Splat(decay)));
      Store(next, state + i);
      read = hn::MulAdd(next, Load(q + i), read);
    }
    y[value] = SumOfLanes(read);
  }
}

// The logistic function, in a form whose exponential cannot overflow. NaN stays NaN.
HWY_INLINE Floats Sigmoid(Floats x) {
  const Floats small = hn::IfThenElse(hn::IsNaN(x), x, ExpOrZero(hn::Neg(hn::Abs(x))));
  return hn::Div(hn::IfThenElse(hn::Lt(x, hn::Zero(kF32)), small, Splat(1)),
                 hn::Add(small, Splat(1)));
}

// Unlike Min and Max, these keep NaN on every processor.
HWY_INLINE Floats AtMost(Floats x, float limit) {
  return hn::IfThenElse(hn::Gt(x, Splat(limit)), Splat(limit), x);
}
HWY_INLINE Floats AtLeast(Floats x, float limit) {
  return hn::IfThenElse(hn::Lt(x, Splat(limit)), Splat(limit), x);
}

void Gate(Activation activation, const Bf16* gate, const Bf16* up, int count, Bf16* y) {
  // (1 + tanh(u)) / 2 is sigmoid(2u), so GELU differs from SiLU only in the sigmoid's argument.
  constexpr float kLinear = 1.5957691216f, kCubic = kLinear * 0.044715f;
  for (int i = 0; i < count; i += kLanes) {
    Floats x = Load(gate + i, count - i), factor = Load(up + i, count - i), argument = x;
    switch (activation.kind) {
      case Activation::Kind::kSilu:
        break;
      case Activation::Kind::kGeluTanh:
        argument = hn::Mul(x, hn::MulAdd(hn::Mul(x, x), Splat(kCubic), Splat(kLinear)));
        break;
      case Activation::Kind::kClampedSilu:
        x = AtMost(x, activation.limit);
        argument = hn::Mul(x, Splat(activation.gain));
        factor = hn::Add(AtLeast(AtMost(factor, activation.limit), -activation.limit), Splat(1));
    }
    Store(hn::Mul(hn::Mul(x, Sigmoid(argument)), factor), y + i, count - i);
  }
}

void Rotate(const float* cos, const float* sin, int pairs, int distance, Bf16* x) {
  for (int i = 0; i < pairs; i += kLanes) {
    const int left = pairs - i;
    const Floats a = Load(x + i, left), b = Load(x + distance + i, left);
    const Floats c = Load(cos + i, left), s = Load(sin + i, left);
    Store(hn::NegMulAdd(b, s, hn::Mul(a, c)), x + i, left);
    Store(hn::MulAdd(a, s, hn::Mul(b, c)), x + distance + i, left);
  }
}

float SoftmaxBlock(float* scores, int begin, int end, float scale, SoftmaxState& state) {
  Floats highest = Splat(state.max);
  for (int i = 0; i < kKeyBlock; i += kLanes) {
    const Floats key = hn::Iota(kF32, static_cast<float>(i));
    const auto visible = hn::And(hn::Ge(key, Splat(static_cast<float>(begin))),
                                 hn::Lt(key, Splat(static_cast<float>(end))));
    const Floats score =
        hn::IfThenElse(visible, hn::Mul(Load(scores + i), Splat(scale)), Splat(-INFINITY));
    highest = hn::Max(highest, score);
    Store(score, scores + i);
  }
  const float max = MaxOfLanes(highest);
  Floats sum = hn::Zero(kF32);
  for (int i = 0; i < kKeyBlock; i += kLanes) {
    const Floats score = Load(scores + i);
    const Floats weight =
        hn::IfThenElse(hn::IsNaN(score), score, ExpOrZero(hn::Sub(score, Splat(max))));
    sum = hn::Add(sum, weight);
    Store(weight, scores + i);
  }
  const float shrink = max == state.max ? 1 : std::exp(state.max - max);
  state = {max, state.sum * shrink + SumOfLanes(sum)};
  return shrink;
}

void SoftCap(float cap, int count, float* x) {
  for (int i = 0; i < count; i += kLanes) {
    const Floats logits = Load(x + i, count - i);
    const Floats capped = hn::Mul(hn::Tanh(kF32, hn::Div(logits, Splat(cap))), Splat(cap));
    Store(hn::IfThenElse(hn::IsNaN(logits), logits, capped), x + i, count - i);
  }
}

void ScreenLogits(const float* x, int count, float* y) {
  for (int i = 0; i < count; i += kLanes) {
    const Floats logits = Load(x + i, count - i), infinity = Splat(INFINITY);
    const Floats clamped = hn::Min(hn::Max(logits, Splat(-kLargestLogit)), Splat(kLargestLogit));
    Store(hn::IfThenElse(hn::Lt(hn::Abs(logits), infinity), clamped, infinity), y + i, count - i);
  }
}

float MaxOf(const float* x, int count) {
  Floats highest = Splat(-INFINITY);
  int i = 0;
  for (; i <= count - kLanes; i += kLanes) highest = hn::Max(highest, Load(x + i));
  float max = MaxOfLanes(highest);
  for (; i < count; ++i) max = std::max(max, x[i]);
  return max;
}

double Exponentials(const float* x, int count, float offset, float factor, float* y) {
  // Sums in fp32 are kept short, so that a long tail of small terms is not rounded away.
  constexpr int kRun = 32 * kLanes;
  double total = 0;
  for (int first = 0; first < count; first += kRun) {
    Floats sum = hn::Zero(kF32);
    for (int i = first; i < std::min(count, first + kRun); i += kLanes) {
      const int left = count - i;
      const Floats exponent = hn::Mul(hn::Sub(Load(x + i, left), Splat(offset)), Splat(factor));
      const auto present = hn::FirstN(kF32, std::min(left, kLanes));
      const Floats value = ExpOrZero(hn::IfThenElse(present, exponent, Splat(-INFINITY)));
      sum = hn::Add(sum, value);
      Store(value, y + i, left);
    }
    total += SumOfLanes(sum);
  }
  return total;
}

}  // namespace nibble::cpu::HWY_NAMESPACE
HWY_AFTER_NAMESPACE();
