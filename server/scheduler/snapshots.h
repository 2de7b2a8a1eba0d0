// Where recurrent states are saved for the prefix cache: see "Snapshots" in docs/scheduling.md. A
// snapshot is a bundle of the pool, at a multiple of Capacity::ResumeTokens. In these functions
// keys[i] stands for a sequence's first (i + 1) * page_tokens tokens.
#pragma once

#include <climits>
#include <cstdint>
#include <span>

#include "backend/capacity.h"
#include "server/scheduler/page_pool.h"

namespace nibble {

// The key of the state after `position` tokens.
PrefixKey SnapshotKey(const Capacity& capacity, std::span<const PrefixKey> keys, int position);
// The last position up to `end` of which the pool has a snapshot, or 0.
int LastSnapshot(const Capacity& capacity, const PagePool& pool, std::span<const PrefixKey> keys,
                 int end);

// The positions at which one run of a sequence wants snapshots. By default there are none.
struct SnapshotPlaces {
  // A snapshot is worth taking only if it saves this many tokens of prefill, or as many as its
  // pages could hold as keys and values if those are fewer.
  static constexpr int kLeastGain = 256;
  // A turn may compute this many tokens of the last one again, so a prompt of up to this length can
  // do without a snapshot.
  static constexpr int kShortPrompt = 512;
  // The next turn may not repeat a prompt's last tokens, which hold the template's opening of the
  // answer.
  static constexpr int kOpeningTokens = 16;
  // Progress snapshots are this many times the least gain apart.
  static constexpr int kSpacingGains = 4;

  // Chooses the places for a sequence that resumes at position `hit`, although the cache had its
  // keys and values as far as `shared`.
  static SnapshotPlaces Choose(const Capacity& capacity, int prompt_length, int hit, int shared);

  // The most tokens of a row that starts at `position`. A row writes at most one snapshot, so one
  // that passes `fork` must end before `turn`.
  int MostTokens(int position) const {
    return fork > 0 && turn > 0 && position <= fork ? turn - position : INT_MAX;
  }

  // Whether a sequence of that many tokens should not have to start over after a preemption.
  bool IsLong(int64_t tokens) const { return spacing > 0 && tokens >= spacing; }

  int hit = 0;
  int fork = 0;  // Where the prompt parts from an earlier one, or 0.
  int turn = 0;  // From where the conversation's next turn will resume, or 0. It is after `fork`.
  bool turn_is_spare = false;  // Whether that snapshot saves so little that it may evict nothing.
  int opening = 0;             // The next turn may differ after this position.
  int spacing = 0;             // The tokens between snapshots of progress, or 0 for none.
};

}  // namespace nibble
