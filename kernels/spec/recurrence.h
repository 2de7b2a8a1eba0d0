// Gated DeltaNet: a recurrence over a state of fixed size, in place of attention over a cache.
// All spans are device memory.
#pragma once

#include <cmath>
#include <cstddef>
#include <cstdint>
#include <span>

#include "base/float16.h"
#include "base/host_device.h"
#include "kernels/spec/validated.h"

namespace nibble {

// The inputs that the convolution sees: a token's own, and those of the three before it.
inline constexpr int kConvolutionWidth = 4;
// The prefill form takes the positions between two multiples of this together.
inline constexpr int kRecurrenceChunk = 16;
// Added to the sum of a query's or a key's squares.
inline constexpr float kUnitLengthEps = 1e-6F;

// The logarithm of the factor by which a token shrinks a head's matrix. It stops where the factor
// is 0 in any case, so that differences between sums of a chunk's keep their precision. NaN
// stays NaN.
NIBBLE_HD float LogDecay(float decay, float decay_bias, float decay_log) {
  const float x = decay + decay_bias;
  const float log_decay = -expf(decay_log) * (fmaxf(x, 0) + log1pf(expf(-fabsf(x))));
  return log_decay < -80 ? -80 : log_decay;
}

// The heads of a layer, and the cells that its state takes. First each value head has a cell for
// its matrix, fp32 [value][key]. The other cells hold a tail for each value head, as many as fit
// whole: in bf16, the last three inputs of its query, key and value, [3][3][dim] with the oldest
// first, and then its last output.
struct RecurrentHeads {
  int key_heads;    // Also of queries. Each serves consecutive value heads.
  int value_heads;  // A multiple of key_heads.
  int dim;          // Of every head.

  static constexpr char kDims[] = "16, 32, 64 or 128";
  bool has_usable_dim() const { return dim == 16 || dim == 32 || dim == 64 || dim == 128; }
  absl::Status Validate() const;

  NIBBLE_HD int channels() const { return (2 * key_heads + value_heads) * dim; }
  NIBBLE_HD int value_width() const { return value_heads * dim; }
  // The first channel of a value head's query (part 0), key (1) or value (2).
  NIBBLE_HD int FirstChannel(int head, int part) const {
    return (part * key_heads + (part == 2 ? head : head / (value_heads / key_heads))) * dim;
  }

  NIBBLE_HD int cell_bytes() const { return dim * dim * static_cast<int>(sizeof(float)); }
  NIBBLE_HD int history_elements() const { return 3 * (kConvolutionWidth - 1) * dim; }
  NIBBLE_HD int tail_elements() const { return history_elements() + dim; }
  NIBBLE_HD int tails_in_cell() const { return 2 * dim * dim / tail_elements(); }
  NIBBLE_HD int cells() const {
    return value_heads + (value_heads + tails_in_cell() - 1) / tails_in_cell();
  }
};

// The memory that holds states: `slabs` slabs, of `pages` pieces each. A page is the same piece of
// every slab. A state is a table of pages, whose pieces its cells fill in order, as many as fit
// whole in each.
struct StatePool {
  int slabs, pages;
  int piece_bytes;  // A multiple of 16, and room for at least a cell.

  NIBBLE_HD size_t bytes() const { return static_cast<size_t>(slabs) * pages * piece_bytes; }
  NIBBLE_HD size_t Offset(const int32_t* table, int cell, int cell_bytes) const {
    const int in_piece = piece_bytes / cell_bytes, piece = cell / in_piece;
    return (static_cast<size_t>(piece % slabs) * pages + table[piece / slabs]) * piece_bytes +
           static_cast<size_t>(cell % in_piece) * cell_bytes;
  }
};

// The consecutive tokens of one sequence in a step. Its three states are given by where their
// tables start in `pages`. No state that one row writes is read or written by another.
struct alignas(16) RecurrentRow {
  static constexpr int32_t kNoState = -1;

  int32_t first_token;  // Index into the step's tokens.
  int32_t tokens;       // 0 marks a padding row, which reads and writes nothing.
  int32_t first_position;
  int32_t from;      // The state before its tokens, or kNoState for zeros.
  int32_t to;        // Gets the state after them. It may be `from`.
  int32_t snapshot;  // Unless kNoState, it gets the state after the first `snapshot_tokens`.
  // From 1 to `tokens`. In the prefill form the position after them is a multiple of
  // kRecurrenceChunk.
  int32_t snapshot_tokens;
  // If not 0, `from` has already taken the row's one token. The row gives the same output again,
  // and writes no state.
  int32_t repeats;
};

// For each token, and each value head with its matrix S:
//
//   q, k, v = silu(the sum over i of convolution[i] * qkv[position - 3 + i]), channel by channel
//   q = unit(q) / sqrt(dim) and k = unit(k), where unit(x) = x * rsqrt(sum(x^2) + kUnitLengthEps)
//   S = S * exp(-exp(decay_log) * softplus(decay + decay_bias))
//   S = S + outer(sigmoid(strength) * (v - S k), k)
//   y = RmsNorm(S q) * silu(gate)
struct RecurrenceParams {
  using Buffers = struct RecurrenceBuffers;
  static constexpr char kName[] = "recurrence";

  int tokens;
  int rows;
  // The first rows. They take the decode form, token by token, however many they have. The others
  // take the prefill form, in which a device may round the operands of products to bf16. Its bits
  // depend on no cut between rows that is at a multiple of kRecurrenceChunk.
  int decode_rows;
  int page_entries;  // The size of `pages`, of which the rows may use any part.
  RecurrentHeads heads;
  StatePool pool;
  int first_cell;  // The layer's, within a state.
  float eps;
  // Elements from one token to the next, which lets inputs be parts of one projection's output. The
  // first two are multiples of 8.
  int qkv_pitch, gate_pitch, decay_pitch, strength_pitch;
  // The rows, the tables and the states that they start from were written before the last copy in
  // the queue, so a device may read them early.
  bool follows_upload = false;

  absl::Status Validate() const;
  size_t output_elements() const;

  // Where in the pool a head's matrix and tail are, in the state with this table.
  NIBBLE_HD size_t MatrixOffset(const int32_t* table, int head) const {
    return pool.Offset(table, first_cell + head, heads.cell_bytes());
  }
  NIBBLE_HD size_t TailOffset(const int32_t* table, int head) const {
    const int cell = first_cell + heads.value_heads + head / heads.tails_in_cell();
    return pool.Offset(table, cell, heads.cell_bytes()) +
           sizeof(Bf16) * (head % heads.tails_in_cell()) * heads.tail_elements();
  }
};
using RecurrenceSpec = Validated<RecurrenceParams>;
// Each of the first four ends with its last token's elements. qkv, gate, the weights, the pool and
// y start at a multiple of 16 bytes.
struct RecurrenceBuffers {
  std::span<const Bf16> qkv;                     // [tokens][channels]: queries, keys, values
  std::span<const Bf16> gate;                    // [tokens][value_heads][dim]
  std::span<const Bf16> decay, strength;         // [tokens][value_heads]
  std::span<const float> convolution;            // [channels][kConvolutionWidth]
  std::span<const float> decay_log, decay_bias;  // [value_heads]
  std::span<const float> norm_weight;            // [dim]
  std::span<const RecurrentRow> rows;
  std::span<const int32_t> pages;
  std::span<std::byte> pool;
  std::span<Bf16> y;  // [tokens][value_heads][dim]

  absl::Status Check(const RecurrenceParams& params) const;
};

}  // namespace nibble
