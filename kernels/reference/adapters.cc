#include "kernels/reference/adapters.h"

namespace nibble::reference {

Values LowRankRow(const LowRank& factors, std::span<const Bf16> x, std::span<const Bf16> before) {
  Values shrunk, y;
  for (size_t rank = 0; rank < factors.rank; ++rank) {
    Sum sum;
    for (size_t column = 0; column < x.size(); ++column) {
      sum.Add(double{ToFloat(x[column])} * ToFloat(factors.a[rank * x.size() + column]), 0);
    }
    shrunk.push_back(RoundedToBf16(sum.Total(static_cast<double>(x.size()))));
  }
  for (size_t row = 0; row < before.size(); ++row) {
    Sum sum;
    sum.Add(ToFloat(before[row]), 0);
    for (size_t rank = 0; rank < factors.rank; ++rank) {
      const double weight = double{factors.scale} * ToFloat(factors.b[row * factors.rank + rank]);
      sum.Add(weight * shrunk[rank].value, std::fabs(weight) * shrunk[rank].tolerance);
    }
    y.push_back(factors.rank == 0 ? Expected{ToFloat(before[row])}
                                  : RoundedToBf16(sum.Total(factors.rank)));
  }
  return y;
}

}  // namespace nibble::reference
