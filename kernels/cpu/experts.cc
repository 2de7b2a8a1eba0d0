// The kernels that read a bank. The selected ones sort their assignments too, so that tokens which
// share an expert share its decoding, and both ways are one arithmetic.
#include <algorithm>
#include <array>
#include <cstring>

#include "base/math.h"
#include "kernels/cpu/kernels.h"
#include "kernels/cpu/matrix.h"
#include "kernels/cpu/panel_product.h"

namespace nibble::cpu {
namespace {

// This many tokens are converted to fp32 at a time, so that they stay in the L2 cache.
constexpr int kBandTokens = 22 * kTileTokens;
// Dequantizing a panel costs about as much as multiplying it by this many tokens.
constexpr int kDecodeTokens = 6;
// With this many, no thread waits long for the last one.
constexpr int kTasksPerThread = 16;

// Maps each sorted place to a row of an array. An empty map gives the place itself.
using RowsOfPlaces = std::span<const int32_t>;

size_t RowOf(RowsOfPlaces rows, int place) { return rows.empty() ? place : rows[place]; }

// Multiplies each sorted place with its expert.
class GroupedProduct {
 public:
  struct Buffers {
    const Bank* bank;
    std::span<const int32_t> offsets;
    const Bf16* x;
    RowsOfPlaces x_rows;
    std::byte* y;  // bf16 if the bank is gated, else fp32
    RowsOfPlaces y_rows;
  };

  GroupedProduct(Context& context, const BankProduct& params, const Buffers& buffers)
      : context_(context),
        simd_(context.simd),
        params_(params),
        buffers_(buffers),
        bank_(static_cast<const PanelBank&>(*buffers.bank)),
        panels_(bank_.expert(0).panels()),
        stride_(WideStride(params.bank.columns)) {}

  // The panels of all bands, laid end to end, are cut into tasks of equal cost. So the threads
  // finish together, however uneven the routes are.
  void Run() const {
    const std::span<const Band> bands = ListBands();
    const int64_t tasks = kTasksPerThread * context_.pool->threads();
    const int64_t task_cost = CeilDiv(EndCost(bands.back()), tasks);
    context_.ReserveOwn<float>(WorkFloats());
    context_.pool->Run(tasks, [&](int64_t task, int thread) {
      const int64_t begin = task * task_cost, end = begin + task_cost;
      auto band =
          std::ranges::partition_point(bands, [&](const Band& b) { return EndCost(b) <= begin; });
      for (; band != bands.end() && band->first_cost < end; ++band) {
        Multiply(*band, PanelsBefore(*band, begin), PanelsBefore(*band, end), thread);
      }
    });
  }

 private:
  // A band is some consecutive sorted places of one expert.
  struct Band {
    int expert, first_place, places;
    int64_t first_cost;  // This is the cost of all earlier bands.
  };

  static int64_t PanelCost(const Band& band) { return band.places + kDecodeTokens; }
  int64_t EndCost(const Band& band) const { return band.first_cost + panels_ * PanelCost(band); }
  int64_t PanelsBefore(const Band& band, int64_t cost) const {
    return std::clamp<int64_t>((cost - band.first_cost) / PanelCost(band), 0, panels_);
  }

  // Cuts each expert's places into bands of nearly equal size.
  std::span<const Band> ListBands() const {
    const int experts = params_.bank.experts;
    Band* bands = context_.tasks.Get<Band>(experts + params_.routes.assignments() / kBandTokens);
    size_t count = 0;
    int64_t cost = 0;
    for (int expert = 0; expert < experts; ++expert) {
      const int64_t begin = buffers_.offsets[expert], end = buffers_.offsets[expert + 1];
      if (begin == end) continue;
      const int64_t parts = CeilDiv<int64_t>(end - begin, kBandTokens);
      const int64_t size = RoundUp<int64_t>(CeilDiv(end - begin, parts), kTileTokens);
      for (int64_t first = begin; first < end; first += size) {
        const int places = std::min(size, end - first);
        bands[count] = {expert, static_cast<int>(first), places, cost};
        cost = EndCost(bands[count++]);
      }
    }
    return {bands, count};
  }

  // A thread's scratch holds the sums of two matrices, and then the widened tokens of each.
  static constexpr size_t kSumFloats = kBandTokens * kMaxPanelRows;
  size_t WorkFloats() const { return 2 * (kSumFloats + kBandTokens * stride_); }

  void Multiply(const Band& band, int64_t first_panel, int64_t end_panel, int thread) const {
    if (first_panel == end_panel) return;
    const BankShape& shape = params_.bank;
    const size_t panel_rows = simd_.panel_rows;
    float* work = context_.own[thread].Get<float>(WorkFloats());
    const Strided<float> sums{work, panel_rows}, up_sums{work + kSumFloats, panel_rows};
    const auto widen = [&](const PanelMatrix& matrix, float* to) {
      for (int i = 0; i < band.places; ++i) {
        const Bf16* x = buffers_.x + RowOf(buffers_.x_rows, band.first_place + i) * shape.columns;
        WidenToken(simd_, matrix, x, to + i * stride_);
      }
      return to;
    };
    float* wide = widen(bank_.expert(band.expert), work + 2 * kSumFloats);
    const float* up_wide = wide;
    if (shape.gated && !bank_.up(band.expert).TakesInputOf(bank_.expert(band.expert))) {
      up_wide = widen(bank_.up(band.expert), wide + kBandTokens * stride_);
    }
    for (int64_t panel = first_panel; panel < end_panel; ++panel) {
      MultiplyPanel(simd_, bank_.expert(band.expert), panel, {wide, stride_}, band.places, sums);
      if (shape.gated) {
        MultiplyPanel(simd_, bank_.up(band.expert), panel, {up_wide, stride_}, band.places,
                      up_sums);
      }
      for (int i = 0; i < band.places; ++i) {
        if (shape.biased) AddBiases(band.expert, panel, sums.row(i), up_sums.row(i));
        Write(band.first_place + i, panel, sums.row(i), up_sums.row(i));
      }
    }
  }

  void AddBiases(int expert, int64_t panel, float* sums, float* up_sums) const {
    const BankShape& shape = params_.bank;
    const int64_t first_row = panel * simd_.panel_rows;
    const float* biases = bank_.biases(expert) + first_row;
    for (int i = 0; i < std::min<int64_t>(simd_.panel_rows, shape.rows - first_row); ++i) {
      sums[i] += biases[i];
      if (shape.gated) up_sums[i] += biases[shape.rows + i];
    }
  }

  void Write(int place, int64_t panel, const float* sums, const float* up_sums) const {
    const int64_t first_row = panel * simd_.panel_rows;
    const int rows = std::min<int64_t>(simd_.panel_rows, params_.bank.rows - first_row);
    const size_t first = RowOf(buffers_.y_rows, place) * params_.bank.rows + first_row;
    if (!params_.bank.gated) {
      std::memcpy(buffers_.y + first * sizeof(float), sums, rows * sizeof(float));
      return;
    }
    Bf16 gate[kMaxPanelRows], up[kMaxPanelRows];
    simd_.narrow(sums, rows, gate);
    simd_.narrow(up_sums, rows, up);
    simd_.gate(params_.activation, gate, up, rows, reinterpret_cast<Bf16*>(buffers_.y) + first);
  }

  Context& context_;
  const Simd& simd_;
  const BankProduct& params_;
  const Buffers buffers_;
  const PanelBank& bank_;
  const int64_t panels_;
  const size_t stride_;
};

// What ExpertSort gives, and the assignment at each sorted place.
struct Sorted {
  ExpertSortBuffers sort;
  RowsOfPlaces assignments;
};

// The result lies in the shared scratch.
Sorted Sort(Context& context, const Routes& routes, std::span<const int32_t> selected) {
  const size_t count = routes.assignments(), offsets = routes.experts + 1;
  int32_t* memory = context.shared.Get<int32_t>(3 * count + offsets);
  const ExpertSortBuffers sort{
      selected, {memory + 3 * count, offsets}, {memory, count}, {memory + count, count}};
  Run(context, ExpertSortParams{routes}, sort);
  const std::span<int32_t> assignments(memory + 2 * count, count);
  for (size_t i = 0; i < count; ++i) assignments[sort.places[i]] = static_cast<int32_t>(i);
  return {sort, assignments};
}

}  // namespace

template <>
void Run(Context& context, const ExpertCombineParams& params, const ExpertCombineBuffers& buffers) {
  constexpr int kRun = 1024;
  const int64_t columns = params.columns, top_k = params.routes.top_k;
  context.ForEach(params.routes.tokens, top_k * columns, [&](int64_t token, int) {
    for (int64_t first = 0; first < columns; first += kRun) {
      const int count = std::min<int64_t>(kRun, columns - first);
      std::array<float, kRun> sums{};
      for (int64_t assignment = token * top_k; assignment < (token + 1) * top_k; ++assignment) {
        const float weight = buffers.routing[assignment];
        const float* part = &buffers.parts[buffers.places[assignment] * columns + first];
        for (int i = 0; i < count; ++i) sums[i] += weight * part[i];
      }
      context.simd.narrow(sums.data(), count, &buffers.y[token * columns + first]);
    }
  });
}

template <>
void Run(Context& context, const SelectedGateUpParams& params,
         const SelectedGateUpBuffers& buffers) {
  const Sorted sorted = Sort(context, params.routes, buffers.selected);
  GroupedProduct(context, params,
                 {buffers.bank, sorted.sort.offsets, buffers.x.data(), sorted.sort.sources,
                  std::as_writable_bytes(buffers.y).data(), sorted.assignments})
      .Run();
}

template <>
void Run(Context& context, const SelectedReduceParams& params,
         const SelectedReduceBuffers& buffers) {
  const Sorted sorted = Sort(context, params.routes, buffers.selected);
  GroupedProduct(context, params,
                 {buffers.bank, sorted.sort.offsets, buffers.x.data(), sorted.assignments,
                  buffers.workspace.data(), RowsOfPlaces()})
      .Run();
  const std::span parts(reinterpret_cast<const float*>(buffers.workspace.data()),
                        params.routes.assignments() * params.bank.rows);
  Run(context, ExpertCombineParams{params.routes, params.bank.rows},
      ExpertCombineBuffers{parts, sorted.sort.places, buffers.routing, buffers.y});
}

template <>
void Run(Context& context, const GroupedLinearParams& params, const GroupedLinearBuffers& buffers) {
  GroupedProduct(context, params,
                 {buffers.bank, buffers.offsets, buffers.x.data(), buffers.sources,
                  buffers.y.data(), RowsOfPlaces()})
      .Run();
}

}  // namespace nibble::cpu
