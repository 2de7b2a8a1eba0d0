#include "kernels/reference/elementwise.h"

#include <cmath>
#include <numeric>

#include "tests/kernels/support/buffer.h"
#include "tests/kernels/support/compare.h"
#include "tests/kernels/support/devices.h"
#include "tests/kernels/support/random.h"

namespace nibble::test {
namespace {

using reference::Decode;

class ConvertTest : public DeviceTest {
 protected:
  // `From` and `To` are unsigned integers that hold the bits.
  template <class To, class From>
  void Check(const std::vector<From>& patterns, FloatType from, FloatType to) {
    const Buffer<From> x(device(), patterns, Alignment::kElement);
    const Buffer<To> y(device(), patterns.size(), Alignment::kElement);
    Must(device().Execute(Must(ConvertSpec::Create({std::ssize(patterns), from, to})),
                          {x.bytes(), y.bytes()}));
    const std::vector<To> results = y.Read();
    for (size_t i = 0; i < patterns.size(); ++i) {
      const double wanted = reference::Round(Decode(patterns[i], from), to);
      const double got = Decode(results[i], to);
      if (std::isnan(wanted) && std::isnan(got)) continue;
      if (BitCast<uint64_t>(got) == BitCast<uint64_t>(wanted)) continue;
      FAIL() << "from type " << static_cast<int>(from) << " to " << static_cast<int>(to) << ": 0x"
             << std::hex << patterns[i] << " gave " << got << ", wanted " << wanted;
    }
  }
};

TEST_P(ConvertTest, EverySixteenBitPattern) {
  std::vector<uint16_t> patterns(65536);
  std::iota(patterns.begin(), patterns.end(), 0);
  for (const FloatType from : {FloatType::kBf16, FloatType::kF16}) {
    Check<uint32_t>(patterns, from, FloatType::kF32);
    Check<uint16_t>(patterns, from, FloatType::kBf16);
    Check<uint16_t>(patterns, from, FloatType::kF16);
  }
}

TEST_P(ConvertTest, NarrowsToNearestEvenAroundEveryPattern) {
  for (const FloatType to : {FloatType::kBf16, FloatType::kF16}) {
    // Overflow in each type, a NaN whose payload is all in the low bits, and a tiny number.
    std::vector<uint32_t> floats = {0x477fefff, 0x477ff000, 0x7f7f7fff, 0x7f7f8000,
                                    0x7f800001, 0xffffffff, 1};
    for (uint32_t bits = 0; bits < 65536; ++bits) {
      const double value = Decode(bits, to), next = Decode((bits + 1) % 65536, to);
      const auto middle = BitCast<uint32_t>(static_cast<float>((value + next) / 2));
      floats.insert(floats.end(),
                    {BitCast<uint32_t>(static_cast<float>(value)), middle - 1, middle, middle + 1});
    }
    Check<uint16_t>(floats, FloatType::kF32, to);
    Check<uint32_t>(std::vector(floats.begin(), floats.begin() + 99), FloatType::kF32,
                    FloatType::kF32);
  }
}

NIBBLE_TEST_ON_EVERY_DEVICE(ConvertTest);

class ElementwiseTest : public DeviceTest {
 protected:
  void ForEachSize(const std::function<void(int rows, int columns, Alignment)>& check) {
    for (const auto& [rows, columns] :
         {std::pair{1, 1}, {3, 7}, {2, 64}, {5, 333}, {70, 576}, {2, 4096}, {1, 9001}}) {
      for (const Alignment alignment : {Alignment::kWide, Alignment::kElement}) {
        SCOPED_TRACE(
            absl::StrCat(rows, " x ", columns, alignment == Alignment::kWide ? "" : ", unaligned"));
        check(rows, columns, alignment);
      }
    }
  }

  Random random_;
};

TEST_P(ElementwiseTest, RmsNorm) {
  ForEachSize([&](int rows, int columns, Alignment alignment) {
    for (const auto& [deviation, eps] : {std::pair{300.0f, 0.0f}, {0.003f, 1e-5f}, {0.0f, 1e-6f}}) {
      for (const bool weighted : {true, false}) {
        SCOPED_TRACE(absl::StrCat("eps ", eps, weighted ? ", weighted" : ", unit"));
        const auto spec = Must(RmsNormSpec::Create({rows, columns, eps, weighted}));
        const std::vector<Bf16> input = random_.Bf16s(rows * columns, deviation);
        const std::vector<float> weights = random_.Floats(weighted ? columns : 0);
        const Buffer<Bf16> x(device(), input, alignment), y(device(), input.size(), alignment);
        const Buffer<float> weight(device(), weights, alignment);
        Must(device().Execute(spec, {x, weight, y}));
        Must(device().Execute(spec, {x, weight, x}));
        EXPECT_TRUE(Matches(y.Read(), reference::RmsNorm(*spec, input, weights), columns));
        EXPECT_TRUE(x.Read() == y.Read()) << "in place";
      }
    }
  });
}

TEST_P(ElementwiseTest, GatedActivation) {
  ForEachSize([&](int rows, int columns, Alignment alignment) {
    for (const Activation activation :
         {Activation::kSilu, Activation::kGeluTanh, Activation::Clamped(1.702f, 1.5f)}) {
      SCOPED_TRACE(absl::StrCat("activation ", static_cast<int>(activation.kind)));
      const auto spec = Must(GatedActivationSpec::Create({rows, columns, activation}));
      const std::vector<Bf16> gates = random_.Bf16s(rows * columns, 3);
      const std::vector<Bf16> ups = random_.Bf16s(gates.size());
      const Buffer<Bf16> gate(device(), gates, alignment), up(device(), ups, alignment);
      const Buffer<Bf16> y(device(), gates.size(), alignment);
      Must(device().Execute(spec, {gate, up, y}));
      EXPECT_TRUE(Matches(y.Read(), reference::GatedActivation(activation, gates, ups), columns));
      for (const Buffer<Bf16>* input : {&gate, &up}) {
        gate.Write(gates);
        Must(device().Execute(spec, {gate, up, *input}));
        EXPECT_TRUE(input->Read() == y.Read()) << "in place";
      }
    }
  });
}

TEST_P(ElementwiseTest, GatedActivationOfExtremeGates) {
  std::vector<Bf16> gates;
  for (const float size : {0.0f, 1e-20f, 20.0f, 88.0f, 200.0f, 1e6f, 1e30f}) {
    gates.insert(gates.end(), {ToBf16(size), ToBf16(-size)});
  }
  const std::vector<Bf16> ups(gates.size(), ToBf16(2));
  const int count = std::ssize(gates);
  for (const Activation activation :
       {Activation::kSilu, Activation::kGeluTanh, Activation::Clamped(1.702f, 1.5f)}) {
    const Buffer<Bf16> gate(device(), gates), up(device(), ups), y(device(), count);
    Must(
        device().Execute(Must(GatedActivationSpec::Create({1, count, activation})), {gate, up, y}));
    EXPECT_TRUE(Matches(y.Read(), reference::GatedActivation(activation, gates, ups), count));
  }
}

TEST_P(ElementwiseTest, AClampKeepsNan) {
  const Buffer<Bf16> gate(device(), std::vector{ToBf16(NAN), ToBf16(1)});
  const Buffer<Bf16> up(device(), std::vector{ToBf16(1), ToBf16(NAN)}), y(device(), 2);
  Must(Execute(device(), GatedActivationParams{1, 2, Activation::Clamped(1.702f, 7)},
               GatedActivationBuffers{gate, up, y}));
  for (const Bf16 value : y.Read()) EXPECT_TRUE(std::isnan(ToFloat(value)));
}

TEST_P(ElementwiseTest, SigmoidGateOfHeadsAndOfRows) {
  for (const Alignment alignment : {Alignment::kWide, Alignment::kElement}) {
    for (const SigmoidGateParams& params : {SigmoidGateParams{5, 3, 64, 512, 128, 1},
                                            {4, 2, 7, 31, 14, 1},
                                            {3, 2, 64, 260, 130, 2},
                                            {9, 1, 128, 1, 0, 0},
                                            {2, 1, 5, 1, 0, 0}}) {
      const std::vector<Bf16> gates = random_.Bf16s(params.gate_elements(), 4),
                              before = random_.Bf16s(params.output_elements());
      const Buffer<Bf16> gate(device(), gates, alignment), y(device(), before, alignment);
      const auto spec = Must(SigmoidGateSpec::Create(params));
      Must(device().Execute(spec, {gate, y}));
      EXPECT_TRUE(Matches(y.Read(), reference::SigmoidGate(params, gates, before), params.columns));
      EXPECT_FALSE(device().Execute(spec, {gate.span().subspan(1), y}).ok());
    }
  }
}

TEST_P(ElementwiseTest, AddRoundsToNearestEven) {
  ForEachSize([&](int rows, int columns, Alignment alignment) {
    const std::vector<Bf16> a = random_.Bf16s(rows * columns), b = random_.Bf16s(a.size());
    const Buffer<Bf16> x(device(), a, alignment), y(device(), b, alignment);
    Must(device().Execute(Must(AddSpec::Create({rows, columns})), {x, y}));
    EXPECT_TRUE(Matches(y.Read(), reference::Add({rows, columns}, a, b), columns));
  });
}

TEST_P(ElementwiseTest, AddWithScalesRoundsOnce) {
  ForEachSize([&](int rows, int columns, Alignment alignment) {
    for (const auto& [x_scale, scale] : {std::pair{0.22f, 1.0f}, {1.0f, 0.7f}, {-3.3f, 1.9f}}) {
      const auto spec = Must(AddSpec::Create({rows, columns, x_scale, scale}));
      const std::vector<Bf16> a = random_.Bf16s(rows * columns), b = random_.Bf16s(a.size());
      const Buffer<Bf16> x(device(), a, alignment), y(device(), b, alignment);
      Must(device().Execute(spec, {x, y}));
      EXPECT_TRUE(Matches(y.Read(), reference::Add(*spec, a, b), columns))
          << "x_scale " << x_scale << ", scale " << scale;
    }
  });
}

TEST_P(ElementwiseTest, SoftCap) {
  ForEachSize([&](int rows, int columns, Alignment alignment) {
    for (const auto& [cap, deviation] : {std::pair{30.0f, 20.0f}, {50.0f, 0.1f}, {0.5f, 10.0f}}) {
      const std::vector<float> input = random_.Floats(rows * columns, deviation);
      const Buffer<float> logits(device(), input, alignment);
      Must(device().Execute(Must(SoftCapSpec::Create({rows, columns, cap})), {logits}));
      EXPECT_TRUE(Matches(logits.Read(), reference::SoftCap(cap, input), columns)) << "cap " << cap;
    }
  });
}

TEST_P(ElementwiseTest, SoftCapOfExtremeLogits) {
  const std::vector<float> input = {NAN, 0, 1e-30f, 3000, -3000, 3e38f, INFINITY, -INFINITY};
  const Buffer<float> logits(device(), input);
  Must(device().Execute(Must(SoftCapSpec::Create({1, 8, 30})), {logits}));
  const std::vector<float> got = logits.Read();
  EXPECT_TRUE(std::isnan(got[0]));
  EXPECT_TRUE(
      Matches(std::span(got).subspan(1), reference::SoftCap(30, std::span(input).subspan(1)), 7));
}

TEST_P(ElementwiseTest, Gather) {
  ForEachSize([&](int rows, int columns, Alignment alignment) {
    const std::vector<Bf16> input = random_.Bf16s(rows * columns);
    std::vector<int32_t> picks = random_.Permutation(rows);
    picks.insert(picks.end(), {rows - 1, 0});
    const Buffer<Bf16> x(device(), input, alignment);
    const Buffer<Bf16> y(device(), picks.size() * columns, alignment);
    const Buffer<int32_t> indices(device(), picks, alignment);
    Must(device().Execute(Must(GatherSpec::Create({rows, rows + 2, columns})), {x, indices, y}));
    EXPECT_TRUE(Matches(y.Read(), reference::Gather(columns, input, picks), columns));
  });
}

TEST_P(ElementwiseTest, Rope) {
  using Scaling = RopeScaling::Kind;
  const Rotation rotations[] = {{2, 2, 2, 1e4},
                                {64, 64, 64, 1e4},
                                {81, 22, 22, 1e4},
                                {512, 128, 512, 1e6},
                                {512, 300, 400, 1e6},
                                {512, 512, 512, 1e6},
                                {80, 20, 60, 1e4, {Scaling::kLinear, 4}},
                                {128, 128, 128, 5e5, {Scaling::kLlama3, 8, 8192}},
                                {128, 128, 128, 1e6, {Scaling::kYarn, 4, 32768}, 1.14f}};
  const std::vector<int32_t> places = {0, 1, 2, 77, 8191, 131071, 131072, 5, 1'000'000};
  for (const Rotation& rotation : rotations) {
    for (const int heads : {1, 7, 32}) {
      SCOPED_TRACE(absl::StrCat(heads, " heads of ", rotation.head_dim, ", rotary_dim ",
                                rotation.rotary_dim, ", theta ", rotation.theta));
      const Alignment alignment = heads == 7 ? Alignment::kElement : Alignment::kWide;
      const auto spec = Must(RopeSpec::Create({static_cast<int>(places.size()), heads, rotation}));
      const std::vector<Bf16> input = random_.Bf16s(spec->output_elements());
      const Buffer<Bf16> x(device(), input, alignment), y(device(), input.size(), alignment);
      const Buffer<int32_t> positions(device(), places, alignment);
      const Buffer<uint64_t> turns(device(), rotation.Turns(), alignment);
      Must(device().Execute(spec, {x, positions, turns, y}));
      Must(device().Execute(spec, {x, positions, turns, x}));
      EXPECT_TRUE(Matches(y.Read(), reference::Rope(*spec, input, places), rotation.head_dim));
      EXPECT_TRUE(x.Read() == y.Read()) << "in place";
    }
  }
}

TEST_P(ElementwiseTest, RopeWithAFactorThatGrowsWithThePosition) {
  const std::vector<int32_t> places = {0, 8191, 8192, 16383, 16384, 262143};
  const auto spec = Must(RopeSpec::Create({6, 3, {64, 64, 64, 1e6, {}, 1.2f}, {0.1f, 8192}}));
  const std::vector<Bf16> input = random_.Bf16s(spec->output_elements());
  const Buffer<Bf16> x(device(), input);
  const Buffer<int32_t> positions(device(), places);
  const Buffer<uint64_t> turns(device(), spec->rotation.Turns());
  Must(device().Execute(spec, {x, positions, turns, x}));
  EXPECT_TRUE(Matches(x.Read(), reference::Rope(*spec, input, places), 64));
}

TEST_P(ElementwiseTest, AStillRotationChangesNoBit) {
  const auto spec = Must(RopeSpec::Create({2, 3, {64, 64, 64, 1e4, {RopeScaling::Kind::kStill}}}));
  const std::vector<Bf16> input = random_.Bf16s(spec->output_elements());
  const Buffer<Bf16> x(device(), input);
  const Buffer<int32_t> positions(device(), std::vector{5, 131071});
  const Buffer<uint64_t> turns(device(), spec->rotation.Turns());
  Must(device().Execute(spec, {x, positions, turns, x}));
  EXPECT_TRUE(SameBits(x.Read(), input, 64));
}

TEST_P(ElementwiseTest, RopeReplaysAtANewPosition) {
  const auto spec = Must(RopeSpec::Create({1, 3, {64, 64, 64, 1e4}}));
  const std::vector<Bf16> input = random_.Bf16s(spec->output_elements());
  const Buffer<Bf16> x(device(), input), y(device(), input.size());
  const Buffer<int32_t> positions(device(), std::vector{3});
  const Buffer<uint64_t> turns(device(), spec->rotation.Turns());
  const auto recording = Must(device().Record([&] {
    return device().Execute(spec, {x, positions, turns, y});
  }));
  for (const int position : {4, 131072}) {
    const std::vector<int32_t> places = {position};
    positions.Write(places);
    Must(recording->Replay());
    EXPECT_TRUE(Matches(y.Read(), reference::Rope(*spec, input, places), 64)) << position;
  }
}

NIBBLE_TEST_ON_EVERY_DEVICE(ElementwiseTest);

}  // namespace
}  // namespace nibble::test
