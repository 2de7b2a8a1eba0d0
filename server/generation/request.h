#pragma once

#include <cstdint>
#include <map>
#include <optional>
#include <string>
#include <vector>

#include "base/sampling_fields.h"
#include "base/status.h"
#include "server/generation/chat.h"
#include "server/generation/reasoning_budget.h"
#include "server/generation/served_model.h"
#include "server/grammar/output_format.h"
#include "server/guard/caller.h"
#include "server/parse/conversation.h"
#include "server/scheduler/request.h"

namespace nibble {

// A request as any protocol delivers it, not yet checked. Fields without a comment mean what their
// namesakes in inference.proto do.
struct GenerationRequest {
  Caller caller;
  std::string request_id;
  std::string model;
  std::string prompt;
  std::vector<TokenId> token_ids;
  std::optional<Conversation> chat;
  // Whether the tokenizer adds its own, such as BOS. By default only a plain prompt gets them.
  std::optional<bool> add_special_tokens;
  // Keeps only so many of the prompt's last tokens. -1 keeps as many as leave room for the answer.
  std::optional<int> truncate_prompt_tokens;

  ToolChoice tool_choice;
  bool parallel_tool_calls = true;
  std::optional<OutputFormat> output_format;
  // How many answers, or choices, to give. The first takes `seed`, and the others derive theirs.
  int n = 1;
  bool echo = false;          // Asks for Delta::prompt_ids.
  bool stream_calls = false;  // Asks for Delta::call_pieces.

  SamplingOverrides sampling;
  std::map<TokenId, float> logit_bias;
  std::optional<uint64_t> seed;

  std::optional<int> max_tokens;
  std::optional<int> fallback_max_tokens;  // The route's own default, under the server's.
  // After so many tokens of reasoning the model must close it. -1 is no limit.
  std::optional<int> thinking_token_budget;
  int min_tokens = 0;
  std::vector<std::string> stop;
  std::vector<TokenId> stop_token_ids;
  bool ignore_eos = false;

  bool logprobs = false;
  bool logprobs_of_text = false;  // With `logprobs`, only the tokens of the text are scored.
  bool prompt_logprobs = false;
  int top_logprobs = 0;

  std::string cache_salt;
  int priority = 0;
};

// A request whose fields are in range, with every default filled in.
struct ValidRequest {
  const ServedModel* model = nullptr;  // The one that it names.
  // If either is given, `tokens.prompt` is still to be made from it.
  std::string prompt;
  std::optional<Conversation> chat;
  bool add_special_tokens = false;
  std::optional<int> max_prompt_tokens;  // A longer prompt loses its start.
  std::optional<int> thinking_token_budget;
  AnswerDemands demands;
  int n = 1;
  bool echo = false;
  bool stream_calls = false;
  bool logprobs_of_text = false;
  std::vector<std::string> stop;
  std::string cache_salt;
  TokenRequest tokens;
  // Prepare makes these. There is a budget only if the answer could reach it.
  AnswerPlan plan;
  std::optional<ReasoningBudget> reasoning_budget;
};

// Refuses a value that is out of its field's range.
absl::Status CheckSampling(const SamplingOverrides& sampling);

// Checks the fields that do not depend on the model, and makes up a request id if there is none.
absl::Status CheckOutline(GenerationRequest& request);

// Every other check that needs no tokenizing. `model` is the one that the request names. An error
// names the field, the limit and the value.
absl::StatusOr<ValidRequest> Validate(GenerationRequest request, const ServedModel& model);

// The part that takes time: renders and tokenizes the prompt, checks that it fits, makes its cache
// keys, and plans the answer. The plan's grammar is still to be compiled.
absl::Status Prepare(ValidRequest& request, bool prefix_cache);

}  // namespace nibble
