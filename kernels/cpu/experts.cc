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

// A task widens at most so many tokens, so that they stay in the second-level cache.
constexpr int kTaskTokens = 22 * kTileTokens;
// Decoding a panel costs about as much as multiplying it with so many tokens.
constexpr int kDecodeTokens = 6;
// Enough that no thread waits long for the last one.
constexpr int kTasksPerThread = 16;

// For each sorted place, the row of an array. Empty stands for the place itself.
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

  void Run() const {
    int64_t total_cost = 0;
    ListBands([&](const Task& band) { total_cost += PanelCost(band) * panels_; });
    const int64_t task_cost = total_cost / (kTasksPerThread * context_.pool->threads());

    int64_t count = 0;
    ListTasks(task_cost, [&](const Task&) { ++count; });
    Task* tasks = context_.tasks.Get<Task>(count);
    ListTasks(task_cost, [next = tasks](const Task& task) mutable { *next++ = task; });
    context_.ReserveOwn<float>(WorkFloats());
    context_.pool->Run(count, [&](int64_t index, int thread) { RunTask(tasks[index], thread); });
  }

 private:
  // Consecutive places of one expert, on consecutive panels.
  struct Task {
    int expert, first_place, places;
    int64_t first_panel, panels;
  };

  static int64_t PanelCost(const Task& task) { return task.places + kDecodeTokens; }

  // Cuts each expert's places into bands of nearly equal size, each with all the panels.
  template <class Visit>
  void ListBands(Visit visit) const {
    for (int expert = 0; expert < params_.bank.experts; ++expert) {
      const int64_t begin = buffers_.offsets[expert], end = buffers_.offsets[expert + 1];
      if (begin == end) continue;
      const int64_t bands = CeilDiv<int64_t>(end - begin, kTaskTokens);
      const int64_t size = RoundUp<int64_t>(CeilDiv(end - begin, bands), kTileTokens);
      for (int64_t first = begin; first < end; first += size) {
        visit(Task{expert, static_cast<int>(first), static_cast<int>(std::min(size, end - first)),
                   0, panels_});
      }
    }
  }

  // Cuts each band's panels into tasks of about the given cost, however uneven the routes are.
  template <class Visit>
  void ListTasks(int64_t task_cost, Visit visit) const {
    ListBands([&](Task task) {
      const int64_t step = std::max<int64_t>(1, task_cost / PanelCost(task));
      for (; task.first_panel < panels_; task.first_panel += step) {
        task.panels = std::min(step, panels_ - task.first_panel);
        visit(task);
      }
    });
  }

  // A thread's scratch holds the sums of two matrices, and then the widened tokens.
  static constexpr size_t kSumFloats = kTaskTokens * kMaxPanelRows;
  size_t WorkFloats() const { return 2 * kSumFloats + kTaskTokens * stride_; }

  void RunTask(const Task& task, int thread) const {
    const BankShape& shape = params_.bank;
    const size_t panel_rows = simd_.panel_rows;
    float* work = context_.own[thread].Get<float>(WorkFloats());
    const Strided<float> sums{work, panel_rows}, up_sums{work + kSumFloats, panel_rows};
    float* wide = work + 2 * kSumFloats;
    for (int i = 0; i < task.places; ++i) {
      const Bf16* x = buffers_.x + RowOf(buffers_.x_rows, task.first_place + i) * shape.columns;
      WidenToken(simd_, x, shape.columns, wide + i * stride_);
    }
    for (int64_t panel = task.first_panel; panel < task.first_panel + task.panels; ++panel) {
      MultiplyPanel(simd_, bank_.expert(task.expert), panel, {wide, stride_}, task.places, sums);
      if (shape.gated) {
        MultiplyPanel(simd_, bank_.up(task.expert), panel, {wide, stride_}, task.places, up_sums);
      }
      for (int i = 0; i < task.places; ++i) {
        Write(task.first_place + i, panel, sums.row(i), up_sums.row(i));
      }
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

void Run(Context& context, const SelectedGateUpParams& params,
         const SelectedGateUpBuffers& buffers) {
  const Sorted sorted = Sort(context, params.routes, buffers.selected);
  GroupedProduct(context, params,
                 {buffers.bank, sorted.sort.offsets, buffers.x.data(), sorted.sort.sources,
                  std::as_writable_bytes(buffers.y).data(), sorted.assignments})
      .Run();
}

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

void Run(Context& context, const GroupedLinearParams& params, const GroupedLinearBuffers& buffers) {
  GroupedProduct(context, params,
                 {buffers.bank, buffers.offsets, buffers.x.data(), buffers.sources,
                  buffers.y.data(), RowsOfPlaces()})
      .Run();
}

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

}  // namespace nibble::cpu
