// Each fused kernel against the composition of plain kernels that defines it.
#include "kernels/cuda/fused/fused.h"

#include <gtest/gtest.h>

#include <cmath>
#include <numeric>
#include <optional>
#include <tuple>
#include <vector>

#include "backend/runtime/blocks/expert_banks.h"
#include "kernels/cuda/moe/routing.h"
#include "kernels/spec/small_floats.h"
#include "tests/kernels/support/adapters.h"
#include "tests/kernels/support/buffer.h"
#include "tests/kernels/support/compare.h"
#include "tests/kernels/support/devices.h"
#include "tests/kernels/support/random.h"
#include "tests/support/status.h"

namespace nibble::cuda {
namespace {

using test::Buffer;
using test::FailsWith;
using test::Must;

constexpr float kEps = 0.05f;

// The two forms round to bf16 at different points, up to four times. So an element may be off by a
// few roundings of its own size, and a few of the typical size for the roundings of its inputs.
// Where the plain form leaves poison, the fused one must too. `cache_step` allows for a
// last, coarser rounding.
testing::AssertionResult Agrees(const std::vector<Bf16>& fused, const std::vector<Bf16>& plain,
                                double cache_step = 0) {
  std::vector<Bf16> written;
  reference::Values wanted;
  double squares = 0;
  for (size_t i = 0; i < plain.size(); ++i) {
    if (test::IsPoison(plain[i]) && test::IsPoison(fused[i])) continue;
    written.push_back(fused[i]);
    wanted.push_back({ToFloat(plain[i])});
    squares += std::pow(wanted.back().value, 2);
  }
  if (wanted.empty()) return testing::AssertionFailure() << "nothing was written";
  for (reference::Expected& element : wanted) {
    element.tolerance = reference::kBf16Rounding * (8 * std::fabs(element.value) +
                                                    16 * std::sqrt(squares / wanted.size())) +
                        cache_step * std::fabs(element.value);
  }
  return test::Matches(written, wanted, wanted.size());
}

struct Case {
  const char* name;
  MatrixSource::Quantize quantize;
  int tokens, hidden, width, query_heads, kv_heads, head_dim;
  int rank = 0;                                // Of the larger of two adapters, if tokens have any.
  std::optional<MatrixSource::Quantize> last;  // Of the values and the ups, where that differs.
  bool biased = false;  // Whether experts have biases, and a clamped activation.
};

class Fused : public testing::TestWithParam<std::tuple<Case, std::string>> {
 protected:
  void SetUp() override { device_ = test::DeviceOrSkip(std::get<1>(GetParam())); }

  struct Part {
    MatrixSource source;
    std::vector<float> bias;
    std::vector<LowRank> factors;
  };
  struct Stack {
    std::unique_ptr<Matrix> matrix;
    Buffer<float> bias;
    LinearSpec spec;
    std::optional<LowRankProduct> low_rank;
    ProjectionOperands projection() const { return {matrix.get(), bias, {}, low_rank}; }
  };
  // A residual stream, its plain norm, and its state for a fused one.
  struct Normed {
    Buffer<Bf16> plain, scaled;
    Buffer<float> squares;
    NormState state() const { return {scaled, squares}; }
    NormedProjection With(const Stack& stack) const { return {state(), kEps, stack.projection()}; }
  };

  CudaDevice& gpu() { return static_cast<CudaDevice&>(*device_); }
  size_t Count(int width) const { return static_cast<size_t>(c_.tokens) * width; }

  Part MakePart(int rows, int columns, bool is_last = false) {
    Part part{{.shape = {rows, columns},
               .random = {{random_.Word(), 1 / std::sqrt(static_cast<float>(columns))}},
               .quantize = is_last ? c_.last.value_or(c_.quantize) : c_.quantize},
              random_.Floats(rows, 0.5f)};
    if (c_.rank == 0) return part;
    // The second adapter leaves every other matrix alone.
    for (const int rank : {c_.rank, low_ranks_.size() % 4 == 0 ? kRankStep : 0}) {
      part.factors.push_back(
          low_ranks_.emplace_back(gpu(), rank, rows, columns, random_).OnDevice());
    }
    return part;
  }

  // Memory that lasts until the end of the test.
  template <class T, class Content>
  std::span<T> Keep(const Content& content) {
    const auto buffer = std::make_shared<Buffer<T>>(gpu(), content);
    kept_.push_back(buffer);
    return buffer->span();
  }

  std::optional<LowRankProduct> LowRankOf(const std::vector<Part>& parts, RowOrder order,
                                          const MatrixShape& shape) {
    if (c_.rank == 0) return std::nullopt;
    test::Random same;
    const std::vector<AdapterGroup> groups =
        test::GroupsOf(test::RandomAdapters(c_.tokens, 2, same));
    LowRankProduct product{.params = {c_.tokens, static_cast<int>(groups.size()), 2, shape.rows,
                                      shape.columns, c_.rank},
                           .parts = static_cast<int>(parts.size()),
                           .order = order};
    std::vector<LowRank> factors;
    for (size_t i = 0; i < 2 * parts.size(); ++i)
      factors.push_back(parts[i % parts.size()].factors[i / parts.size()]);
    std::ranges::transform(parts, product.part_rows,
                           [](const Part& part) { return part.source.shape.rows; });
    product.buffers = {{},
                       Keep<AdapterGroup>(groups),
                       Keep<LowRank>(factors),
                       Keep<float>(parts.size() * product.params.workspace_floats()),
                       Keep<Bf16>(product.params.output_elements())};
    return product;
  }

  Stack Load(const std::vector<Part>& parts, RowOrder order = {}) {
    std::vector<MatrixSource> sources;
    std::vector<float> joined, bias;
    for (const Part& part : parts) {
      sources.push_back(part.source);
      joined.insert(joined.end(), part.bias.begin(), part.bias.end());
    }
    for (int row = 0; row < joined.size(); ++row) {
      bias.push_back(joined[order.Source(row, joined.size())]);
    }
    auto matrix = Must(gpu().LoadStacked(sources, order));
    const auto spec = Must(LinearSpec::Create({c_.tokens, matrix->shape(), true}));
    return {std::move(matrix), {gpu(), bias}, spec, LowRankOf(parts, order, spec->matrix)};
  }

  Buffer<Bf16> Linear(const Part& part, const Buffer<Bf16>& x) {
    const Stack stack = Load({part});
    Buffer<Bf16> y(gpu(), Count(part.source.shape.rows));
    Must(gpu().Execute(gpu().Compile(stack.spec), {x, stack.matrix.get(), stack.bias, y.bytes()}));
    if (const std::optional<LowRankProduct>& product = stack.low_rank) {
      const LowRankBuffers& buffers = product->buffers;
      Must(gpu().Execute(Must(LowRankSpec::Create(product->params)),
                         {x, buffers.groups, buffers.factors, buffers.workspace, y}));
    }
    return y;
  }

  Buffer<float> NormWeight(int size) {
    std::vector<float> weight(size);
    for (float& value : weight) value = random_.Uniform(0.5f, 1.5f);
    return {gpu(), weight};
  }

  Normed Normalize(const Buffer<Bf16>& residual, const Buffer<float>& weight) {
    const size_t count = Count(c_.hidden);
    Normed normed{{gpu(), count}, {gpu(), count}, {gpu(), count / kColumnsPerSquare}};
    const auto spec = Must(RmsNormSpec::Create({c_.tokens, c_.hidden, kEps}));
    Must(gpu().Execute(spec, {residual, weight, normed.plain}));
    Must(PrepareNorm(gpu(), spec, residual, weight, normed.state()));
    return normed;
  }

  // Tokens differ in size, so that one token's scale does not pass for another's.
  Normed RandomNormed() {
    std::vector<Bf16> residual;
    for (int token = 0; token < c_.tokens; ++token) {
      for (Bf16 value : random_.Bf16s(c_.hidden, random_.Uniform(0.2f, 3)))
        residual.push_back(value);
    }
    return Normalize({gpu(), residual}, NormWeight(c_.hidden));
  }

  struct Heads {
    bool norms = false;
    bool gated = false;  // A quarter of each head then turns.
    bool norms_values = false;
    int kv_parts = 2;
    KvFormat format = KvFormat::kBf16;
    bool ends_with_gates = false, sinks = false;
    PositionFactor query_factor{};
    bool images = false;  // With M-RoPE, and the prompt's tokens see to the end of their twenty.
  };

  // Returns a cache's elements as they are stored, which bf16 holds exactly.
  static std::vector<Bf16> Elements(const Buffer<Bf16>& cache, KvFormat format) {
    const std::vector<Bf16> stored = cache.Read();
    if (format == KvFormat::kBf16) return stored;
    std::vector<Bf16> elements;
    for (const std::byte code : std::as_bytes(std::span(stored)))
      elements.push_back(ToBf16(FromE4M3(static_cast<uint32_t>(code))));
    return elements;
  }

  // Runs attention both ways, on up to 33 decode rows with history and one prompt.
  void CheckAttention(const Heads& form) {
    const bool head_norms = form.norms, gated = form.gated, fp8 = form.format == KvFormat::kFp8,
               prepares = head_norms || fp8 || form.query_factor.beta != 0;
    const int dim = c_.head_dim, decode_rows = std::min(c_.tokens, c_.tokens > 33 ? 3 : 33);
    std::vector<AttentionRow> rows;
    std::vector<int32_t> positions, places;
    int page_count = 0;
    for (int token = 0; token < c_.tokens; token += rows.back().tokens) {
      rows.push_back({token, token < decode_rows ? 1 : c_.tokens - token,
                      token < decode_rows ? 300 - 7 * token : 0, page_count});
      for (int i = 0; i < rows.back().tokens; ++i) {
        positions.push_back(rows.back().first_position + i);
        places.push_back(page_count * kPageTokens + positions.back());
      }
      page_count += positions.back() / kPageTokens + 1;
    }
    if (decode_rows > 2) {  // A padding row.
      rows[1].tokens = 0;
      places[1] = -1;
    }
    std::vector<int32_t> page_ids(page_count);
    std::iota(page_ids.begin(), page_ids.end(), 0);
    const CacheShape shape{page_count, kPageTokens, c_.kv_heads, dim, form.format};
    const auto spec = Must(
        AttentionSpec::Create({c_.tokens, static_cast<int>(rows.size()), decode_rows, page_count,
                               c_.query_heads, shape, 0.5f / std::sqrt(static_cast<float>(dim))}));
    const int turning = gated ? dim / 4 : dim;
    const Rotation rotation{dim, turning, turning, 10000, {}, 1.2f};
    std::vector<Bf16> history = random_.Bf16s(shape.bytes() / sizeof(Bf16));
    for (std::byte& code : std::as_writable_bytes(std::span(history))) {
      if (fp8) code = static_cast<std::byte>(ToE4M3(random_.Uniform(-2, 2)));
    }
    const Buffer<float> all_scales = NormWeight(2 * c_.kv_heads);
    const std::span<const float> scales = all_scales.span().first(fp8 ? 2 * c_.kv_heads : 0);
    const Buffer<float> all_sinks(gpu(), random_.Floats(c_.query_heads, 4));
    const std::span<const float> sinks = all_sinks.span().first(form.sinks ? c_.query_heads : 0);
    const Buffer<Bf16> plain_cache(gpu(), history), fused_cache(gpu(), history);
    const Buffer<AttentionRow> row_buffer(gpu(), rows);
    const Buffer<int32_t> pages(gpu(), page_ids), position_buffer(gpu(), positions);
    const Buffer<int32_t> place_buffer(gpu(), places);
    const Buffer<uint64_t> turns(gpu(), rotation.Turns());
    std::vector<int32_t> grid, axes, ends;
    for (int token = 0; form.images && token < c_.tokens; ++token) {
      grid.insert(grid.end(), {positions[token], token / 5, token % 5});
      ends.push_back(std::min(positions[token] / 20 * 20 + 19, positions.back()));
    }
    for (int pair = 0; form.images && pair < turning / 2; ++pair) axes.push_back(pair % 3);
    const Buffer<int32_t> grid_positions(gpu(), grid), pair_axes(gpu(), axes),
        last_seen(gpu(), ends);
    const Buffer<float> query_weight = NormWeight(dim), key_weight = NormWeight(dim);
    std::vector<Part> parts = {MakePart((gated ? 2 : 1) * c_.query_heads * dim, c_.hidden),
                               MakePart(c_.kv_heads * dim, c_.hidden),
                               MakePart(c_.kv_heads * dim, c_.hidden, true)};
    const Normed input = RandomNormed();

    const auto turned = [&](const Part& part, int heads, const Buffer<float>& weight,
                            PositionFactor factor) {
      Buffer<Bf16> y = Linear(part, input.plain);
      if (part.source.shape.rows > heads * dim) {
        const std::vector<Bf16> with_gates = y.Read();
        std::vector<Bf16> queries;
        for (size_t i = 0; i < with_gates.size(); ++i) {
          if (i / dim % 2 == 0) queries.push_back(with_gates[i]);
        }
        y = {gpu(), queries};
      }
      if (head_norms) {
        Must(gpu().Execute(Must(RmsNormSpec::Create({c_.tokens * heads, dim, kEps})),
                           {y, weight, y}));
      }
      const AxialRopeParams axial{c_.tokens, heads,       dim,         3,
                                  1,         turning / 2, turning / 2, rotation.magnitude};
      Must(form.images ? gpu().Execute(Must(Validated<AxialRopeParams>::Create(axial)),
                                       {y, grid_positions, turns, pair_axes})
                       : gpu().Execute(Must(RopeSpec::Create({c_.tokens, heads, rotation, factor})),
                                       {y, position_buffer, turns, y}));
      return y;
    };
    const Buffer<Bf16> q = turned(parts[0], c_.query_heads, query_weight, form.query_factor);
    const Buffer<Bf16> k = turned(parts[1], c_.kv_heads, key_weight, {});
    const Buffer<Bf16> v = Linear(parts[std::max(1, form.kv_parts)], input.plain);
    if (form.norms_values)
      Must(gpu().Execute(Must(RmsNormSpec::Create({c_.tokens * c_.kv_heads, dim, kEps, false})),
                         {v, {}, v}));
    const size_t count = spec->output_elements();
    const Buffer<Bf16> plain(gpu(), count), fused(gpu(), count), fused_q(gpu(), count);
    const auto append = [&](const Buffer<Bf16>& cache) {
      Must(gpu().Execute(Must(CacheAppendSpec::Create({c_.tokens, shape})),
                         {k, v, place_buffer, cache.bytes(), scales}));
    };
    append(plain_cache);
    if (form.kv_parts == 0) append(fused_cache);

    parts.resize(1 + form.kv_parts);
    if (form.ends_with_gates) parts.push_back(MakePart(c_.query_heads * dim, c_.hidden));
    const Stack stack =
        Load(parts, {prepares ? RowOrder::Kind::kJoined : RowOrder::Kind::kPairedHalves, dim});
    const HeadTargets targets{position_buffer,     place_buffer, turns, rotation, fused_q,
                              fused_cache.bytes(), scales,       sinks, last_seen};
    const Buffer<Bf16> qkv(gpu(), Count(stack.spec->matrix.rows));
    const ProjectedHeads heads{qkv,
                               form.kv_parts,
                               query_weight.span().first(head_norms ? dim : 0),
                               key_weight.span().first(head_norms && form.kv_parts > 0 ? dim : 0),
                               form.norms_values,
                               kEps,
                               gated,
                               form.ends_with_gates,
                               form.query_factor,
                               grid_positions,
                               pair_axes};
    Must(prepares ? ProjectNormed(gpu(), stack.spec, input.With(stack), qkv)
                  : ProjectHeads(gpu(), stack.spec, input.With(stack), spec, targets));
    Must(Attend(gpu(), spec, targets, prepares ? &heads : nullptr, row_buffer, pages, fused));

    // In FP8 the two caches may be a step apart, so the plain kernel then reads the fused one's.
    Must(gpu().Execute(spec, {q, (fp8 ? fused_cache : plain_cache).bytes(), row_buffer, pages,
                              plain, scales, sinks, last_seen}));
    std::vector<Bf16> wanted = plain.Read();
    const std::vector<Bf16> with_gates =
        Linear(gated ? parts[0] : parts.back(), input.plain).Read();
    for (size_t i = 0; (gated || form.ends_with_gates) && i < wanted.size(); ++i) {
      const float gate = ToFloat(with_gates[gated ? i + (i / dim + 1) * dim : i]);
      if (!test::IsPoison(wanted[i]))
        wanted[i] = ToBf16(ToFloat(wanted[i]) / (1 + std::exp(-gate)));
    }
    EXPECT_TRUE(Agrees(Elements(fused_cache, form.format), Elements(plain_cache, form.format),
                       fp8 ? 0x1p-3 : 0));
    EXPECT_TRUE(Agrees(fused.Read(), wanted));
  }

  const Case c_ = std::get<0>(GetParam());
  Device* device_ = nullptr;
  test::Random random_;
  std::vector<test::RandomLowRank> low_ranks_;
  std::vector<std::shared_ptr<void>> kept_;
};

TEST_P(Fused, HeadProjectionAndAttention) { CheckAttention({}); }

TEST_P(Fused, AttentionWithHeadNorms) { CheckAttention({.norms = true}); }

TEST_P(Fused, AttentionWithGatesAndPartialRotation) {
  CheckAttention({.norms = true, .gated = true});
}

TEST_P(Fused, AttentionWithGatesOfTheirOwn) {
  if (c_.last) GTEST_SKIP() << "its bands do not end at whole work tiles";
  CheckAttention({.norms = true, .ends_with_gates = true});
}

TEST_P(Fused, AttentionWithSinks) { CheckAttention({.sinks = true}); }

TEST_P(Fused, AttentionWithAQueryFactor) { CheckAttention({.query_factor = {0.1f, 32}}); }

TEST_P(Fused, AttentionWithImages) {
  CheckAttention({.norms = true, .gated = true, .images = true});
}

TEST_P(Fused, AttentionWithValuesFromKeys) {
  CheckAttention({.norms = true, .norms_values = true, .kv_parts = 1});
}

TEST_P(Fused, AttentionOverAnotherLayersCache) { CheckAttention({.norms = true, .kv_parts = 0}); }

TEST_P(Fused, AttentionOverAnFp8Cache) {
  CheckAttention({.format = KvFormat::kFp8});
  CheckAttention({.norms = true, .gated = true, .norms_values = true, .format = KvFormat::kFp8});
}

TEST_P(Fused, GatedProjection) {
  const Normed input = RandomNormed();
  const Part gate = MakePart(c_.width, c_.hidden), up = MakePart(c_.width, c_.hidden, true);
  const Stack stack = Load({gate, up}, {RowOrder::Kind::kPairedParts});
  for (const Activation activation :
       {Activation::kSilu, Activation::kGeluTanh, Activation::Clamped(1.702f, 1.5f)}) {
    const Buffer<Bf16> plain = Linear(gate, input.plain), factor = Linear(up, input.plain);
    Must(gpu().Execute(Must(GatedActivationSpec::Create({c_.tokens, c_.width, activation})),
                       {plain, factor, plain}));

    const Buffer<Bf16> fused(gpu(), Count(c_.width));
    Must(ProjectGated(gpu(), stack.spec, input.With(stack), fused, activation));
    EXPECT_TRUE(Agrees(fused.Read(), plain.Read()));
  }
}

TEST_P(Fused, ResidualProjectionPreparesTheNextNorm) {
  const Part down = MakePart(c_.hidden, c_.width);
  const Buffer<Bf16> x(gpu(), random_.Bf16s(Count(c_.width)));
  const std::vector<Bf16> before = random_.Bf16s(Count(c_.hidden));
  const Buffer<Bf16> plain(gpu(), before), fused(gpu(), before), projected = Linear(down, x);
  Must(gpu().Execute(Must(AddSpec::Create({c_.tokens, c_.hidden})), {projected, plain}));

  const Stack stack = Load({down});
  const Buffer<float> weight = NormWeight(c_.hidden);
  const Buffer<Bf16> scaled(gpu(), before.size());
  const Buffer<float> squares(gpu(), before.size() / kColumnsPerSquare);
  Must(ProjectResidual(gpu(), stack.spec, x, stack.projection(), fused, weight, {scaled, squares}));
  EXPECT_TRUE(Agrees(fused.Read(), plain.Read()));

  const Normed prepared = Normalize(fused, weight);
  EXPECT_TRUE(scaled.Read() == prepared.scaled.Read());
  EXPECT_EQ(squares.Read(), prepared.squares.Read());
}

TEST_P(Fused, MixtureAddsToTheResidualAlikeOnBothPaths) {
  if (c_.rank > 0) GTEST_SKIP() << "experts have no adapters";
  const Routes routes = c_.biased
                            ? Routes{c_.tokens, c_.hidden > 1024 ? 32 : 6, c_.hidden > 1024 ? 4 : 5}
                            : Routes{c_.tokens,
                                     c_.width == 512    ? 256
                                     : c_.hidden > 1024 ? 128
                                                        : 6,
                                     c_.hidden > 1024 ? 8 : 3};
  const int width = c_.biased ? c_.width : std::min(c_.width, 768);
  BankSource gate_up, down;
  for (int expert = 0; expert < routes.experts; ++expert) {
    gate_up.experts.push_back(MakePart(width, c_.hidden).source);
    gate_up.up.push_back(MakePart(width, c_.hidden, true).source);
    down.experts.push_back(MakePart(c_.hidden, width).source);
  }
  if (c_.biased) {
    gate_up.biases = random_.Floats(size_t{2} * routes.experts * width, 0.5f);
    down.biases = random_.Floats(size_t{1} * routes.experts * c_.hidden, 0.5f);
  }
  ExpertBanks banks{Must(gpu().LoadBank(gate_up)), Must(gpu().LoadBank(down)), routes.top_k,
                    c_.biased ? Activation::Clamped(1.702f, 1.5f) : Activation::kSilu};
  ModelSpec model{.hidden_size = c_.hidden};
  model.layers.emplace_back().mixture = {.experts = routes.experts,
                                         .top_k = routes.top_k,
                                         .width = width,
                                         .gate_up = {"", gate_up.shape()},
                                         .down = {"", down.shape()}};
  const Scratch scratch = Must(Scratch::Create(gpu(), model, c_.tokens));
  const Buffer<float> scores(gpu(), random_.Floats(Count(routes.experts)));
  Must(gpu().Execute(Must(RouterSpec::Create({routes})),
                     {scores, {}, scratch.selected.span(), scratch.routing.span()}));

  const std::vector<Bf16> before = random_.Bf16s(Count(c_.hidden), 0.3f);
  const Buffer<float> weight = NormWeight(c_.hidden), next_weight = NormWeight(c_.hidden);
  const Buffer<Bf16> plain(gpu(), before);
  const Buffer<Bf16> mixed = Normalize(plain, weight).plain;
  Must(banks.Run(gpu(), scratch, mixed, mixed));
  Must(gpu().Execute(Must(AddSpec::Create({c_.tokens, c_.hidden})), {mixed, plain}));

  std::vector<std::tuple<std::vector<Bf16>, std::vector<Bf16>, std::vector<float>>> results;
  for (const int grouped_from : {1, kMaxSelectedTokens + 1}) {
    banks.grouped_from = grouped_from;
    const Buffer<Bf16> fused(gpu(), before);
    const Normed input = Normalize(fused, weight);
    if (banks.grouped(c_.tokens)) {
      Must(Execute(gpu(), ExpertSortParams{routes}, banks.SortBuffers(scratch, c_.tokens)));
    }
    Must(MixIntoResidual(gpu(), Must(RmsNormSpec::Create({c_.tokens, c_.hidden, kEps})), fused,
                         next_weight, input.state(),
                         banks.Operations(scratch, input.scaled, fused)));
    EXPECT_TRUE(Agrees(fused.Read(), plain.Read()));
    EXPECT_TRUE(input.scaled.Read() == Normalize(fused, next_weight).scaled.Read());
    results.emplace_back(fused.Read(), input.scaled.Read(), input.squares.Read());
  }
  EXPECT_TRUE(results[0] == results[1]);

  const FewTokenMixture mixture{
      {{routes}}, banks.activation, banks.gate_up.get(), banks.down.get()};
  if (!mixture.CanRun(gpu().queue().limits)) return;
  const Buffer<int32_t> selected(gpu(), routes.assignments()),
      expected(gpu(), routes.assignments());
  Must(gpu().Execute(Must(RouterSpec::Create({routes})),
                     {scores, {}, expected, scratch.routing.span()}));
  const Buffer<Bf16> fused(gpu(), before), gated(gpu(), routes.assignments() * width);
  const Normed input = Normalize(fused, weight);
  Must(MixFewIntoResidual(gpu(), Must(RmsNormSpec::Create({c_.tokens, c_.hidden, kEps})), fused,
                          next_weight, input.state(), mixture, scores, selected, gated));
  EXPECT_EQ(selected.Read(), expected.Read());
  EXPECT_TRUE(Agrees(fused.Read(), plain.Read()));
  EXPECT_TRUE(input.scaled.Read() == Normalize(fused, next_weight).scaled.Read());
  if (gpu().queue().limits.deterministic) {
    EXPECT_TRUE(results[0] == std::tuple(fused.Read(), input.scaled.Read(), input.squares.Read()));
  }
}

TEST_P(Fused, RouterAndSortGiveTheSameBitsInOneLaunch) {
  for (const auto& [experts, top_k] :
       {std::pair{128, 8}, {5, 5}, {33, 32}, {70, 1}, {129, 3}, {256, 8}}) {
    const Routes routes{std::min(c_.tokens, 32), experts, top_k};
    const auto spec = Must(RouterSpec::Create({routes, top_k != 8, experts == 128}));
    ASSERT_TRUE(CanRouteAndSort(*spec));
    const Buffer<float> scores(gpu(), random_.Floats(size_t{1} * routes.tokens * experts));
    const Buffer<float> scales = NormWeight(experts);
    const auto run = [&](bool fused) {
      const size_t count = routes.assignments();
      const Buffer<int32_t> selected(gpu(), count), sources(gpu(), count), places(gpu(), count);
      const Buffer<int32_t> offsets(gpu(), experts + 1);
      const Buffer<float> routing(gpu(), count);
      const RouterBuffers router{scores, scales.span().first(spec->scaled ? experts : 0), selected,
                                 routing};
      const ExpertSortBuffers sort{selected, offsets, sources, places};
      Must(fused ? Route(gpu(), {*spec}, router, &sort) : gpu().Execute(spec, router));
      if (!fused) Must(gpu().Execute(Must(ExpertSortSpec::Create({routes})), sort));
      return std::tuple(selected.Read(), routing.Read(), offsets.Read(), sources.Read(),
                        places.Read());
    };
    EXPECT_EQ(run(true), run(false));
  }
}

TEST_P(Fused, RouterAddsTheSharedExpert) {
  const Router router{{{c_.tokens, 256, 8}}, /*has_shared=*/true};
  const Routes all = router.all_routes();
  const std::vector<float> scores = random_.Floats(Count(all.experts));
  std::vector<float> routed_scores;
  for (size_t i = 0; i < scores.size(); ++i) {
    if (i % all.experts != 256) routed_scores.push_back(scores[i]);
  }
  const auto route = [&](const Router& which, const std::vector<float>& of, bool sorts_too) {
    const Routes sizes = which.all_routes();
    const size_t count = sizes.assignments();
    const Buffer<int32_t> selected(gpu(), count), sources(gpu(), count), places(gpu(), count),
        offsets(gpu(), sizes.experts + 1);
    const Buffer<float> routing(gpu(), count), input(gpu(), of);
    const ExpertSortBuffers sort{selected, offsets, sources, places};
    Must(Route(gpu(), which, {input, {}, selected, routing}, sorts_too ? &sort : nullptr));
    if (!sorts_too) Must(Execute(gpu(), ExpertSortParams{sizes}, sort));
    return std::tuple(selected.Read(), routing.Read(), offsets.Read(), sources.Read(),
                      places.Read());
  };
  const auto with = route(router, scores, true),
             without = route({{router.routes}}, routed_scores, false);
  EXPECT_EQ(with, route(router, scores, false));
  for (size_t i = 0; i < all.assignments(); ++i) {
    const size_t token = i / all.top_k;
    const bool shared = i % all.top_k == 8;
    EXPECT_EQ(std::get<0>(with)[i], shared ? 256 : std::get<0>(without)[i - token]);
    EXPECT_NEAR(std::get<1>(with)[i],
                shared ? 1 / (1 + std::exp(-scores[token * all.experts + 256]))
                       : std::get<1>(without)[i - token],
                1e-5);
  }
}

TEST_P(Fused, RefusesABufferOfTheWrongSizeByName) {
  const Normed input = RandomNormed();
  const Stack stack = Load({MakePart(c_.hidden, c_.hidden)});
  const std::span<Bf16> y = input.plain, short_y = y.subspan(1);
  NormedProjection short_squares = input.With(stack);
  short_squares.state.squares = short_squares.state.squares.subspan(1);
  EXPECT_THAT(ProjectNormed(gpu(), stack.spec, input.With(stack), short_y), FailsWith("'y'"));
  EXPECT_THAT(ProjectNormed(gpu(), stack.spec, short_squares, y), FailsWith("'squares'"));
  EXPECT_THAT(ProjectGated(gpu(), stack.spec, input.With(stack), y), FailsWith("'y'"));
  EXPECT_THAT(ProjectResidual(gpu(), stack.spec, short_y, stack.projection(), y, {}, input.state()),
              FailsWith("'x'"));
  EXPECT_THAT(ProjectResidual(gpu(), stack.spec, y, stack.projection(), short_y, {}, input.state()),
              FailsWith("'residual'"));
}

using Quantize = MatrixSource::Quantize;
constexpr Case kCases[] = {
    {"OneToken", Quantize::kNf4, 1, 192, 320, 6, 2, 32},
    {"FiveTokens", Quantize::kAffine4, 5, 128, 192, 7, 1, 64},
    {"TwentyTokens", Quantize::kNo, 20, 64, 64, 4, 4, 80},
    {"WideHeads", Quantize::kAffine4, 2, 128, 512, 6, 1, 256},
    {"WidestHeads", Quantize::kAffine4, 2, 128, 128, 8, 1, 512},
    {"WidestPrompt", Quantize::kAffine4, 70, 64, 64, 4, 1, 512},
    {"TwelveHeadsShare", Quantize::kAffine4, 2, 128, 128, 24, 2, 128},
    {"TwentyHeadsShare", Quantize::kAffine4, 3, 128, 128, 20, 1, 64},
    {"DecodeAndPrompt", Quantize::kAffine4, 150, 128, 128, 2, 1, 256},
    {"Prompt", Quantize::kAffine4, 260, 64, 64, 2, 1, 64},
    {"AdaptedToken", Quantize::kNf4, 1, 192, 320, 6, 2, 32, 32},
    {"AdaptedTokens", Quantize::kAffine4, 7, 128, 192, 7, 1, 64, 128},
    {"AdaptedBatch", Quantize::kAffine4, 40, 512, 512, 4, 2, 128, 16},
    {"AdaptedPrompt", Quantize::kAffine4, 150, 128, 128, 2, 1, 256, 16},
    {"Fp8Token", Quantize::kFp8, 1, 192, 320, 6, 2, 32},
    {"Nvfp4Tokens", Quantize::kNvfp4, 3, 192, 320, 6, 2, 32},
    {"MixedToken", Quantize::kFp8, 1, 192, 320, 6, 2, 64, 0, Quantize::kNf4},
    {"MixedTokens", Quantize::kAffine4, 5, 192, 320, 6, 2, 64, 0, Quantize::kNvfp4},
    {"MixedAdaptedBatch", Quantize::kNvfp4, 40, 512, 512, 4, 2, 128, 16, Quantize::kFp8},
    {"MixedPrompt", Quantize::kNf4, 300, 128, 192, 2, 1, 128, 0, Quantize::kNo},
    {"BiasedToken", Quantize::kNf4, 1, 192, 320, 6, 2, 64, 0, {}, true},
    {"BiasedTokens", Quantize::kAffine4, 5, 192, 320, 6, 2, 64, 0, {}, true},
    {"BiasedPrompt", Quantize::kNf4, 300, 192, 320, 6, 2, 64, 0, {}, true},
    {"LargeBiasedToken", Quantize::kNf4, 1, 2880, 2880, 64, 8, 64, 0, {}, true},
    {"LargeBiasedBatch", Quantize::kNf4, 32, 2880, 2880, 64, 8, 64, 0, {}, true},
    {"LargeBiasedPrompt", Quantize::kNf4, 2048, 2880, 2880, 64, 8, 64, 0, {}, true},
    {"LargeMixedToken", Quantize::kNvfp4, 1, 4096, 14336, 32, 8, 128, 0, Quantize::kFp8},
    {"LargeMixedBatch", Quantize::kFp8, 32, 4096, 14336, 32, 8, 128, 0, Quantize::kAffine4},
    {"LargeMixedPrompt", Quantize::kAffine4, 600, 4096, 14336, 32, 8, 128, 0, Quantize::kNvfp4},
    {"LargeFp8MixtureToken", Quantize::kFp8, 1, 2048, 512, 16, 2, 256},
    {"LargeFp8MixtureBatch", Quantize::kFp8, 32, 2048, 512, 16, 2, 256},
    {"LargeNvfp4MixtureToken", Quantize::kNvfp4, 1, 2048, 512, 16, 2, 256},
    {"LargeNvfp4MixturePrompt", Quantize::kNvfp4, 2048, 2048, 512, 16, 2, 256},
    {"LargeAdaptedToken", Quantize::kAffine4, 1, 4096, 14336, 32, 8, 128, 16},
    {"LargeAdaptedBatch", Quantize::kAffine4, 32, 4096, 14336, 32, 8, 128, 16},
    {"LargeAdaptedPrompt", Quantize::kNf4, 600, 4096, 14336, 32, 8, 128, 16},
    {"LargeOneToken", Quantize::kAffine4, 1, 4096, 14336, 32, 8, 128},
    {"LargeEightTokens", Quantize::kNf4, 8, 4096, 14336, 32, 8, 128},
    {"LargeThirtyTwoTokens", Quantize::kAffine4, 32, 4096, 14336, 32, 8, 128},
    {"LargeBatch", Quantize::kAffine4, 128, 4096, 14336, 32, 8, 128},
    {"LargeMixtureToken", Quantize::kAffine4, 1, 2048, 768, 32, 4, 128},
    {"LargeMixtureBatch", Quantize::kAffine4, 8, 2048, 768, 32, 4, 128},
    {"LargeMixtureTableToken", Quantize::kNf4, 1, 2048, 768, 32, 4, 128},
    {"LargeMixtureTableBatch", Quantize::kNf4, 8, 2048, 768, 32, 4, 128},
    {"LargeWideMixtureToken", Quantize::kAffine4, 1, 2048, 512, 16, 2, 256},
    {"LargeWideMixtureBatch", Quantize::kAffine4, 32, 2048, 512, 16, 2, 256},
    {"LargeMixturePrompt", Quantize::kAffine4, 2048, 2048, 768, 32, 4, 128},
    {"LargePrompt", Quantize::kNf4, 600, 4096, 14336, 32, 8, 128},
};

std::vector<std::string> GpuNames() {
  std::vector<std::string> names = test::CardDeviceNames();
  names.emplace_back("cuda_deterministic");
  return names;
}
INSTANTIATE_TEST_SUITE_P(, Fused,
                         testing::Combine(testing::ValuesIn(kCases), testing::ValuesIn(GpuNames())),
                         [](const auto& test) {
                           return absl::StrCat(std::get<0>(test.param).name, "_",
                                               std::get<1>(test.param));
                         });

}  // namespace
}  // namespace nibble::cuda
