// Split-KV attention on the CPU. Keys are cut into splits, and splits into blocks, both by absolute
// position. Each split runs an online softmax over its blocks, and the splits are merged from left
// to right. In prefill one task takes all the splits of its queries. In decode each split is a
// task, so that one row can use every thread. The arithmetic is the same, and so are the bits.
#include <algorithm>
#include <cmath>
#include <type_traits>
#include <utility>

#include "base/math.h"
#include "kernels/cpu/kernels.h"
#include "kernels/spec/small_floats.h"

namespace nibble::cpu {
namespace {

constexpr int kSplitKeys = 8 * kKeyBlock;
// Pages lie anywhere, so the hardware cannot prefetch them, and the code does so this far ahead.
constexpr int kPrefetchKeys = kKeyBlock;
constexpr int kTaskQueries = 16 * kTileTokens;  // They share a block's conversion to fp32.
// Up to so many queries, as in decode, it is faster to read the cache in place than to widen it.
constexpr int kInPlaceQueries = 2 * kTileTokens;
static_assert(kPageTokens == kStripLanes);

// The scale of one head's keys, or of its values.
float ScaleOf(const CacheShape& cache, std::span<const float> scales, int head, bool of_values) {
  return scales.empty() ? 1 : scales[(of_values ? cache.kv_heads : 0) + head];
}

// A page holds, for each KV head, keys as [head_dim][kPageTokens] and then values as
// [kPageTokens][head_dim]. Simd::multiply can then take each as its weights.
size_t KeysOffset(const CacheShape& cache, size_t page, int head) {
  return (page * cache.kv_heads + head) * 2 * kPageTokens * cache.head_dim;
}
size_t ValuesOffset(const CacheShape& cache, size_t page, int head) {
  return KeysOffset(cache, page, head) + kPageTokens * cache.head_dim;
}

// One thread's work: consecutive tokens of a row, with the query heads that share a KV head (GQA),
// over some of their splits.
struct Task {
  int first_token, tokens, first_position, first_page, kv_head;
  int first_split, splits;
  int64_t partial;  // In decode, the index of this split's partial result. Otherwise -1.
  int ahead;        // The later positions that its last token sees.

  int last_key() const { return first_position + tokens - 1 + ahead; }
};

// For each of a task's queries, the values weighted by exp(score - max), and the softmax state.
class Partial {
 public:
  Partial(float* memory, int width) : memory_(memory), width_(width) {}
  static size_t Floats(int queries, int width) { return queries * Stride(width); }

  Strided<float> values() const { return {memory_, Stride(width_)}; }
  SoftmaxState state(int query) const { return {Tail(query)[0], Tail(query)[1]}; }
  void set_state(int query, SoftmaxState state) const {
    Tail(query)[0] = state.max;
    Tail(query)[1] = state.sum;
  }

  void Clear(int queries) const {
    std::fill_n(memory_, Floats(queries, width_), 0.0f);
    for (int query = 0; query < queries; ++query) set_state(query, {-INFINITY, 0});
  }

  void Scale(int query, float factor) const {
    for (float& value : std::span(values().row(query), width_)) value *= factor;
  }

  void Merge(const Partial& next, int queries) const {
    for (int query = 0; query < queries; ++query) {
      const SoftmaxState a = state(query), b = next.state(query);
      if (b.sum == 0) continue;  // The query sees nothing of that split.
      const float max = std::max(a.max, b.max);
      const float a_share = std::exp(a.max - max), b_share = std::exp(b.max - max);
      float* sums = values().row(query);
      const float* more = next.values().row(query);
      for (int i = 0; i < width_; ++i) sums[i] = sums[i] * a_share + more[i] * b_share;
      set_state(query, {max, a.sum * a_share + b.sum * b_share});
    }
  }

 private:
  static size_t Stride(int width) { return width + 16; }  // The state has a cache line of its own.
  float* Tail(int query) const { return values().row(query) + width_; }

  float* memory_;
  int width_;
};

// `Element` is that of the cache.
template <class Element>
class Attention {
 public:
  Attention(Context& context, const Readers<Element>& readers, const AttentionParams& params,
            const AttentionBuffers& buffers)
      : context_(context),
        simd_(context.simd),
        readers_(readers),
        params_(params),
        buffers_(buffers),
        cache_(reinterpret_cast<const Element*>(buffers.cache.data())),
        head_dim_(params.cache.head_dim),
        width_(RoundUp(head_dim_, simd_.panel_rows)),
        group_(params.query_heads / params.cache.kv_heads),
        task_tokens_(std::max(1, kTaskQueries / group_)),
        max_queries_(task_tokens_ * group_) {}

  void Run() {
    int64_t count = 0, decode_count = 0;
    ListTasks([&](const Task& task) {
      ++count;
      decode_count += task.partial >= 0;
    });
    Task* tasks = context_.tasks.Get<Task>(count);
    ListTasks([next = tasks](const Task& task) mutable { *next++ = task; });
    partials_ = context_.shared.Get<float>(decode_count * Partial::Floats(group_, width_));
    context_.ReserveOwn<float>(WorkFloats());

    context_.pool->Run(count, [&](int64_t index, int thread) { RunTask(tasks[index], thread); });
    context_.ForEach(decode_count, group_ * width_, [&](int64_t index, int thread) {
      if (tasks[index].first_split == FirstKey(tasks[index].first_position) / kSplitKeys) {
        MergeDecode(tasks[index], thread);
      }
    });
  }

 private:
  // A thread's scratch.
  struct Work {
    Strided<float> keys, values;     // [head_dim][kKeyBlock] and [kKeyBlock][width]
    Strided<float> queries, scores;  // [queries][head_dim] and [queries][kKeyBlock]
    Partial split, total;
  };

  size_t WorkFloats() const {
    return 2 * kKeyBlock * width_ + static_cast<size_t>(max_queries_) * (width_ + kKeyBlock) +
           2 * Partial::Floats(max_queries_, width_);
  }

  Work WorkOf(int thread) const {
    float* next = context_.own[thread].Get<float>(WorkFloats());
    const auto take = [&](size_t rows, size_t stride) {
      return Strided<float>{std::exchange(next, next + rows * stride), stride};
    };
    const size_t partial_floats = Partial::Floats(max_queries_, width_);
    return {take(width_, kKeyBlock),
            take(kKeyBlock, width_),
            take(max_queries_, width_),
            take(max_queries_, kKeyBlock),
            Partial(take(1, partial_floats).data, width_),
            Partial(take(1, partial_floats).data, width_)};
  }

  Partial DecodePartial(int64_t index) const {
    return {partials_ + index * Partial::Floats(group_, width_), width_};
  }

  int FirstKey(int position) const {
    return params_.window == 0 ? 0 : std::max(0, position - params_.window + 1);
  }

  int KeysAhead(int later_tokens) const {
    if (!params_.two_way) return 0;
    return params_.window == 0 ? later_tokens : std::min(later_tokens, params_.window - 1);
  }

  // The later positions that a token of a prefill row sees.
  int SeenAhead(int token, int position) const {
    return buffers_.last_seen.empty() ? 0 : buffers_.last_seen[token] - position;
  }

  // Decode tasks come first, and the splits of one token and head follow each other.
  template <class Visit>
  void ListTasks(Visit visit) const {
    int64_t partial = 0;
    for (int index = 0; index < params_.rows; ++index) {
      const AttentionRow& row = buffers_.rows[index];
      const bool decodes = index < params_.decode_rows;
      const int most_tokens = decodes ? 1 : task_tokens_;
      for (int head = 0; head < params_.cache.kv_heads; ++head) {
        for (int first = 0; first < row.tokens; first += most_tokens) {
          const int tokens = std::min(most_tokens, row.tokens - first);
          const int position = row.first_position + first;
          const int ahead =
              decodes ? KeysAhead(row.tokens - 1 - first)
                      : SeenAhead(row.first_token + first + tokens - 1, position + tokens - 1);
          const int begin = FirstKey(position) / kSplitKeys;
          const int end = (position + tokens - 1 + ahead) / kSplitKeys + 1;
          Task task{row.first_token + first,
                    tokens,
                    position,
                    row.first_page,
                    head,
                    begin,
                    end - begin,
                    -1,
                    ahead};
          if (!decodes) {
            visit(task);
            continue;
          }
          for (task.splits = 1; task.first_split < end; ++task.first_split) {
            task.partial = partial++;
            visit(task);
          }
        }
      }
    }
  }

  // What the task's keys or values have to be multiplied by, once they are read. The scores and the
  // output take it in their place.
  float Factor(const Task& task, bool of_values) const {
    if constexpr (std::is_same_v<Element, Fp8>) {
      return Fp8::kUnit * ScaleOf(params_.cache, buffers_.scales, task.kv_head, of_values);
    }
    return 1;
  }

  size_t QueryOffset(const Task& task, int token) const {
    const size_t first_head = static_cast<size_t>(task.first_token + token) * params_.query_heads;
    return (first_head + task.kv_head * group_) * head_dim_;
  }

  void RunTask(const Task& task, int thread) const {
    const Work work = WorkOf(thread);
    for (int token = 0; token < task.tokens; ++token) {
      simd_.bf16.widen(&buffers_.q[QueryOffset(task, token)], group_, head_dim_,
                       {work.queries.row(token * group_), work.queries.stride}, nullptr);
    }
    if (task.partial >= 0) {
      return AttendSplit(task, task.first_split, work, DecodePartial(task.partial));
    }
    work.total.Clear(task.tokens * group_);
    for (int split = task.first_split; split < task.first_split + task.splits; ++split) {
      AttendSplit(task, split, work, work.split);
      work.total.Merge(work.split, task.tokens * group_);
    }
    WriteOutput(task, work.total);
  }

  void MergeDecode(const Task& first, int thread) const {
    const Partial total = WorkOf(thread).total;
    total.Clear(group_);
    const int splits = first.last_key() / kSplitKeys + 1 - first.first_split;
    for (int i = 0; i < splits; ++i) total.Merge(DecodePartial(first.partial + i), group_);
    WriteOutput(first, total);
  }

  void AttendSplit(const Task& task, int split, const Work& work, const Partial& result) const {
    result.Clear(task.tokens * group_);
    // Only keys that some query of the task sees are sure to have been written.
    const int begin = std::max(split * kSplitKeys, FirstKey(task.first_position));
    const int end = std::min((split + 1) * kSplitKeys, task.last_key() + 1);
    for (int block = begin / kKeyBlock * kKeyBlock; block < end; block += kKeyBlock) {
      AttendBlock(task, {block, std::max(begin - block, 0), std::min(end - block, kKeyBlock)}, work,
                  result);
    }
  }

  // Returns the task's keys, which its values follow, in the page that holds a position. A position
  // that the task does not see is clamped to one that it does, since other pages may not exist.
  const Element* PageAt(const Task& task, int position) const {
    const int seen = std::clamp(position, FirstKey(task.first_position), task.last_key());
    const int page = buffers_.pages[task.first_page + seen / kPageTokens];
    return cache_ + KeysOffset(params_.cache, page, task.kv_head);
  }

  // The keys at positions first + begin to first + end - 1, and the pages that hold them.
  struct Block {
    int first, begin, end;
    const Element *pages[kKeyBlock / kPageTokens], *ahead[kKeyBlock / kPageTokens];
  };

  void AttendBlock(const Task& task, Block block, const Work& work, const Partial& result) const {
    for (int key = 0; key < kKeyBlock; key += kPageTokens) {
      block.pages[key / kPageTokens] = PageAt(task, block.first + key);
      block.ahead[key / kPageTokens] = PageAt(task, block.first + key + kPrefetchKeys);
    }
    const int queries = task.tokens * group_;
    const bool in_place = queries <= kInPlaceQueries;
    in_place ? ScoreInPlace(block, queries, work) : ScoreWidened(block, queries, work);
    const float scale = params_.scale * Factor(task, /*of_values=*/false);
    for (int query = 0; query < queries; ++query) {
      const int position = task.first_position + query / group_;
      const int ahead =
          task.partial >= 0 ? task.ahead : SeenAhead(task.first_token + query / group_, position);
      SoftmaxState state = result.state(query);
      const float shrink =
          simd_.softmax_block(work.scores.row(query), FirstKey(position) - block.first,
                              position + ahead + 1 - block.first, scale, state);
      if (shrink != 1) result.Scale(query, shrink);
      result.set_state(query, state);
    }
    // Part of a panel cannot be read in place, since the cache may end right after it.
    if (in_place && width_ == head_dim_) return WeighInPlace(block, queries, work, result.values());
    WeighWidened(block, queries, work, result.values());
  }

  void ScoreWidened(const Block& block, int queries, const Work& work) const {
    for (int page = block.begin / kPageTokens; page * kPageTokens < block.end; ++page) {
      readers_.widen(block.pages[page], head_dim_, kPageTokens,
                     {work.keys.data + page * kPageTokens, kKeyBlock}, block.ahead[page]);
    }
    for (int key = 0; key < block.end; key += simd_.panel_rows) {
      simd_.multiply({work.queries.data, work.queries.stride}, queries,
                     {work.keys.data + key, kKeyBlock}, head_dim_,
                     {work.scores.data + key, kKeyBlock}, /*accumulate=*/false);
    }
  }

  void ScoreInPlace(const Block& block, int queries, const Work& work) const {
    for (int key = 0; key < block.end; key += simd_.panel_rows) {
      Strips<Element> keys{.stride = kPageTokens};
      for (int strip = 0; strip * kPageTokens < simd_.panel_rows; ++strip) {
        keys.starts[strip] = block.pages[key / kPageTokens + strip] + key % kPageTokens;
        keys.ahead[strip] = block.ahead[key / kPageTokens + strip];
      }
      readers_.multiply_strips({work.queries.data, work.queries.stride}, queries, keys, head_dim_,
                               {work.scores.data + key, kKeyBlock}, /*accumulate=*/false);
    }
  }

  void WeighWidened(const Block& block, int queries, const Work& work, Strided<float> sums) const {
    const int values = kPageTokens * head_dim_;
    for (int page = block.begin / kPageTokens; page * kPageTokens < block.end; ++page) {
      readers_.widen(block.pages[page] + values, kPageTokens, head_dim_,
                     {work.values.row(page * kPageTokens), work.values.stride},
                     block.ahead[page] + values);
    }
    for (int first = 0; first < width_; first += simd_.panel_rows) {
      simd_.multiply({work.scores.data + block.begin, kKeyBlock}, queries,
                     {work.values.row(block.begin) + first, work.values.stride},
                     block.end - block.begin, {sums.data + first, sums.stride},
                     /*accumulate=*/true);
    }
  }

  void WeighInPlace(const Block& block, int queries, const Work& work, Strided<float> sums) const {
    for (int page = block.begin / kPageTokens; page * kPageTokens < block.end; ++page) {
      const int begin = std::max(block.begin, page * kPageTokens);
      const int end = std::min(block.end, (page + 1) * kPageTokens);
      const int row = (kPageTokens + begin % kPageTokens) * head_dim_;
      for (int first = 0; first < width_; first += simd_.panel_rows) {
        Strips<Element> values{.stride = static_cast<size_t>(head_dim_)};
        for (int strip = 0; strip * kStripLanes < simd_.panel_rows; ++strip) {
          const int offset = row + first + strip * kStripLanes;
          values.starts[strip] = block.pages[page] + offset;
          values.ahead[strip] = block.ahead[page] + offset;
        }
        readers_.multiply_strips({work.scores.data + begin, kKeyBlock}, queries, values,
                                 end - begin, {sums.data + first, sums.stride},
                                 /*accumulate=*/true);
      }
    }
  }

  void WriteOutput(const Task& task, const Partial& total) const {
    for (int query = 0; query < task.tokens * group_; ++query) {
      auto [max, sum] = total.state(query);
      if (!buffers_.sinks.empty()) {
        sum += std::exp(buffers_.sinks[task.kv_head * group_ + query % group_] - max);
      }
      total.Scale(query, Factor(task, /*of_values=*/true) / sum);
      simd_.narrow(total.values().row(query), head_dim_,
                   &buffers_.y[QueryOffset(task, query / group_) + query % group_ * head_dim_]);
    }
  }

  Context& context_;
  const Simd& simd_;
  const Readers<Element>& readers_;
  const AttentionParams& params_;
  const AttentionBuffers& buffers_;
  const Element* const cache_;
  const int head_dim_, width_;  // The width is head_dim in whole panels.
  const int group_, task_tokens_, max_queries_;
  float* partials_ = nullptr;
};

void Encode(Bf16 value, float /*inverse_scale*/, Bf16& to) { to = value; }
void Encode(Bf16 value, float inverse_scale, Fp8& to) {
  to.bits = static_cast<uint8_t>(ToE4M3(ToFloat(value) * inverse_scale));
}

template <class Element>
void Append(Context& context, const CacheAppendParams& params, const CacheAppendBuffers& buffers) {
  const CacheShape& cache = params.cache;
  auto* const elements = reinterpret_cast<Element*>(buffers.cache.data());
  // The threads divide the heads and not the tokens, because a page's keys share cache lines.
  context.ForEach(cache.kv_heads, int64_t{params.tokens} * cache.head_dim, [&](int64_t index, int) {
    const auto head = static_cast<int>(index);
    const int head_dim = cache.head_dim;
    const float key_factor = 1 / ScaleOf(cache, buffers.scales, head, /*of_values=*/false);
    const float value_factor = 1 / ScaleOf(cache, buffers.scales, head, /*of_values=*/true);
    for (int64_t token = 0; token < params.tokens; ++token) {
      if (buffers.places[token] < 0) continue;
      const int page = buffers.places[token] / kPageTokens;
      const int offset = buffers.places[token] % kPageTokens;
      const int64_t first = (token * cache.kv_heads + head) * head_dim;
      Element* keys = &elements[KeysOffset(cache, page, head) + offset];
      Element* values = &elements[ValuesOffset(cache, page, head) + offset * head_dim];
      for (int i = 0; i < head_dim; ++i) {
        Encode(buffers.k[first + i], key_factor, keys[i * kPageTokens]);
        Encode(buffers.v[first + i], value_factor, values[i]);
      }
    }
  });
}

}  // namespace

template <>
void Run(Context& context, const CacheAppendParams& params, const CacheAppendBuffers& buffers) {
  switch (params.cache.format) {
    case KvFormat::kBf16:
      return Append<Bf16>(context, params, buffers);
    case KvFormat::kFp8:
      return Append<Fp8>(context, params, buffers);
  }
}

template <>
void Run(Context& context, const AttentionParams& params, const AttentionBuffers& buffers) {
  switch (params.cache.format) {
    case KvFormat::kBf16:
      return Attention<Bf16>(context, context.simd.bf16, params, buffers).Run();
    case KvFormat::kFp8:
      return Attention<Fp8>(context, context.simd.fp8, params, buffers).Run();
  }
}

}  // namespace nibble::cpu
