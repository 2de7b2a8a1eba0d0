// The bookkeeping of speculative decoding, which must happen on the device because the host plans a
// step before it knows how many drafts the last one accepted. All spans are device memory.
//
// These kernels only move integers. Each is defined by a function for one work item, which both
// devices call.
#pragma once

#include <cstddef>
#include <cstdint>
#include <span>

#include "kernels/spec/attention.h"
#include "kernels/spec/sampling.h"

namespace nibble {

// A decode row, as the host planned it.
struct PlannedRow {
  int32_t slot;      // -1 marks a padding row.
  int32_t position;  // The position of its first token, without slack.
  int32_t slack;     // It begins later by the drafts that its slot last accepted, up to this many.
  int32_t first_sample;     // Its first SampleRow, or -1 if it samples nothing.
  int32_t rope_offset = 0;  // Its tokens' RoPE positions are this far from those in the cache.
};

// The inputs of a drafter that makes its drafts one after the other. Pass j has one token of each
// row, and is padding for a row that has no more than j drafts.
struct DraftPasses {
  std::span<int32_t> ids;        // [passes][rows]: -1 - the index of token j among the step's
  std::span<int32_t> positions;  // [passes][rows]
  // [passes][groups][rows]. Pass 0 stores nothing, since the cache has its position already.
  std::span<int32_t> places;
  std::span<AttentionRow> rows;  // [passes][groups][rows]
  // [passes][rows]: the step's own sample at the position of that draft, without its mask.
  std::span<SampleRow> samples;
};

// Moves a step's decode rows to their true positions, replaces their first ids with the tokens that
// those stand for, and writes the DraftPasses. Running it again changes nothing.
//
// No later kernel starts until this one has ended, so all that it writes is readable early.
struct PlaceRowsParams {
  using Buffers = struct PlaceRowsBuffers;
  static constexpr char kName[] = "place rows";

  int tokens, rows;  // Of the whole step.
  int decode_rows, width;
  int groups, page_tokens;
  int slots;
  // The draft passes: 0, or width - 1. If a row's first token is at position p, pass j is at
  // p - 1 + j * pass_advance.
  int passes = 0, pass_advance = 1;

  absl::Status Validate() const;
  NIBBLE_HD int items() const { return decode_rows * width; }
};
struct PlaceRowsBuffers {
  std::span<const PlannedRow> planned;  // [decode_rows]
  std::span<const int32_t> recent;      // [slots], as EmbeddingBuffers::recent
  std::span<const int32_t> accepted;    // [slots]
  std::span<const int32_t> pages;
  std::span<int32_t> ids, positions;  // [tokens]
  std::span<int32_t> places;          // [groups][tokens]
  std::span<AttentionRow> rows;       // [groups][rows]
  std::span<SampleRow> samples;
  DraftPasses draft;

  absl::Status Check(const PlaceRowsParams& params) const;
};

// Places token `item % width` of a row, and writes the row's draft pass of the same number.
NIBBLE_HD void PlaceToken(const PlaceRowsParams& p, const PlaceRowsBuffers& b, int item) {
  const int row = item / p.width, j = item % p.width;
  const PlannedRow planned = b.planned.data()[row];
  const int tokens = b.rows.data()[row].tokens;
  const int accepted = planned.slack > 0 ? b.accepted.data()[planned.slot] : 0;
  const int first = planned.position + (accepted < planned.slack ? accepted : planned.slack);
  const bool drafts = j + 1 < tokens;
  const int draft_position = drafts ? first - 1 + j * p.pass_advance : 0;

  for (int group = 0; group < p.groups; ++group) {
    AttentionRow& attention = b.rows.data()[group * p.rows + row];
    const int first_page = attention.first_page;
    const auto place_of = [&](int position) {
      return b.pages.data()[first_page + position / p.page_tokens] * p.page_tokens +
             position % p.page_tokens;
    };
    if (j == 0) attention.first_position = first;
    if (j < tokens) b.places.data()[group * p.tokens + item] = place_of(first + j);
    if (j >= p.passes) continue;
    const int entry = (j * p.groups + group) * p.decode_rows + row;
    b.draft.rows.data()[entry] = {row, drafts, draft_position, first_page};
    b.draft.places.data()[entry] =
        draft_position >= first && drafts ? place_of(draft_position) : -1;
  }

  SampleRow sample{.slot = -1};
  if (j < tokens) {
    b.positions.data()[item] = first + j + planned.rope_offset;
    int32_t& id = b.ids.data()[item];
    if (j == 0 && id < 0) id = b.recent.data()[-1 - id];
    if (planned.first_sample >= 0) {
      sample = b.samples.data()[planned.first_sample + j];
      sample.position = first + j + 1;
      if (sample.position >= sample.first_stop_position) sample.banned_marks &= ~TokenState::kStop;
      b.samples.data()[planned.first_sample + j] = sample;
    }
  }
  if (j >= p.passes) return;
  const int entry = j * p.decode_rows + row;
  sample.slot = drafts ? planned.slot : -1;
  sample.mask = -1;
  b.draft.ids.data()[entry] = -1 - item;
  b.draft.positions.data()[entry] = drafts ? draft_position + planned.rope_offset : 0;
  b.draft.samples.data()[entry] = sample;
}

// Decides how many of each row's samples to keep: the first, and then each that follows a draft
// which equals the sample before it. It stops at a sample that was skipped, or that failed and is
// not the first. The slot counts the kept tokens, and remembers the last for its next row.
struct AcceptParams {
  using Buffers = struct AcceptBuffers;
  static constexpr char kName[] = "accept";

  int rows, width;
  int slots, vocabulary;
  // If not 0, drafts are not compared, and a row keeps this many tokens on average if it has them.
  float forced_tokens = 0;

  absl::Status Validate() const;
};
struct AcceptBuffers {
  std::span<const SampleRow> samples;  // [rows][width]. No two rows share a slot.
  std::span<const int32_t> tokens;     // [rows][width]: what was sampled
  std::span<const int32_t> ids;        // [rows][width]: the rows' inputs. Empty if the width is 1.
  std::span<const int32_t> sources;    // [rows][width], or empty: as HeadSlice::sources
  std::span<TokenState> states;        // [slots][vocabulary]
  // [slots]: the last token. After a failed sample it is 0, so that a step that is already queued
  // reads a valid token.
  std::span<int32_t> recent;
  std::span<int32_t> accepted;  // [slots]: the drafts that were accepted
  std::span<int32_t> kept;      // [rows]: 0 for a row that was skipped
  // [rows]: the step's token from whose logits the last kept one was sampled, or -1.
  std::span<int32_t> last_sources;

  absl::Status Check(const AcceptParams& params) const;
};

// The tokens that a row at this position is forced to keep: one of the two whole numbers around the
// mean.
NIBBLE_HD int ForcedTokens(float mean, int slot, int position) {
  const auto word = static_cast<uint32_t>(RandomWord(Mix(slot), position) >> 48);
  return static_cast<int>(mean + static_cast<float>(word) * 0x1p-16f);
}

NIBBLE_HD void AcceptRow(const AcceptParams& p, const AcceptBuffers& b, int row) {
  const int first = row * p.width;
  const SampleRow* samples = b.samples.data() + first;
  const int32_t* tokens = b.tokens.data() + first;
  const int slot = samples[0].slot;
  if (slot < 0) {
    b.kept.data()[row] = 0;
    b.last_sources.data()[row] = -1;
    return;
  }
  const int forced = ForcedTokens(p.forced_tokens, slot, samples[0].position);
  int kept = 1;
  for (; kept < p.width && samples[kept].slot >= 0 && tokens[0] >= 0 && tokens[kept] >= 0; ++kept) {
    if (p.forced_tokens > 0 ? kept >= forced : tokens[kept - 1] != b.ids.data()[first + kept])
      break;
  }
  const int last = first + kept - 1;
  b.kept.data()[row] = kept;
  b.last_sources.data()[row] = b.sources.empty() ? last : b.sources.data()[last];
  b.accepted.data()[slot] = kept - 1;
  b.recent.data()[slot] = tokens[0] < 0 ? 0 : tokens[kept - 1];
  if (!samples[0].use_state || tokens[0] < 0) return;
  TokenState* states = b.states.data() + static_cast<size_t>(slot) * p.vocabulary;
  for (int i = 0; i < kept; ++i) ++states[tokens[i]].marks;
}

}  // namespace nibble
