#include "tests/kernels/support/experts.h"

#include <cmath>
#include <cstring>

#include "kernels/reference/linear.h"
#include "tests/kernels/support/compare.h"
#include "tests/kernels/support/devices.h"

namespace nibble::test {
namespace {

constexpr size_t kDistinctMatrices = 11;

std::string Describe(const std::vector<Storage>& storages) {
  return storages.size() == 1 ? storages[0].name() : absl::StrCat(storages.size(), " formats");
}

// From rows in the order of the assignments to rows in sorted order, and back.
template <class T>
std::vector<T> ToSorted(const std::vector<T>& rows, const std::vector<int32_t>& places) {
  const size_t width = rows.size() / places.size();
  std::vector<T> sorted(rows.size());
  for (size_t i = 0; i < places.size(); ++i) {
    std::copy_n(&rows[i * width], width, &sorted[places[i] * width]);
  }
  return sorted;
}
template <class T>
std::vector<T> FromSorted(const std::vector<T>& sorted, const std::vector<int32_t>& places) {
  const size_t width = sorted.size() / places.size();
  std::vector<T> rows(sorted.size());
  for (size_t i = 0; i < places.size(); ++i) {
    std::copy_n(&sorted[places[i] * width], width, &rows[i * width]);
  }
  return rows;
}

// Calls launch(workspace, y) twice. The second finds the workspace as the first left it.
template <class T, class Launch>
std::vector<T> RunTwice(Device& device, const BankCall& call, size_t count, Launch launch) {
  const GuardedBytes workspace = MakeWorkspace(device, call.params.workspace_bytes());
  const Buffer<T> first(device, count, call.alignment), second(device, count, call.alignment);
  Must(launch(workspace.span(), first));
  Must(launch(workspace.span(), second));
  std::vector<std::byte> left(workspace.span().size());
  workspace.Read(left);  // For its guard bands.
  const std::vector<T> y = first.Read();
  EXPECT_EQ(std::memcmp(y.data(), second.Read().data(), count * sizeof(T)), 0)
      << "a second run gave other bits";
  return y;
}

}  // namespace

std::string Describe(const Routes& routes, Spread spread) {
  constexpr const char* kNames[] = {"balanced", "hot", "random", "skewed"};
  return absl::StrCat(routes.tokens, " tokens, top ", routes.top_k, " of ", routes.experts, ", ",
                      kNames[static_cast<int>(spread)]);
}

std::vector<int32_t> MakeSelected(const Routes& routes, Spread spread, Random& random) {
  if (spread == Spread::kBalanced)
    return reference::Pattern({routes, RoutePattern::kBalanced}).selected;
  if (spread == Spread::kHot) return reference::Pattern({routes, RoutePattern::kHotSet}).selected;
  std::vector<int32_t> selected;
  for (int token = 0; token < routes.tokens; ++token) {
    const bool crowds = spread == Spread::kSkewed && random.Below(8) > 0;
    const int choices = crowds ? std::min(routes.experts, routes.top_k + 1) : routes.experts;
    const std::vector<int32_t> order = random.Permutation(choices);
    for (int pick = 0; pick < routes.top_k; ++pick) {
      selected.push_back(routes.experts - 1 - order[pick]);
    }
  }
  return selected;
}

GuardedBytes MakeWorkspace(Device& device, size_t bytes) { return {device, bytes, 16}; }

TestBank::TestBank(Device& device, const BankStorage& storage, int experts, int rows,
                   int least_columns)
    : device_(device) {
  int columns = least_columns;
  // Each storage needs a multiple of a power of two, so one pass suits them all.
  for (const Storage& each : storage.experts) columns = each.FitColumns(columns);
  for (const Storage& each : storage.up) columns = each.FitColumns(columns);
  name_ =
      absl::StrCat(experts, " experts of ", rows, " x ", columns, " in ", Describe(storage.experts),
                   storage.up.empty() ? "" : ", gated, up in " + Describe(storage.up));

  std::deque<RandomMatrix> stored;  // The sources end with this constructor, as they may.
  const auto fill = [&](const std::vector<Storage>& storages, std::vector<MatrixSource>& sources,
                        std::vector<const reference::Values*>& weights) {
    const size_t first = stored.size(), distinct = std::max(kDistinctMatrices, storages.size());
    for (size_t expert = 0; expert < experts; ++expert) {
      if (expert < distinct) {
        stored.emplace_back(storages[expert % storages.size()], rows, columns, random_);
        matrices_.push_back(reference::Weights(stored.back().source()));
      }
      sources.push_back(stored[first + expert % distinct].source());
      weights.push_back(&matrices_[first + expert % distinct]);
    }
  };
  BankSource source;
  fill(storage.experts, source.experts, weights_.experts);
  if (!storage.up.empty()) fill(storage.up, source.up, weights_.up);
  const BankShape wanted{experts, rows, columns, !storage.up.empty(), storage.biased};
  source.biases = weights_.biases = random_.Floats(wanted.bias_count());
  bank_ = Must(device.LoadBank(source));
  EXPECT_TRUE(shape() == wanted) << name_;
}

BankCall TestBank::MakeCall(int tokens, int top_k, Spread spread) {
  const Routes routes{tokens, shape().experts, top_k};
  const size_t inputs = shape().gated ? tokens : routes.assignments();
  const float deviation = 1.5f / std::sqrt(static_cast<float>(shape().columns));
  BankCall call{.params = {routes, shape()},
                .x = random_.Bf16s(inputs * shape().columns, deviation),
                .selected = MakeSelected(routes, spread, random_)};
  for (size_t i = 0; i < routes.assignments(); ++i)
    call.routing.push_back(random_.Uniform(0.1f, 1));
  return call;
}

BankResult TestBank::RunSelected(const BankCall& call) const {
  const Buffer<Bf16> x(device_, call.x, call.alignment);
  const Buffer<int32_t> selected(device_, call.selected, call.alignment);
  if (shape().gated) {
    const auto spec = Must(SelectedGateUpSpec::Create({call.params}));
    return {RunTwice<Bf16>(device_, call, spec->output_elements(), [&](auto workspace, auto& y) {
      return device_.Execute(spec, {x, selected, bank_.get(), workspace, y});
    })};
  }
  const auto spec = Must(SelectedReduceSpec::Create({call.params}));
  const Buffer<float> routing(device_, call.routing, call.alignment);
  return {RunTwice<Bf16>(device_, call, spec->output_elements(), [&](auto workspace, auto& y) {
    return device_.Execute(spec, {x, selected, routing, bank_.get(), workspace, y});
  })};
}

// The reference sorts, so that a fault of the device's sort does not show here too.
BankResult TestBank::RunGrouped(const BankCall& call) const {
  const Routes& routes = call.params.routes;
  const bool gated = shape().gated;
  const reference::SortedRoutes sorted = reference::ExpertSort(routes, call.selected);
  const Buffer<Bf16> x(device_, gated ? call.x : ToSorted(call.x, sorted.places), call.alignment);
  const Buffer<int32_t> offsets(device_, sorted.offsets, call.alignment);
  const Buffer<int32_t> sources(device_, sorted.sources, call.alignment);
  const auto spec = Must(GroupedLinearSpec::Create({call.params}));
  const auto launch = [&](std::span<std::byte> workspace, const auto& y) {
    return device_.Execute(spec, {x, offsets, gated ? sources.span() : std::span<int32_t>(),
                                  bank_.get(), workspace, y.bytes()});
  };
  const size_t count = routes.assignments() * shape().rows;
  if (gated) return {FromSorted(RunTwice<Bf16>(device_, call, count, launch), sorted.places)};

  const std::vector<float> products = RunTwice<float>(device_, call, count, launch);
  const auto combine = Must(ExpertCombineSpec::Create({routes, shape().rows}));
  const Buffer<float> parts(device_, products, call.alignment);
  const Buffer<float> routing(device_, call.routing, call.alignment);
  const Buffer<int32_t> places(device_, sorted.places, call.alignment);
  const Buffer<Bf16> y(device_, combine->output_elements(), call.alignment);
  Must(device_.Execute(combine, {parts, places, routing, y}));
  return {y.Read(), FromSorted(products, sorted.places)};
}

void TestBank::Check(const BankCall& call) const {
  const BankProduct& params = call.params;
  SCOPED_TRACE(absl::StrCat(name_, ", activation ", static_cast<int>(params.activation.kind),
                            call.alignment == Alignment::kWide ? "" : ", unaligned"));
  const BankResult selected = RunSelected(call), grouped = RunGrouped(call);
  const reference::Values wanted =
      shape().gated
          ? reference::SelectedGateUp(params, call.x, call.selected, weights_)
          : reference::SelectedReduce(params, call.x, call.selected, call.routing, weights_);
  EXPECT_TRUE(Matches(selected.y, wanted, shape().rows)) << "selected";
  EXPECT_TRUE(Matches(grouped.y, wanted, shape().rows)) << "grouped, in the order of the picks";
  if (!shape().gated) {
    const reference::SortedRoutes sorted = reference::ExpertSort(params.routes, call.selected);
    const reference::Values parts = reference::GroupedLinear(
        params, ToSorted(call.x, sorted.places), sorted.offsets, {}, weights_);
    EXPECT_TRUE(Matches(ToSorted(grouped.parts, sorted.places), parts, shape().rows))
        << "grouped, before the combination and in sorted order";
  }
  if (params.routes.tokens <= kMaxSelectedTokens) {
    EXPECT_TRUE(SameBits(selected.y, grouped.y, shape().rows)) << "selected against grouped";
  }
}

void TestBank::CheckEnds(int tokens, int top_k, Activation activation) {
  BankCall call = MakeCall(tokens, top_k, Spread::kRandom);
  call.params.activation = activation;
  SCOPED_TRACE(absl::StrCat(name_, ", ", Describe(call.params.routes, Spread::kRandom)));
  std::vector<BankResult> results = {RunGrouped(call)};
  if (tokens <= kMaxSelectedTokens) results.push_back(RunSelected(call));
  BankProduct one = call.params;
  one.routes.tokens = 1;
  for (const size_t token : {0, tokens - 1}) {
    const auto of_token = [&](const auto& all) {
      return std::span(all).subspan(token * (all.size() / tokens), all.size() / tokens);
    };
    const reference::Values wanted =
        shape().gated
            ? reference::SelectedGateUp(one, of_token(call.x), of_token(call.selected), weights_)
            : reference::SelectedReduce(one, of_token(call.x), of_token(call.selected),
                                        of_token(call.routing), weights_);
    for (const BankResult& result : results) {
      EXPECT_TRUE(Matches(of_token(result.y), wanted, shape().rows)) << "token " << token;
    }
  }
}

void TestBank::Check(int tokens, int top_k, Spread spread, Activation activation) {
  BankCall call = MakeCall(tokens, top_k, spread);
  call.params.activation = activation;
  SCOPED_TRACE(Describe(call.params.routes, spread));
  Check(call);
}

}  // namespace nibble::test
