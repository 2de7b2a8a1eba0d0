#include "tests/kernels/support/attention_step.h"

#include <cmath>

#include "base/math.h"
#include "kernels/reference/attention.h"
#include "tests/kernels/support/buffer.h"
#include "tests/kernels/support/devices.h"

namespace nibble::test {
namespace {

int KvWidth(const AttentionHeads& heads) { return heads.kv_heads * heads.head_dim; }
int QueryWidth(const AttentionHeads& heads) { return KvWidth(heads) * heads.group; }

AttentionParams ParamsOf(const AttentionHeads& heads) {
  return {.query_heads = heads.kv_heads * heads.group,
          .cache = {.kv_heads = heads.kv_heads, .head_dim = heads.head_dim, .format = heads.format},
          .scale = 1 / std::sqrt(static_cast<float>(heads.head_dim)),
          .window = heads.window,
          .width = heads.width,
          .two_way = heads.two_way};
}

void Extend(std::vector<Bf16>& to, const std::vector<Bf16>& from, int first, int count, int width) {
  to.insert(to.end(), from.begin() + first * width, from.begin() + (first + count) * width);
}

// Repeats random values with a period that is prime, so that no two positions are alike.
std::vector<Bf16> Repeating(size_t count, Random& random) {
  const std::vector<Bf16> period = random.Bf16s(1'000'003);
  std::vector<Bf16> values;
  values.reserve(count + period.size());
  while (values.size() < count) values.insert(values.end(), period.begin(), period.end());
  values.resize(count);
  return values;
}

// The inputs of one append. Its first token is NaN, and is to be skipped.
struct Append {
  explicit Append(int width) : k(width, ToBf16(NAN)), v(k), places{-1} {}

  void Reserve(size_t elements) {
    k.reserve(elements);
    v.reserve(elements);
  }

  void Run(Device& device, const CacheShape& shape, std::span<std::byte> cache,
           std::span<const float> scales) const {
    const Buffer<Bf16> keys(device, k), values(device, v);
    const Buffer<int32_t> where(device, places);
    const int tokens = std::ssize(places);
    Must(device.Execute(Must(CacheAppendSpec::Create({tokens, shape})),
                        {keys, values, where, cache, scales}));
    where.Read();  // The buffers must outlive the launch.
  }

  std::vector<Bf16> k, v;
  std::vector<int32_t> places;
};

}  // namespace

// Scores have a deviation of 2: a few keys weigh much, so that the running maximum moves.
Sequence::Sequence(const AttentionHeads& heads, int length, Random& random)
    : q(random.Bf16s(length * QueryWidth(heads), 2)),
      k(random.Bf16s(length * KvWidth(heads))),
      v(random.Bf16s(length * KvWidth(heads))) {}

Sequence::Sequence(const AttentionHeads& heads, int length, int queries, Random& random)
    : first_query(length - queries),
      q(random.Bf16s(queries * QueryWidth(heads), 2)),
      k(Repeating(length * KvWidth(heads), random)),
      v(Repeating(length * KvWidth(heads), random)) {}

std::vector<std::vector<Bf16>> RunAttention(Device& device, const AttentionHeads& heads,
                                            const std::vector<Chunk>& chunks, int decode_rows,
                                            const std::vector<int32_t>& last_seen) {
  const int page_tokens = device.page_tokens(), kv_width = KvWidth(heads),
            width = QueryWidth(heads);
  const auto pages_of = [&](const Chunk& chunk) {
    return CeilDiv(chunk.first_position + chunk.tokens, page_tokens);
  };
  // Between the page tables lie entries of pages that nothing is written to.
  int page_count = 1;
  for (const Chunk& chunk : chunks) page_count += pages_of(chunk) + 1;
  const std::vector<int32_t> table = Random(page_count).Permutation(page_count);

  std::vector<AttentionRow> layout;
  std::vector<Bf16> queries;
  Append earlier(kv_width), current(kv_width);
  earlier.Reserve(page_count * page_tokens * kv_width);
  std::vector<int32_t> entries = table;  // Without the pages that the window has left.
  int first_page = 1, next_page = 1;
  Chunk previous;
  bool chained = false;
  for (const Chunk& chunk : chunks) {
    const bool continues = chunk.sequence != nullptr && chunk.sequence == previous.sequence &&
                           chunk.first_position == previous.first_position + previous.tokens;
    previous = chunk;
    chained |= continues;
    if (!continues) first_page = next_page;
    const int first_token = std::ssize(queries) / width;
    layout.push_back({first_token, chunk.tokens, chunk.first_position, first_page});
    if (chunk.sequence != nullptr) {
      Extend(queries, chunk.sequence->q, chunk.first_position - chunk.sequence->first_query,
             chunk.tokens, width);
    }
    if (layout.size() <= decode_rows)
      queries.resize(layout.size() * heads.width * width, ToBf16(NAN));
    const int first_key = heads.window > 0 ? chunk.first_position - heads.window + 1 : 0;
    const int released = std::max(0, first_key) / page_tokens;
    if (!continues) std::fill_n(&entries[first_page], released, -1);
    const int begin = continues ? chunk.first_position : released * page_tokens;
    const int end = chunk.first_position + chunk.tokens;
    const auto add = [&](Append& append, int from, int to) {
      if (from == to) return;
      Extend(append.k, chunk.sequence->k, from, to - from, kv_width);
      Extend(append.v, chunk.sequence->v, from, to - from, kv_width);
      for (int position = from; position < to; ++position) {
        append.places.push_back(table[first_page + position / page_tokens] * page_tokens +
                                position % page_tokens);
      }
    };
    add(earlier, begin, chunk.first_position);
    add(current, chunk.first_position, end);
    next_page = first_page + pages_of(chunk) + 1;
  }

  AttentionParams params = ParamsOf(heads);
  params.tokens = std::ssize(queries) / width;
  params.rows = std::ssize(chunks);
  params.decode_rows = decode_rows;
  params.chained = chained;
  params.page_entries = params.cache.pages = page_count;
  params.cache.page_tokens = page_tokens;
  // Page -1 is poison too, so that reading it spoils the output even where it does not crash.
  const size_t page_bytes = params.cache.bytes() / page_count;
  const Buffer<std::byte> memory(device, page_bytes + params.cache.bytes());
  const std::span<std::byte> cache = memory.span().subspan(page_bytes);
  const Buffer<float> scales(device, heads.scales), sinks(device, heads.sinks);
  earlier.Run(device, params.cache, cache, scales);
  const Buffer<Bf16> q(device, queries), y(device, queries.size());
  const Buffer<AttentionRow> rows(device, layout);
  const Buffer<int32_t> pages(device, entries), ends(device, last_seen);
  current.Run(device, params.cache, cache, scales);
  Must(device.Execute(Must(AttentionSpec::Create(params)),
                      {q, cache, rows, pages, y, scales, sinks, ends}));

  const std::vector<Bf16> all = y.Read();
  const std::vector<std::byte> stored = memory.Read();
  EXPECT_TRUE(IsPoison(std::span(stored).first(page_bytes))) << "page -1 was written";
  std::vector<std::vector<Bf16>> outputs(chunks.size());
  for (int row = 0; row < params.rows; ++row) {
    Extend(outputs[row], all, layout[row].first_token, layout[row].tokens, width);
    if (row < decode_rows) {
      const auto room = std::span(all).subspan(row * heads.width * width, heads.width * width);
      EXPECT_TRUE(IsPoison(std::as_bytes(room.subspan(layout[row].tokens * width))))
          << "the padding of row " << row << " was written";
    }
  }
  return outputs;
}

reference::Values ExpectedAttention(const AttentionHeads& heads, const Chunk& chunk,
                                    std::span<const int> queries) {
  if (chunk.sequence == nullptr) return {};
  const size_t width = QueryWidth(heads);
  const size_t seen = (chunk.first_position + chunk.tokens) * KvWidth(heads);
  const size_t first = chunk.first_position - chunk.sequence->first_query;
  return reference::Attention(
      ParamsOf(heads), std::span(chunk.sequence->q).subspan(first * width, chunk.tokens * width),
      std::span(chunk.sequence->k).first(seen), std::span(chunk.sequence->v).first(seen),
      heads.scales, queries, heads.sinks);
}

}  // namespace nibble::test
