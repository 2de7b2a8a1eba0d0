#include "server/scheduler/sequence.h"

#include <algorithm>

#include "base/check.h"

namespace nibble {
namespace {

bool Contains(const std::vector<TokenId>& tokens, TokenId token) {
  return std::ranges::find(tokens, token) != tokens.end();
}

// Returns the position up to which the prompt is scored. The prompt's last position is left out,
// because no known token follows it.
int ScoredEnd(const Sequence& sequence) {
  return sequence.request.prompt_logprobs ? sequence.prompt_length - 1 : 0;
}

}  // namespace

Sequence::Sequence(TokenRequest given, int64_t arrival_index, int sequence_limit)
    : request(std::move(given)),
      arrival(arrival_index),
      tokens(std::move(request.prompt)),
      keys(std::move(request.prefix_keys)),
      prompt_length(tokens.size()),
      max_length(prompt_length + std::min(request.max_tokens, sequence_limit - prompt_length)) {}

std::span<const PrefixKey> Sequence::ReusableKeys(int page_tokens) const {
  if (keys.empty()) return {};
  // Logits are not cached, so the last token and each position to be scored must be computed.
  const int reusable = scored < ScoredEnd(*this) ? scored : std::ssize(tokens) - 1;
  return std::span(keys).subspan(1, std::min<size_t>(reusable / page_tokens, keys.size() - 1));
}

std::span<const PrefixKey> Sequence::KeysUpTo(int end, const Capacity& capacity) {
  const int page_tokens = capacity.page_tokens;
  if (keys.empty()) return {};
  while (std::ssize(keys) * page_tokens <= end) {
    const auto page = std::span(tokens).subspan((keys.size() - 1) * page_tokens, page_tokens);
    // The prompt's keys came with the request, so this page holds generated tokens.
    const auto images =
        ImagesOfPage(request.images, static_cast<int>(keys.size()) - 1, page_tokens);
    keys.push_back(capacity.deterministic
                       ? GeneratedPageKey(keys.back(), page, prompt_length, images)
                       : NextPrefixKey(keys.back(), page, images));
  }
  return std::span(keys).subspan(1);
}

Chunk Sequence::Rest(int position) const {
  return {position, static_cast<int>(tokens.size()) - position, scored, ScoredEnd(*this)};
}

std::span<const PromptImage> Sequence::ImagesFrom(int position) const {
  const std::vector<PromptImage>& images = request.images;
  return {std::ranges::upper_bound(images, position, {}, &PromptImage::end), images.end()};
}

SlotReset Sequence::MakeReset() const {
  SlotReset reset{.slot = slot, .sampling = request.sampling, .logit_bias = request.logit_bias};
  // Settings that have no effect are left out, which lets the device skip the slot's per-token
  // state.
  if (std::ssize(tokens) - prompt_length < request.min_tokens) {
    reset.stop_tokens = request.stop_tokens;
    for (TokenId token : request.eos_tokens) reset.stop_tokens.push_back(token);
    reset.first_stop_position =
        prompt_length + std::min(request.min_tokens, max_length - prompt_length);
  }
  if (!request.constraint) {  // Otherwise the masks hold the bans.
    reset.banned_tokens = request.banned_tokens;
    reset.banned_first_tokens = request.banned_first_tokens;
    reset.first_output_position = prompt_length;
  }
  if (request.sampling.has_penalties()) {
    reset.prompt.assign(tokens.begin(), tokens.begin() + prompt_length);
    reset.output.assign(tokens.begin() + prompt_length, tokens.end());
  }
  return reset;
}

void Sequence::PlanRow(int count, StepRow& row) {
  const int end = planned + count;
  row.slot = slot;
  row.position = planned;
  row.prompt_length = prompt_length;
  row.adapter = request.adapter;
  if (end <= std::ssize(tokens)) {
    row.tokens.assign(tokens.begin() + planned, tokens.begin() + end);
  } else {
    row.tokens.assign(1, kLastSampled);
  }
  row.drafts = 0;
  row.slack = slack;
  row.next_token = end < std::ssize(tokens) ? tokens[end] : 0;
  pages.CopyTables(planned, row.latest_end(), row.page_tables);

  row.first_scored = 0;
  row.targets.clear();
  if (const int scored_end = std::min(end, ScoredEnd(*this)); scored < scored_end) {
    row.first_scored = scored - planned;
    row.targets.assign(tokens.begin() + scored + 1, tokens.begin() + scored_end + 1);
    scored = scored_end;
  }

  planned = end;
  row.sample = decoding() && end < max_length;
  row.score_sample = row.sample && request.logprobs;
  row.masked = row.sample && mask_task != nullptr;
  row.top_logprobs = row.score_sample || !row.targets.empty() ? request.top_logprobs : 0;
  last_row_planned = decoding() && end + 1 >= max_length;
  ++rows_in_flight;
}

// A snapshot needs an exact position, and the tokens of its key. So rows stop at the next one's
// place, and the row that begins there has no slack.
int Sequence::FarthestEnd(int position) const {
  return std::min(max_length - 1, state.NextSnapshot(position + 1));
}

void Sequence::AddDrafts(int drafts, StepRow& row) {
  row.drafts = drafts;
  slack += drafts;
  pages.CopyTables(row.position, row.latest_end(), row.page_tables);
}

// The order of release is the order of eviction. Evict a snapshot after the pages that follow it
// and before the pages that precede it, because a hit needs all earlier pages.
void Sequence::Release(PagePool& pool) {
  for (const SequenceState::Snapshot& snapshot : state.kept()) {
    if (snapshot.position == 0) continue;
    pages.ReleaseAfter(std::max(snapshot.position, state.turn_position()), pool);
    pool.Refresh(snapshot.key);
  }
  pages.Release(pool);
  state.Release(pool);
}

RequestUpdate Sequence::Accept(RowResult result, int row_end, int drafts) {
  --rows_in_flight;
  slack -= drafts;
  RequestUpdate update{.id = request.id,
                       .prompt_scores = std::move(result.targets),
                       .tokens = std::move(result.sampled),
                       .cached_tokens = cached_tokens,
                       .scheduled_at = *scheduled_at};
  NIBBLE_CHECK(std::ssize(update.tokens) <= 1 + drafts);
  NIBBLE_CHECK(update.tokens.empty() || row_end == std::ssize(tokens));
  int kept = 0;
  while (kept < std::ssize(update.tokens) && !update.finish) {
    const TokenId token = update.tokens[kept++].token;
    tokens.push_back(token);
    if (!request.ignore_eos && Contains(request.eos_tokens, token)) {
      update.finish = FinishReason::kEos;
    } else if (Contains(request.stop_tokens, token)) {
      update.finish = FinishReason::kStopToken;
    }
  }
  update.tokens.resize(kept);

  last_accepted = std::max(kept - 1, 0);
  if (last_accepted > 0) {
    planned += last_accepted;
    state.Shift(last_accepted);
    last_row_planned = planned + 1 >= max_length;
  }
  if (!update.finish && last_row_planned && rows_in_flight == 0) {
    update.finish = FinishReason::kLength;
  }
  return update;
}

}  // namespace nibble
