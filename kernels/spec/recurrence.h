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

// The causal convolution sees a token's own input, and those of the three tokens before it.
inline constexpr int kConvolutionWidth = 4;
// The prefill form works on chunks of this many tokens, which are aligned to absolute positions.
inline constexpr int kRecurrenceChunk = 16;
// The L2 normalization of a query or a key adds this to its sum of squares.
inline constexpr float kUnitLengthEps = 1e-6F;

// The logarithm of the factor by which a token decays a head's matrix. It is clamped at -80, where
// the factor is as good as 0, because the prefill form subtracts running sums of these and a huge
// term would destroy their precision. NaN stays NaN.
NIBBLE_HD float LogDecay(float decay, float decay_bias, float decay_log) {
  const float x = decay + decay_bias;
  const float log_decay = -expf(decay_log) * (fmaxf(x, 0) + log1pf(expf(-fabsf(x))));
  return log_decay < -80 ? -80 : log_decay;
}

// The heads of a layer, and the layout of its state. A state is made of cells of dim * dim floats:
//
//   cell:    0          1         ...   value_heads            ...
//          [ matrix 0 | matrix 1 | ... | tail 0, tail 1, ... | more tails ]
//
// Each value head has a matrix, in fp32 as [value][key], and a "tail" in bf16. The tail holds the
// convolution's history and then the head's last output, [dim]. The history is the last three
// inputs of the head's query, key and value, as [3][3][dim] with the oldest first. No tail
// straddles cells.
struct RecurrentHeads {
  int key_heads;    // There are as many query heads. Each serves consecutive value heads.
  int value_heads;  // A multiple of key_heads.
  int dim;          // The size of every query, key and value head.

  static constexpr char kDims[] = "16, 32, 64 or 128";
  bool has_usable_dim() const { return dim == 16 || dim == 32 || dim == 64 || dim == 128; }
  absl::Status Validate() const;

  NIBBLE_HD int channels() const { return (2 * key_heads + value_heads) * dim; }
  NIBBLE_HD int value_width() const { return value_heads * dim; }
  // The first channel of a value head's query (part 0), key (1) or value (2).
  NIBBLE_HD int FirstChannel(int head, int part) const {
    return (part * key_heads + (part == 2 ? head : head / (value_heads / key_heads))) * dim;
  }

  // A token's entry in the log of a step that verifies: its channels, and then each value head's
  // decay and each one's beta, all as they were given.
  NIBBLE_HD int log_pitch() const { return channels() + 2 * value_heads; }

  NIBBLE_HD int cell_bytes() const { return dim * dim * static_cast<int>(sizeof(float)); }
  NIBBLE_HD int history_elements() const { return 3 * (kConvolutionWidth - 1) * dim; }
  NIBBLE_HD int tail_elements() const { return history_elements() + dim; }
  NIBBLE_HD int tails_in_cell() const { return 2 * dim * dim / tail_elements(); }
  NIBBLE_HD int cells() const {
    return value_heads + (value_heads + tails_in_cell() - 1) / tails_in_cell();
  }
};

// The memory that holds states, which is the KV cache's own: [slabs][pages][slab_page_bytes]. A
// page is thus scattered, with one "slab page" in every slab. A state is a table of pages. Its
// cells fill the slab pages of its first page, then those of its second, and no cell straddles two
// of them.
struct StatePool {
  int slabs, pages;
  int slab_page_bytes;  // A multiple of 16, and room for at least a cell.

  NIBBLE_HD size_t bytes() const { return static_cast<size_t>(slabs) * pages * slab_page_bytes; }
  NIBBLE_HD size_t Offset(const int32_t* table, int cell, int cell_bytes) const {
    const int cells_in_slab_page = slab_page_bytes / cell_bytes,
              slab_page = cell / cells_in_slab_page;
    return (static_cast<size_t>(slab_page % slabs) * pages + table[slab_page / slabs]) *
               slab_page_bytes +
           static_cast<size_t>(cell % cells_in_slab_page) * cell_bytes;
  }
};

// The consecutive tokens of one sequence in a step. Its three states are given by where their
// tables start in `pages`. No state that one row writes is read or written by another.
struct alignas(16) RecurrentRow {
  static constexpr int32_t kNoState = -1;

  int32_t first_token;  // Its index among the step's tokens.
  int32_t tokens;       // 0 marks a padding row, which reads and writes nothing.
  int32_t first_position;
  int32_t from;      // The state before its tokens, or kNoState for zeros.
  int32_t to;        // It receives the state after them, and may be `from`.
  int32_t snapshot;  // Unless kNoState, it gets the state after the first `snapshot_tokens`.
  // This is from 1 to `tokens`. In the prefill form, first_position + snapshot_tokens is a multiple
  // of kRecurrenceChunk.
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
//   S = S + outer(sigmoid(beta) * (v - S k), k)
//   y = RmsNorm(S q) * silu(gate)
struct RecurrenceParams {
  using Buffers = struct RecurrenceBuffers;
  static constexpr char kName[] = "recurrence";

  int tokens;
  int rows;
  // The first decode_rows rows take the decode form, token by token, however many tokens they have.
  // The others take the prefill form, in which a device may round the operands of products to bf16.
  // Cutting a prompt into rows at multiples of kRecurrenceChunk does not change that form's bits.
  int decode_rows;
  int page_entries;  // The size of `pages`, of which the rows may use any part.
  RecurrentHeads heads;
  StatePool pool;
  int first_cell;  // Where this layer's cells start within a state.
  float eps;
  // A pitch is the number of elements from one token to the next, so that the inputs can be parts
  // of one projection's output. The first two are multiples of 8.
  int qkv_pitch, gate_pitch, decay_pitch, beta_pitch;
  // Whether no kernel since the last upload has written the rows, their page tables or the states
  // that they start from. See early_read.h.
  bool states_readable_early = false;
  // Above 1, the step verifies drafts: all rows are decode rows, and row i has up to this many
  // tokens from token i * width on. They write no state, since it is not known yet how many tokens
  // to keep. They write their inputs to the log instead, for RecurrenceCommitParams.
  int width = 1;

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
// The four inputs end with their last token's elements, and not with a whole pitch. qkv, gate, the
// weights, the pool and y start at a multiple of 16 bytes.
struct RecurrenceBuffers {
  std::span<const Bf16> qkv;                     // [tokens][channels]: queries, keys, values
  std::span<const Bf16> gate;                    // [tokens][value_heads][dim]
  std::span<const Bf16> decay, beta;             // [tokens][value_heads], before activation
  std::span<const float> convolution;            // [channels][kConvolutionWidth]
  std::span<const float> decay_log, decay_bias;  // [value_heads]
  std::span<const float> norm_weight;            // [dim]
  std::span<const RecurrentRow> rows;
  std::span<const int32_t> pages;
  std::span<std::byte> pool;
  std::span<Bf16> y;    // [tokens][value_heads][dim]
  std::span<Bf16> log;  // [tokens][log_pitch] if the width is above 1, and otherwise empty

  absl::Status Check(const RecurrenceParams& params) const;
};

// Ends a step that verifies, for all recurrent layers at once: each row's state `from` takes the
// first kept[row] tokens of the log, and goes to `to`. The arithmetic is that of the decode form,
// and so are the bits. A state's last output becomes undefined.
struct RecurrenceCommitParams {
  using Buffers = struct RecurrenceCommitBuffers;
  static constexpr char kName[] = "recurrence commit";

  int rows, width;
  int layers;  // Their cells follow each other in a state.
  int page_entries;
  RecurrentHeads heads;
  StatePool pool;

  absl::Status Validate() const;
  // The parameters with which the step ran one of the layers, as if the log had been its input.
  NIBBLE_HD RecurrenceParams Layer(int layer) const {
    const int pitch = heads.log_pitch();
    return {rows * width, rows,  rows,  page_entries, heads, pool, layer * heads.cells(), 0,
            pitch,        pitch, pitch, pitch,        false, width};
  }
};
struct RecurrenceCommitBuffers {
  std::span<const Bf16> log;                     // [layers][rows][width][log_pitch]
  std::span<const float> convolution;            // [layers][channels][kConvolutionWidth]
  std::span<const float> decay_log, decay_bias;  // [layers][value_heads]
  std::span<const RecurrentRow> rows;
  std::span<const int32_t> kept;  // [rows]
  std::span<const int32_t> pages;
  std::span<std::byte> pool;

  absl::Status Check(const RecurrenceCommitParams& params) const;
  // That layer's inputs and weights. It has no gate, norm or output.
  NIBBLE_HD RecurrenceBuffers Layer(const RecurrenceCommitParams& params, size_t layer) const {
    const RecurrentHeads& heads = params.heads;
    const size_t count = heads.value_heads, channels = heads.channels();
    const auto inputs = log.subspan(layer * params.rows * params.width * heads.log_pitch());
    return {.qkv = inputs,
            .decay = inputs.subspan(channels),
            .beta = inputs.subspan(channels + count),
            .convolution = convolution.subspan(layer * channels * kConvolutionWidth),
            .decay_log = decay_log.subspan(layer * count),
            .decay_bias = decay_bias.subspan(layer * count),
            .rows = rows,
            .pages = pages,
            .pool = pool};
  }
};

}  // namespace nibble
