#include "server/scheduler/request.h"

#include <algorithm>

namespace nibble {

absl::Status CheckRequest(const TokenRequest& request, const Capacity& capacity,
                          int vocabulary_size) {
  const size_t length = request.prompt.size();
  if (length == 0) return Invalid("prompt is empty; it needs at least one token");
  if (const int limit = capacity.LongestSequence(); length > limit) {
    return Invalid("prompt has ", length, " tokens, but the ",
                   limit < capacity.max_context ? "KV cache" : "context", " holds ", limit);
  }
  if (const size_t keys = request.prefix_keys.size();
      keys != 0 && keys != 1 + length / capacity.page_tokens) {
    return Invalid("prefix_keys has ", keys, " keys, which were not made for this prompt");
  }
  int earliest = 0;
  for (const PromptImage& image : request.images) {
    if (image.grid.rows < 1 || image.grid.columns < 1 ||
        int64_t{image.grid.rows} * image.grid.columns > capacity.images.max_tokens ||
        image.position < earliest || image.end() > length) {
      return Invalid("the image at position ", image.position,
                     " does not fit the tower or the prompt");
    }
    earliest = image.end();
  }
  if (request.constraint && (request.min_tokens > 0 || request.ignore_eos)) {
    return Invalid(request.ignore_eos ? "ignore_eos" : "min_tokens",
                   " cannot be used with an output format");
  }

  if (request.adapter < kNoAdapter || request.adapter >= capacity.adapters) {
    return Invalid("adapter is ", request.adapter, ", but the back end has ", capacity.adapters);
  }

  const auto check_range = [](const char* field, int value, int most) {
    if (value >= 0 && value <= most) return absl::OkStatus();
    return Invalid(field, " must be from 0 to ", most, ", but is ", value);
  };
  const auto check_tokens = [&](const char* field, const std::vector<TokenId>& tokens) {
    for (TokenId token : tokens) RETURN_IF_ERROR(check_range(field, token, vocabulary_size - 1));
    return absl::OkStatus();
  };
  RETURN_IF_ERROR(check_tokens("a token of the prompt", request.prompt));
  RETURN_IF_ERROR(check_tokens("an EOS token of the model", request.eos_tokens));
  RETURN_IF_ERROR(check_tokens("a token of stop_token_ids", request.stop_tokens));
  RETURN_IF_ERROR(check_tokens("a banned token", request.banned_tokens));
  RETURN_IF_ERROR(check_tokens("a banned token", request.banned_first_tokens));
  for (const auto& [token, bias] : request.logit_bias) {
    RETURN_IF_ERROR(check_range("a token of logit_bias", token, vocabulary_size - 1));
  }
  RETURN_IF_ERROR(check_range("max_tokens", request.max_tokens, std::numeric_limits<int>::max()));
  RETURN_IF_ERROR(check_range("min_tokens", request.min_tokens, std::numeric_limits<int>::max()));
  return check_range("top_logprobs", request.top_logprobs,
                     std::min(kMaxTopLogprobs, vocabulary_size));
}

}  // namespace nibble
