// BranchJoin against its definition in fp64.
#include <gtest/gtest.h>

#include <cmath>
#include <deque>
#include <vector>

#include "kernels/cuda/fused/fused.h"
#include "tests/kernels/support/buffer.h"
#include "tests/kernels/support/compare.h"
#include "tests/kernels/support/devices.h"
#include "tests/kernels/support/random.h"
#include "tests/support/status.h"

namespace nibble::cuda {
namespace {

using test::Buffer;
using Rows = std::vector<double>;

struct Form {
  int branches;
  bool branch_norms, joint_norm;
  int outputs;
};

class Join : public test::GpuTest {
 protected:
  struct Norm {
    std::vector<float> weight;
    OptionalNorm on_device;

    Rows Of(Rows x) const {
      for (size_t first = 0; !weight.empty() && first < x.size(); first += weight.size()) {
        double squares = 0;
        for (size_t i = 0; i < weight.size(); ++i) squares += x[first + i] * x[first + i];
        const double rms = std::sqrt(squares / weight.size() + on_device.eps);
        for (size_t i = 0; i < weight.size(); ++i) x[first + i] *= weight[i] / rms;
      }
      return x;
    }
  };

  CudaDevice& gpu() { return static_cast<CudaDevice&>(device()); }

  Norm RandomNorm(int width, bool exists = true) {
    if (!exists) return {};
    const std::vector<float> weight = random_.Floats(width);
    return {weight, {weights_.emplace_back(gpu(), weight), random_.Uniform(0.1f, 1)}};
  }
  const Buffer<Bf16>& RandomRows(int tokens, int width) {
    std::vector<Bf16> x;
    for (int token = 0; token < tokens; ++token)
      std::ranges::copy(random_.Bf16s(width, random_.Uniform(0.2f, 3)), std::back_inserter(x));
    return rows_.emplace_back(gpu(), x);
  }
  static Rows Widened(const Buffer<Bf16>& x) {
    Rows rows;
    for (const Bf16 value : x.Read()) rows.push_back(ToFloat(value));
    return rows;
  }
  static testing::AssertionResult Matches(const Buffer<Bf16>& y, const Rows& exact, int width) {
    reference::Values wanted;
    for (const double value : exact) wanted.push_back(reference::RoundedToBf16({value, 1e-4}));
    return test::Matches(y.Read(), wanted, width);
  }

  void Check(int tokens, int width, const Form& form) {
    SCOPED_TRACE(testing::Message()
                 << tokens << " x " << width << ", " << form.branches << " branches");
    const Buffer<Bf16>& residual = RandomRows(tokens, width);
    const Norm joint = RandomNorm(width, form.joint_norm);
    BranchJoin join{.tokens = tokens,
                    .width = width,
                    .residual = residual,
                    .joint_norm = joint.on_device,
                    .residual_scale = 0.3f,
                    .output_scale = 1.5f};
    Rows h = Widened(residual), sum(h.size());
    for (int b = 0; b < form.branches; ++b) {
      const Norm norm = RandomNorm(width, form.branch_norms);
      const Buffer<Bf16>& x = RandomRows(tokens, width);
      join.branches[b] = {x, norm.on_device};
      std::ranges::transform(sum, norm.Of(Widened(x)), sum.begin(), std::plus());
    }
    sum = joint.Of(sum);
    for (size_t i = 0; form.branches > 0 && i < h.size(); ++i)
      h[i] = (h[i] + join.residual_scale * sum[i]) * join.output_scale;
    std::vector<std::pair<Norm, const Buffer<Bf16>*>> outputs;
    for (int i = 0; i < form.outputs; ++i) {
      const auto& [norm, y] =
          outputs.emplace_back(RandomNorm(width), &rows_.emplace_back(gpu(), h.size()));
      join.outputs[i] = {norm.on_device, *y};
    }

    test::Must(JoinBranches(gpu(), join));
    EXPECT_TRUE(Matches(residual, h, width));
    for (const auto& [norm, y] : outputs)
      EXPECT_TRUE(Matches(*y, norm.Of(Widened(residual)), width));
    if (outputs.empty()) return;
    // A gathered pass makes its norms without the branches, and must get the same bits.
    const std::vector<Bf16> first = outputs[0].second->Read();
    join.branches = {};
    test::Must(JoinBranches(gpu(), join));
    EXPECT_TRUE(outputs[0].second->Read() == first);
  }

  test::Random random_;
  std::deque<Buffer<float>> weights_;
  std::deque<Buffer<Bf16>> rows_;
};

TEST_F(Join, EachForm) {
  for (const Form& form :
       {Form{2, true, true, 3}, {1, true, false, 1}, {2, false, false, 0}, {0, false, false, 2}}) {
    for (const int width : {64, 2816, 4096}) Check(3, width, form);
  }
  for (const Form& form : {Form{1, true, false, 1}, {1, false, false, 0}, {0, false, false, 1}}) {
    for (const int width : {4104, 5376, 8192}) Check(2, width, form);
  }
}

TEST_F(Join, LargeSteps) {
  Check(900, 2816, {2, true, true, 3});
  Check(900, 5376, {1, true, false, 1});
}

TEST_F(Join, RefusesWhatItHasNoFormFor) {
  const std::span<Bf16> x = RandomRows(1, 4160);
  EXPECT_THAT(JoinBranches(gpu(), {1, 4160, x, {{{x}, {x}}}}), test::FailsWith("width of 4160"));
  EXPECT_THAT(JoinBranches(gpu(), {1, 4160, x, {{{x.subspan(8)}}}}), test::FailsWith("'x'"));
}

}  // namespace
}  // namespace nibble::cuda
