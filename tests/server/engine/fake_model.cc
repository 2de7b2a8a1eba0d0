#include "tests/server/engine/fake_model.h"

#include <algorithm>

#include "base/check.h"
#include "base/math.h"
#include "server/grammar/constraint.h"
#include "tests/server/engine/fake_tower.h"

namespace nibble::test {
namespace {

bool Contains(const std::vector<TokenId>& tokens, TokenId token) {
  return std::ranges::find(tokens, token) != tokens.end();
}

bool Same(const ScoredToken& a, const ScoredToken& b) {
  return a.token == b.token && a.logprob == b.logprob &&
         std::ranges::equal(a.top, b.top, [](TokenScore x, TokenScore y) {
           return x.token == y.token && x.logprob == y.logprob;
         });
}

bool StartsWith(const std::vector<ScoredToken>& whole, const std::vector<ScoredToken>& part) {
  return part.size() <= whole.size() && std::equal(part.begin(), part.end(), whole.begin(), Same);
}

// The share of a slot in the choice of a token: only what would matter to a real sampler.
uint64_t HashOfSlot(const SlotReset& slot, int position) {
  const SamplingSettings& settings = slot.sampling;
  uint64_t hash = 0;
  if (settings.temperature >= kMinTemperature) hash += RandomWord(Mix(settings.seed), position);
  for (const auto& [token, bias] : slot.logit_bias) hash += RandomWord(1, token);
  if (settings.repetition_penalty != 1) {
    for (TokenId token : slot.prompt) hash += RandomWord(2, token);
  }
  if (settings.repetition_penalty != 1 || settings.presence_penalty != 0 ||
      settings.frequency_penalty != 0) {
    for (TokenId token : slot.output) hash += RandomWord(3, token);
  }
  return hash;
}

}  // namespace

void Completion::Append(const RequestUpdate& update) {
  prompt_scores.insert(prompt_scores.end(), update.prompt_scores.begin(),
                       update.prompt_scores.end());
  tokens.insert(tokens.end(), update.tokens.begin(), update.tokens.end());
  finish = update.finish;
}

std::vector<TokenId> Completion::token_ids() const {
  std::vector<TokenId> ids;
  for (const ScoredToken& scored : tokens) ids.push_back(scored.token);
  return ids;
}

bool Completion::IsPrefixOf(const Completion& whole) const {
  return StartsWith(whole.prompt_scores, prompt_scores) && StartsWith(whole.tokens, tokens);
}

bool Completion::operator==(const Completion& other) const {
  return finish == other.finish && IsPrefixOf(other) && other.IsPrefixOf(*this);
}

uint64_t FakeModel::Cell(Context before, TokenId token, bool decoded) const {
  return RandomWord(before, token) + (forms_differ_ && decoded);
}

FakeModel::Context FakeModel::Extend(Context before, uint64_t cell) { return Mix(before + cell); }

TokenId FakeModel::Sample(Context context, int position, int prompt_length, SlotReset& slot,
                          RowMask mask) const {
  TokenId token = Mix(context + HashOfSlot(slot, position)) % vocabulary_size_;
  if (const auto found = scripted_.find(context); found != scripted_.end()) {
    token = found->second;
  } else if (const size_t index = position - prompt_length; index < common_script_.size()) {
    token = common_script_[index];
  }
  const auto is_banned = [&] {
    return (position < slot.first_stop_position && Contains(slot.stop_tokens, token)) ||
           (position == slot.first_output_position && Contains(slot.banned_first_tokens, token)) ||
           Contains(slot.banned_tokens, token);
  };
  for (int tried = 0; tried < vocabulary_size_ && is_banned(); ++tried) {
    token = (token + 1) % vocabulary_size_;
  }
  while (!mask.empty() && !MaskAllows(mask.data(), token)) token = (token + 1) % vocabulary_size_;
  slot.output.push_back(token);
  return token;
}

ScoredToken FakeModel::Score(Context context, TokenId token, int top_logprobs) const {
  // The tokens rank in a circle that starts at the one a plain greedy request gets.
  const TokenId best = Mix(context) % vocabulary_size_;
  const float best_logprob = -0x1p-20f * static_cast<float>(1 + (context >> 44));
  const auto logprob = [&](int rank) { return best_logprob - 0.125f * static_cast<float>(rank); };
  ScoredToken scored{token, logprob((token - best + vocabulary_size_) % vocabulary_size_)};
  for (int rank = 0; rank < top_logprobs; ++rank) {
    scored.top.push_back({(best + rank) % vocabulary_size_, logprob(rank)});
  }
  return scored;
}

void FakeModel::Script(const std::vector<TokenId>& prompt, const std::vector<TokenId>& output) {
  if (prompt.empty()) {
    common_script_ = output;
    return;
  }
  Context context = 0;
  for (TokenId token : prompt) context = Extend(context, Cell(context, token, false));
  for (TokenId token : output) {
    scripted_[context] = token;
    context = Extend(context, Cell(context, token, true));
  }
}

Completion FakeModel::Complete(const TokenRequest& request, int max_context) const {
  Completion completion;
  const int prompt_length = request.prompt.size();
  Context context = 0;
  for (int position = 0; position < prompt_length; ++position) {
    const TokenId token = request.prompt[position];
    if (request.prompt_logprobs && position > 0) {
      completion.prompt_scores.push_back(Score(context, token, request.top_logprobs));
    }
    context = Extend(context, Cell(context, ExpectedInput(request, position, token), false));
  }

  SlotReset slot{.sampling = request.sampling,
                 .logit_bias = request.logit_bias,
                 .stop_tokens = request.stop_tokens,
                 .first_stop_position = prompt_length + std::min(request.min_tokens, max_context),
                 .prompt = request.prompt,
                 .banned_tokens = request.banned_tokens,
                 .banned_first_tokens = request.banned_first_tokens,
                 .first_output_position = prompt_length};
  for (TokenId token : request.eos_tokens) slot.stop_tokens.push_back(token);
  const int end = prompt_length + std::min(request.max_tokens, max_context - prompt_length);
  const auto matcher = request.constraint ? request.constraint->NewMatcher() : nullptr;
  for (int position = prompt_length; position < end && !completion.finish; ++position) {
    if (matcher && position > prompt_length) NIBBLE_CHECK(matcher->Accept(slot.output.back()).ok());
    const TokenMask mask = matcher ? matcher->NextMask().value() : TokenMask();
    const TokenId token = Sample(context, position, prompt_length, slot, mask);
    completion.tokens.push_back(request.logprobs ? Score(context, token, request.top_logprobs)
                                                 : ScoredToken{token});
    context = Extend(context, Cell(context, ExpectedInput(request, position, token), true));
    if (Contains(request.stop_tokens, token)) completion.finish = FinishReason::kStopToken;
    if (!request.ignore_eos && Contains(request.eos_tokens, token)) {
      completion.finish = FinishReason::kEos;
    }
  }
  completion.finish = completion.finish.value_or(FinishReason::kLength);
  return completion;
}

}  // namespace nibble::test
