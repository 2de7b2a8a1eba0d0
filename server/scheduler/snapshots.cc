#include "server/scheduler/snapshots.h"

#include <algorithm>
#include <cstdint>

namespace nibble {

// A snapshot's key differs from its page's in the last byte. The cache groups' keys differ in the
// first bytes, so none can collide.
PrefixKey SnapshotKey(const Capacity& capacity, std::span<const PrefixKey> keys, int position) {
  PrefixKey key = keys[position / capacity.page_tokens - 1];
  key.back() ^= 1;
  return key;
}

int LastSnapshot(const Capacity& capacity, const PagePool& pool, std::span<const PrefixKey> keys,
                 int end) {
  const int step = capacity.ResumeTokens();
  int position = end - end % step;
  while (position > 0 && !pool.Find(SnapshotKey(capacity, keys, position))) position -= step;
  return position;
}

SnapshotPlaces SnapshotPlaces::Choose(const Capacity& capacity, int prompt_length, int hit,
                                      int shared) {
  const int step = capacity.ResumeTokens();
  const int64_t pages_of_step = capacity.PagesOfTokens(step) - capacity.state_pages;
  const int64_t state_tokens = int64_t{capacity.state_pages} * step / pages_of_step;
  const auto gain = static_cast<int>(std::clamp<int64_t>(state_tokens, 1, kLeastGain));
  const int settled = std::max(prompt_length - std::min(kOpeningTokens, step), 0);

  SnapshotPlaces places{
      .hit = hit, .opening = settled - settled % step, .spacing = kSpacingGains * gain};
  if (const int fork = std::min(shared, places.opening); fork - hit >= gain) places.fork = fork;
  if (places.opening - std::max(hit, places.fork) >= gain) places.turn = places.opening;
  places.turn_is_spare = prompt_length <= kShortPrompt && 2 * prompt_length <= state_tokens;
  return places;
}

}  // namespace nibble
