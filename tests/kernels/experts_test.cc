// The kernels that read a bank. Each TestBank::Check runs the selected and the grouped way twice.
#include "tests/kernels/support/experts.h"

#include <cmath>

#include "kernels/reference/linear.h"
#include "tests/kernels/support/compare.h"
#include "tests/kernels/support/devices.h"

namespace nibble::test {
namespace {

constexpr Activation kGelu = Activation::kGeluTanh, kClamped = Activation::Clamped(1.702f, 1.5f);

// The formats that real banks have.
const std::vector<Storage> kUsualStorages = {
    {WeightFormat::Affine()}, {.format = WeightFormat::Table(), .nested = true}, {}};

class ExpertsTest : public DeviceTest {
 protected:
  using Checks = std::function<void(TestBank&)>;

  // On a gated bank and on one that is not.
  void ForBothKinds(const BankStorage& storage, int experts, int rows, int columns,
                    const Checks& checks) {
    TestBank gated(device(), storage, experts, rows, columns);
    checks(gated);
    TestBank plain(device(), {storage.experts, {}, storage.biased}, experts, rows, columns);
    checks(plain);
  }

  void ForEachBank(const std::vector<Storage>& storages, int experts, int rows, int columns,
                   const Checks& checks) {
    for (const Storage& storage : storages) {
      ForBothKinds({{storage}, {storage}}, experts, rows, columns, checks);
    }
  }

  static void CheckFewAndMany(TestBank& bank) {
    bank.Check(1, 2, Spread::kSkewed);
    bank.Check(7, 2, Spread::kRandom, kGelu);
    bank.Check(35, 1, Spread::kSkewed);
  }
};

TEST_P(ExpertsTest, Dense) {
  for (const auto& [rows, columns] : {std::pair{1, 1}, {3, 7}, {17, 65}, {64, 128}, {70, 200}}) {
    ForEachBank(DenseStorages(), 3, rows, columns, CheckFewAndMany);
  }
}

// Blocks of 32 and 64 number more than 256 here, and so have several nested scales.
TEST_P(ExpertsTest, BitsAndBytes) { ForEachBank(TableStorages(), 2, 67, 256, CheckFewAndMany); }

TEST_P(ExpertsTest, BlocksThatStraddleRows) {
  for (const int columns : {16, 80}) ForEachBank(TableStorages(), 3, 45, columns, CheckFewAndMany);
}

TEST_P(ExpertsTest, Affine) { ForEachBank(AffineStorages(), 3, 21, 160, CheckFewAndMany); }

TEST_P(ExpertsTest, ZeroPoints) { ForEachBank(ZeroPointStorages(), 3, 21, 160, CheckFewAndMany); }

TEST_P(ExpertsTest, Fp8Int8AndNvfp4) {
  ForEachBank(ByteAndNvfp4Storages(), 3, 24, 160, CheckFewAndMany);
}

TEST_P(ExpertsTest, Gguf) { ForEachBank(GgufStorages(), 3, 24, 256, CheckFewAndMany); }

TEST_P(ExpertsTest, ShuffledColumns) {
  for (const int columns : {96, 256})
    ForEachBank(ShuffledStorages(), 5, 24, columns, CheckFewAndMany);
  const Storage shuffled = ShuffledStorages().front(), plain{WeightFormat::Affine()};
  for (const BankStorage& storage :
       {BankStorage{{shuffled, plain}, {plain}}, {{plain}, {plain, shuffled}}}) {
    ForBothKinds(storage, 4, 24, 128, CheckFewAndMany);
  }
}

TEST_P(ExpertsTest, QuantizedAtLoad) {
  ForEachBank(QuantizedAtLoadStorages(), 3, 37, 192, CheckFewAndMany);
}

// Each token picks one column, so that no error can hide in a sum.
TEST_P(ExpertsTest, EachWeightByItself) {
  ForEachBank(CommonStorages(), 2, 19, 80, [](TestBank& bank) {
    const int columns = bank.shape().columns;
    BankCall call = bank.MakeCall(columns, 1, Spread::kRandom);
    std::ranges::fill(call.x, ToBf16(0));
    for (int i = 0; i < columns; ++i) call.x[i * columns + i] = ToBf16(1);
    bank.Check(call);
  });
}

TEST_P(ExpertsTest, FormatsThatDifferBetweenExperts) {
  const std::vector<Storage> storages = AllStorages();
  ForBothKinds({storages, storages}, std::ssize(storages), 19, 128, [](TestBank& bank) {
    for (const int tokens : {1, 11, 32, 100}) bank.Check(tokens, 8, Spread::kBalanced);
    bank.Check(20, 10, Spread::kRandom, kGelu);
  });
}

// A block of the wgmma kernel then takes several pieces in turn, some of another launch's format.
TEST_P(ExpertsTest, MorePiecesThanBlocks) {
  const std::vector<Storage> storages = {{WeightFormat::Affine()}, {WeightFormat::Table()}};
  ForBothKinds({storages, storages}, 128, 400, 64, [](TestBank& bank) {
    bank.Check(130, 8, Spread::kSkewed);
    bank.Check(165, kMaxTopK, Spread::kRandom);
  });
}

// Experts of one format with different tables.
TEST_P(ExpertsTest, Nf4BesideFp4) {
  const Storage nf4{WeightFormat::Table()}, fp4{.format = WeightFormat::Table(), .fp4 = true};
  ForBothKinds({{nf4, fp4}, {fp4, fp4, nf4}}, 6, 32, 128, [](TestBank& bank) {
    for (const int tokens : {2, 40}) bank.Check(tokens, 3, Spread::kBalanced);
  });
}

TEST_P(ExpertsTest, FormatsThatDifferBetweenGateAndUp) {
  const std::vector<Storage> storages = CommonStorages();
  for (const Storage& gate : storages) {
    for (const Storage& up : storages) {
      TestBank bank(device(), {{gate}, {up}}, 2, 21, 128);
      CheckFewAndMany(bank);
    }
  }
  TestBank bank(device(), {storages, QuantizedAtLoadStorages()}, 10, 40, 256);
  for (const int tokens : {1, 9, 70}) bank.Check(tokens, 3, Spread::kRandom);
}

// With whole tiles of rows, a GPU keeps such a gate and up as one crossed matrix.
TEST_P(ExpertsTest, GateAndUpOfWholeTilesThatDifferInFormat) {
  const std::vector<Storage> storages = ImportedStorages();
  for (size_t i = 0; i < storages.size(); ++i) {
    TestBank bank(device(), {{storages[i]}, {storages[(i + 1) % storages.size()]}}, 3, 80, 256);
    CheckFewAndMany(bank);
    bank.Check(150, 2, Spread::kSkewed);
  }
}

TEST_P(ExpertsTest, BiasesAndAClampedActivation) {
  const Storage mxfp4{.format = WeightFormat::Table(32), .layout = Layout::kMxfp4};
  const Storage affine{WeightFormat::Affine()}, q8 = Storage::Gguf(GgufType::kQ80);
  // The last two have several sets of experts, and a gate and an up that are crossed.
  for (const BankStorage& storage : {BankStorage{{mxfp4}, {mxfp4}, true},
                                     {{Storage{}}, {Storage{}}, true},
                                     {{affine, mxfp4}, {affine, mxfp4}, true},
                                     {{affine}, {q8}, true}}) {
    for (const int rows : {21, 96}) {
      ForBothKinds(storage, 5, rows, 192, [](TestBank& bank) {
        for (const int tokens : {1, 7, 35, 120}) bank.Check(tokens, 2, Spread::kRandom, kClamped);
      });
    }
  }
}

TEST_P(ExpertsTest, LargeBankOfGptOss) {
  const Storage mxfp4{.format = WeightFormat::Table(32), .layout = Layout::kMxfp4};
  ForBothKinds({{mxfp4}, {mxfp4}, true}, 4, 2880, 2880, [](TestBank& bank) {
    for (const int tokens : {1, 32, 300}) bank.CheckEnds(tokens, 2, kClamped);
  });
}

TEST_P(ExpertsTest, RowCounts) {
  for (const int rows : {1, 7, 8, 15, 16, 17, 33, 64, 129}) {
    ForEachBank(kUsualStorages, 2, rows, 64, CheckFewAndMany);
  }
}

TEST_P(ExpertsTest, TokenCounts) {
  ForEachBank(kUsualStorages, 5, 24, 64, [](TestBank& bank) {
    for (const int tokens : {1, 2, 3, 8, 9, 16, 17, 31, 32, 33, 65}) {
      for (const Spread spread : kSpreads) bank.Check(tokens, 2, spread);
    }
  });
}

TEST_P(ExpertsTest, LargeTokenCounts) {
  ForEachBank(kUsualStorages, 5, 72, 128, [](TestBank& bank) {
    for (const int tokens : {64, 128, 129, 300}) bank.Check(tokens, 1, Spread::kHot);
    for (const Spread spread : kSpreads) bank.Check(300, 2, spread);
  });
}

TEST_P(ExpertsTest, SlotCounts) {
  ForEachBank(kUsualStorages, 32, 20, 64, [](TestBank& bank) {
    for (const int top_k : {1, 2, 3, 8, 10, kMaxTopK}) {
      bank.Check(1, top_k, Spread::kRandom);
      bank.Check(5, top_k, Spread::kHot, kGelu);
      bank.Check(32, top_k, Spread::kBalanced);
      bank.Check(40, top_k, Spread::kSkewed);
    }
  });
}

TEST_P(ExpertsTest, ExpertCounts) {
  for (const int experts : {1, 33, 128, kMaxExperts}) {
    ForEachBank(kUsualStorages, experts, 9, 64, [&](TestBank& bank) {
      const int top_k = std::min(experts, 8);
      bank.Check(1, top_k, Spread::kSkewed);
      bank.Check(32, top_k, Spread::kRandom);
      bank.Check(130, top_k, Spread::kBalanced);
    });
  }
}

TEST_P(ExpertsTest, LargeColumnCounts) {
  for (const int columns : {704, 2816, 14336}) {
    ForEachBank(kUsualStorages, 2, columns < 10000 ? 20 : 5, columns, CheckFewAndMany);
  }
}

TEST_P(ExpertsTest, LargeRowCounts) { ForEachBank(kUsualStorages, 2, 2100, 64, CheckFewAndMany); }

TEST_P(ExpertsTest, LargeInBothDirections) {
  ForEachBank({{WeightFormat::Affine()}}, 2, 520, 768, [](TestBank& bank) {
    for (const int tokens : {1, 17}) bank.Check(tokens, 2, Spread::kRandom);
  });
}

TEST_P(ExpertsTest, LargeAssignmentCount) {
  ForEachBank({{WeightFormat::Affine(4, 32)}}, 128, 8, 32,
              [](TestBank& bank) { bank.Check(5000, 8, Spread::kSkewed); });
}

// Long sums show a difference in their order in more of the rounded results.
TEST_P(ExpertsTest, LargeSelectedEqualsGroupedAtEachTokenCount) {
  ForEachBank(CommonStorages(), 4, 48, 1024, [](TestBank& bank) {
    for (int tokens = 1; tokens <= kMaxSelectedTokens; ++tokens) {
      const Spread spread = kSpreads[tokens % 4];
      const BankCall call = bank.MakeCall(tokens, 3, spread);
      EXPECT_TRUE(SameBits(bank.RunSelected(call).y, bank.RunGrouped(call).y, bank.shape().rows))
          << Describe(call.params.routes, spread) << (bank.shape().gated ? ", gated" : "");
    }
  });
}

TEST_P(ExpertsTest, BuffersNeedOnlyTheAlignmentOfTheirElements) {
  ForEachBank(CommonStorages(), 3, 32, 128, [](TestBank& bank) {
    for (const int tokens : {1, 9, 70}) {
      BankCall call = bank.MakeCall(tokens, 2, Spread::kRandom);
      call.alignment = Alignment::kElement;
      bank.Check(call);
    }
  });
}

// The padding tokens of a step may hold anything.
TEST_P(ExpertsTest, NanStaysInItsToken) {
  const auto checks = [](TestBank& bank) {
    for (const int tokens : {3, 40}) {
      const BankCall clean = bank.MakeCall(tokens, 2, Spread::kHot);
      BankCall spoiled = clean;
      std::fill_n(&spoiled.x[clean.x.size() / tokens], clean.x.size() / tokens, ToBf16(NAN));
      for (const auto run : {&TestBank::RunSelected, &TestBank::RunGrouped}) {
        const std::vector<Bf16> wanted = (bank.*run)(clean).y;
        std::vector<Bf16> got = (bank.*run)(spoiled).y;
        const size_t width = wanted.size() / tokens;
        std::copy_n(&wanted[width], width, &got[width]);
        EXPECT_TRUE(SameBits(got, wanted, width)) << tokens << " tokens";
      }
    }
  };
  ForEachBank({{}, {WeightFormat::Table()}, {WeightFormat::Affine(4, 32)}}, 3, 20, 75, checks);
}

// All picks have one product. The second is lost in the first, and the third takes that away again.
TEST_P(ExpertsTest, ReduceAddsInSlotOrder) {
  constexpr int kRows = 20, kColumns = 64;
  Random random;
  const RandomMatrix matrix({WeightFormat::Affine()}, kRows, kColumns, random);
  const auto bank = Must(device().LoadBank({std::vector(4, matrix.source())}));
  const auto spec = Must(SelectedReduceSpec::Create({{{1, 4, 4}, bank->shape()}}));
  const std::vector<Bf16> token = random.Bf16s(kColumns);
  std::vector<Bf16> picks;
  for (int pick = 0; pick < 4; ++pick) picks.insert(picks.end(), token.begin(), token.end());

  const Buffer<Bf16> x(device(), picks), y(device(), kRows);
  const Buffer<int32_t> selected(device(), std::vector{2, 3, 1, 0});
  const Buffer<float> routing(device(), std::vector<float>{0x1p30f, 3, -0x1p30f, 1});
  const GuardedBytes workspace = MakeWorkspace(device(), spec->workspace_bytes());
  Must(device().Execute(spec, {x, selected, routing, bank.get(), workspace.span(), y}));
  const reference::Values product =
      reference::Linear({1, matrix.source().shape}, token, reference::Weights(matrix.source()), {});
  EXPECT_TRUE(Matches(y.Read(), product, kRows));
}

TEST_P(ExpertsTest, WeightsStayQuantized) {
  constexpr int kExperts = 3;
  Random random;
  for (const Storage& storage : CommonStorages()) {
    const RandomMatrix matrix(storage, 256, 512, random);
    const MatrixShape& shape = matrix.source().shape;
    const std::vector<MatrixSource> sources(kExperts, matrix.source());
    const size_t bytes = Must(device().LoadBank({sources, sources}))->bytes() / (2 * kExperts);
    EXPECT_GE(bytes, shape.data_bytes()) << storage.name();
    EXPECT_LE(bytes, 1.1 * (shape.data_bytes() + 4 * shape.scale_count())) << storage.name();
  }
}

// A layer of experts from the scores on, both ways, over one workspace.
class Layer {
 public:
  Layer(Device& device, const Routes& routes, const TestBank& gate_up, const TestBank& down)
      : device_(device),
        routes_(routes),
        first_{routes, gate_up.shape()},
        second_{routes, down.shape()},
        gate_up_(&gate_up.bank()),
        down_(&down.bank()) {}

  absl::Status Enqueue() const {
    const std::span<std::byte> first_work = workspace_.span().first(first_.workspace_bytes());
    const std::span<std::byte> second_work = workspace_.span().first(second_.workspace_bytes());
    RETURN_IF_ERROR(Run(RouterParams{routes_}, RouterBuffers{scores, {}, selected, routing}));
    RETURN_IF_ERROR(Run(SelectedGateUpParams{first_},
                        SelectedGateUpBuffers{x, selected, gate_up_, first_work, inner_}));
    RETURN_IF_ERROR(
        Run(SelectedReduceParams{second_},
            SelectedReduceBuffers{inner_, selected, routing, down_, second_work, selected_y}));

    RETURN_IF_ERROR(
        Run(ExpertSortParams{routes_}, ExpertSortBuffers{selected, offsets_, sources_, places_}));
    RETURN_IF_ERROR(
        Run(GroupedLinearParams{first_},
            GroupedLinearBuffers{x, offsets_, sources_, gate_up_, first_work, inner_.bytes()}));
    RETURN_IF_ERROR(
        Run(GroupedLinearParams{second_},
            GroupedLinearBuffers{inner_, offsets_, {}, down_, second_work, parts_.bytes()}));
    return Run(ExpertCombineParams{routes_, second_.bank.rows},
               ExpertCombineBuffers{parts_, places_, routing, grouped_y});
  }

 private:
  template <class Params, class Buffers>
  absl::Status Run(const Params& params, const Buffers& buffers) const {
    return device_.Execute(Must(Validated<Params>::Create(params)), buffers);
  }

  Device& device_;
  const Routes routes_;
  const BankProduct first_, second_;
  const Bank *const gate_up_, *const down_;
  const size_t tokens_ = routes_.tokens, count_ = routes_.assignments();
  const size_t hidden_ = first_.bank.columns;
  const Buffer<int32_t> offsets_{device_, routes_.experts + size_t{1}};
  const Buffer<int32_t> sources_{device_, count_}, places_{device_, count_};
  const Buffer<Bf16> inner_{device_, count_* first_.bank.rows};
  const Buffer<float> parts_{device_, count_* hidden_};
  const GuardedBytes workspace_ =
      MakeWorkspace(device_, std::max(first_.workspace_bytes(), second_.workspace_bytes()));

 public:
  const Buffer<float> scores{device_, tokens_*routes_.experts}, routing{device_, count_};
  const Buffer<int32_t> selected{device_, count_};
  const Buffer<Bf16> x{device_, tokens_* hidden_};
  const Buffer<Bf16> selected_y{device_, tokens_*hidden_}, grouped_y{device_, tokens_*hidden_};
};

// Scores under which the router selects exactly these.
std::vector<float> ScoresFor(const Routes& routes, const std::vector<int32_t>& selected) {
  std::vector<float> scores(routes.tokens * routes.experts);
  for (int i = 0; i < std::ssize(selected); ++i) {
    scores[i / routes.top_k * routes.experts + selected[i]] = 2 - 0.3f * (i % routes.top_k);
  }
  return scores;
}

TEST_P(ExpertsTest, ARecordedLayerReplaysWithNewRoutes) {
  for (const std::vector<Storage>& storages : {{Storage{WeightFormat::Affine()}}, kUsualStorages}) {
    TestBank gate_up(device(), {storages, storages}, 9, 64, 128);
    const TestBank down(device(), {storages}, 9, 128, 64);
    for (const int tokens : {1, 8, 70}) {
      const Routes routes{tokens, 9, 3};
      const Layer layer(device(), routes, gate_up, down);
      const auto recording = Must(device().Record([&] { return layer.Enqueue(); }));
      for (const Spread spread : kSpreads) {
        SCOPED_TRACE(Describe(routes, spread));
        const BankCall first = gate_up.MakeCall(tokens, routes.top_k, spread);
        layer.x.Write(first.x);
        layer.scores.Write(ScoresFor(routes, first.selected));
        Must(recording->Replay());
        ASSERT_EQ(layer.selected.Read(), first.selected);

        // The other tests vouch for each kernel by itself.
        BankCall second{{routes, down.shape()}, {}, first.selected, layer.routing.Read()};
        second.x = gate_up.RunSelected(first).y;
        EXPECT_TRUE(SameBits(layer.selected_y.Read(), down.RunSelected(second).y, 128));
        second.x = gate_up.RunGrouped(first).y;
        EXPECT_TRUE(SameBits(layer.grouped_y.Read(), down.RunGrouped(second).y, 128));
      }
    }
  }
}

NIBBLE_TEST_ON_EVERY_DEVICE(ExpertsTest);

// The tolerances would be worthless if they let such slips through.
TEST(ExpertsToleranceTest, CatchesAnotherActivationAndASwapOfGateAndUp) {
  constexpr int kRows = 64, kColumns = 256;
  Random random;
  for (const Storage& storage : CommonStorages()) {
    const auto weights = [&] {
      return reference::Weights(RandomMatrix(storage, kRows, kColumns, random).source());
    };
    const reference::Values gate = weights(), up = weights();
    const std::vector<Bf16> x = random.Bf16s(kColumns, 1.5f / 16);
    const auto apply = [&](Activation activation, const reference::BankWeights& bank) {
      return reference::GroupedLinear({{1, 1, 1}, {1, kRows, kColumns, true}, activation}, x,
                                      std::vector{0, 1}, std::vector{0}, bank);
    };
    const auto passes = [&](const reference::Values& values) {
      std::vector<Bf16> got;
      for (const reference::Expected& y : values) got.push_back(ToBf16(y.value));
      return Matches(got, apply(Activation::kSilu, {{&gate}, {&up}}), kRows);
    };
    EXPECT_TRUE(passes(apply(Activation::kSilu, {{&gate}, {&up}}))) << storage.name();
    EXPECT_FALSE(passes(apply(kGelu, {{&gate}, {&up}}))) << storage.name();
    EXPECT_FALSE(passes(apply(Activation::kSilu, {{&up}, {&gate}}))) << storage.name();
  }
}

}  // namespace
}  // namespace nibble::test
