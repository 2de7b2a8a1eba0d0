#include "server/generation/request.h"

#include <algorithm>
#include <charconv>
#include <cmath>
#include <iterator>
#include <string_view>

#include "absl/strings/str_format.h"
#include "server/generation/limits.h"
#include "server/generation/prompt_images.h"
#include "server/generation/random.h"
#include "server/generation/refusal.h"
#include "server/parse/messages.h"
#include "server/scheduler/prefix_key.h"
#include "server/text/decoder.h"

namespace nibble {
namespace {

template <class Number>
absl::Status Require(bool in_range, std::string_view field, const std::string& range,
                     Number value) {
  if (in_range && std::isfinite(value)) return absl::OkStatus();
  // With as many digits as it takes: StrCat would say that 1.0000001 is 1.
  char digits[32];
  const std::string exact(digits, std::to_chars(digits, std::end(digits), value).ptr);
  return Invalid(Text(field), " must be ", range, ", but is ", exact);
}

absl::Status CheckSize(std::string_view field, size_t size, int limit, const char* unit) {
  if (size <= limit) return absl::OkStatus();
  return Invalid(Text(field), " may have at most ", limit, " ", unit, ", but has ", size);
}

// `tokens` may be a lower bound, which `qualifier` then says.
absl::Status CheckPromptFits(std::string_view field, const char* qualifier, int64_t tokens,
                             int max_tokens, const ServedModel& model) {
  const int max_context = model.backend->capacity().max_context;
  if (tokens + std::min(max_tokens, 1) <= max_context) return absl::OkStatus();
  // LiteLLM, LangChain and Claude Code recognize an overflow by the first words.
  return WithCause(RefusalCause::kContextLength,
                   Invalid("prompt is too long: ", Text(field), " has ", qualifier, tokens,
                           " tokens, but the context holds ", max_context,
                           " for the prompt and the output together; shorten it"));
}

absl::StatusOr<std::optional<int>> MaxPromptTokens(std::optional<int> truncate, int max_tokens,
                                                   const ServedModel& model) {
  if (!truncate) return truncate;
  RETURN_IF_ERROR(Require(*truncate > 0 || *truncate == -1, "truncate_prompt_tokens",
                          "at least 1, or -1", *truncate));
  if (*truncate > 0) return truncate;
  const int context = model.backend->capacity().max_context;
  return std::optional(context - (max_tokens < context ? max_tokens : 1));
}

// A budget is enforced by masks, which go with neither of the fields that hold back the end.
absl::StatusOr<std::optional<int>> ResolveBudget(const GenerationRequest& request,
                                                 const RequestDefaults& defaults) {
  const bool holds_back_end = request.ignore_eos || request.min_tokens > 0;
  const std::optional<int> budget = request.thinking_token_budget;
  if (!budget) return holds_back_end ? std::nullopt : defaults.thinking_token_budget;
  if (*budget == -1) return std::optional<int>();
  RETURN_IF_ERROR(Require(*budget >= 0, "thinking_token_budget", "at least 0, or -1", *budget));
  if (!request.chat) return Invalid("thinking_token_budget needs a conversation");
  if (!holds_back_end) return budget;
  return Invalid(request.ignore_eos ? "ignore_eos" : "min_tokens",
                 " cannot be used with a budget for reasoning");
}

absl::Status CheckPrompt(const GenerationRequest& request, int max_tokens,
                         const ServedModel& model) {
  const int given = !request.prompt.empty() + !request.token_ids.empty() + request.chat.has_value();
  if (given != 1) {
    return Invalid("exactly one of prompt, token_ids and chat must be given, but ",
                   given == 0 ? "none is" : absl::StrCat(given, " are"));
  }
  if (request.chat) {
    RETURN_IF_ERROR(model.CheckCanChat());
    return CheckImages(*request.chat, model);
  }
  if (!request.prompt.empty()) return model.CheckHasTokenizer("prompt");
  RETURN_IF_ERROR(
      CheckPromptFits("token_ids", "", std::ssize(request.token_ids), max_tokens, model));
  return model.CheckTokens("token_ids", request.token_ids);
}

absl::Status CheckDemands(const GenerationRequest& request, const ServedModel& model) {
  if (!request.chat && request.tool_choice.mode != ToolChoice::Mode::kAuto) {
    return Invalid("tool_choice needs a conversation");
  }
  return request.output_format ? model.CheckHasTokenizer("output_format") : absl::OkStatus();
}

absl::StatusOr<SamplingSettings> ResolveSampling(const GenerationRequest& request,
                                                 const GenerationConfig& defaults) {
  SamplingSettings settings{.temperature = 1, .seed = request.seed ? *request.seed : RandomBits()};
  SamplingOverrides chosen;
  ForEachSamplingField([&](const auto&, auto member) {
    member(chosen) = member(member(request.sampling) ? request.sampling : defaults.sampling);
    if (member(chosen)) member(settings) = *member(chosen);
  });
  RETURN_IF_ERROR(CheckSampling(chosen));
  settings.top_k = std::max(settings.top_k, 0);
  return settings;
}

// An id past the model's vocabulary is never sampled in any case.
std::vector<TokenId> InVocabulary(std::vector<TokenId> tokens, const ServedModel& model) {
  const int size = model.backend->info().vocabulary_size;
  std::erase_if(tokens, [size](TokenId token) { return token >= size; });
  return tokens;
}

absl::Status CheckBias(const GenerationRequest& request, const ServedModel& model) {
  for (const auto& [token, bias] : request.logit_bias) {
    RETURN_IF_ERROR(model.CheckTokens("logit_bias", {&token, 1}));
    if (!std::isfinite(bias)) {
      return Invalid("logit_bias[", token, "] must be finite, but is ", bias);
    }
  }
  return absl::OkStatus();
}

absl::Status CheckStopping(const GenerationRequest& request, int max_tokens,
                           const ServedModel& model) {
  RETURN_IF_ERROR(Require(max_tokens >= 0, "max_tokens", "at least 0", max_tokens));
  RETURN_IF_ERROR(Require(request.min_tokens >= 0, "min_tokens", "at least 0", request.min_tokens));
  RETURN_IF_ERROR(Require(request.min_tokens <= max_tokens, "min_tokens",
                          absl::StrCat("at most max_tokens, ", max_tokens), request.min_tokens));
  RETURN_IF_ERROR(CheckSize("stop", request.stop.size(), kMaxStopStrings, "strings"));
  if (!request.stop.empty()) RETURN_IF_ERROR(model.CheckHasTokenizer("stop"));
  for (size_t i = 0; i < request.stop.size(); ++i) {
    const std::string field = absl::StrCat("stop[", i, "]");
    if (request.stop[i].empty()) return Invalid(field, " must not be empty");
    RETURN_IF_ERROR(CheckSize(field, request.stop[i].size(), kMaxStopStringBytes, "bytes"));
  }
  RETURN_IF_ERROR(
      CheckSize("stop_token_ids", request.stop_token_ids.size(), kMaxStopTokens, "ids"));
  return model.CheckTokens("stop_token_ids", request.stop_token_ids);
}

absl::Status CheckScoring(const GenerationRequest& request, const ServedModel& model) {
  const int top = request.top_logprobs;
  const int limit = std::min(kMaxTopLogprobs, model.backend->info().vocabulary_size);
  RETURN_IF_ERROR(
      Require(top >= 0 && top <= limit, "top_logprobs", absl::StrCat("from 0 to ", limit), top));
  return Require(top == 0 || request.logprobs || request.prompt_logprobs, "top_logprobs",
                 "0 unless logprobs or prompt_logprobs is set", top);
}

// Sets the request's tokens to what `encode` makes of `text`, with those of its images.
template <class Encode>
absl::Status SetPrompt(std::string_view field, std::string_view text, Encode encode,
                       std::span<const ImageFile> images, ValidRequest& request) {
  const ServedModel& model = *request.model;
  TokenRequest& tokens = request.tokens;
  // A prompt that is merely too long is tokenized all the same, so that the caller learns by how
  // much. One of megabytes would hold up other long prompts for seconds.
  if (text.size() > kMaxShortTextBytes && !request.max_prompt_tokens) {
    RETURN_IF_ERROR(CheckPromptFits(field, "at least ", model.tokenizer->MinTokens(text),
                                    tokens.max_tokens, model));
  }
  ASSIGN_OR_RETURN(tokens.prompt, encode());
  if (request.add_special_tokens) model.tokenizer->AddSpecialTokens(tokens.prompt);
  ASSIGN_OR_RETURN(tokens.images, PlaceImages(images, model, tokens.prompt));
  if (const auto most = request.max_prompt_tokens)
    KeepLastTokens(*most, tokens.prompt, tokens.images);
  if (tokens.prompt.empty()) return Invalid(Text(field), " must have at least 1 token, but has 0");
  RETURN_IF_ERROR(CheckPromptFits(field, "", std::ssize(tokens.prompt), tokens.max_tokens, model));
  return model.CheckTokens(field, tokens.prompt);
}

absl::Status PrepareChat(const Conversation& chat, ValidRequest& request,
                         const ServedModel& model) {
  const ChatTemplate& chat_template = **model.chat_template;
  RETURN_IF_ERROR(chat_template.CheckRoles(chat));
  std::vector<ImageFile> images;
  ASSIGN_OR_RETURN(const MarkedText prompt, chat_template.Render(chat, &images));
  // Such a model is not trained to make several calls at once.
  if (!chat_template.takes_several_calls()) request.demands.parallel_tool_calls = false;
  ASSIGN_OR_RETURN(
      request.plan,
      PlanAnswer(request.demands, chat, chat_template.dialect(!chat.tools.empty()), prompt.text));
  if (const auto token = model.MarkerToken(kMessageBody); token && chat.continue_final_message) {
    request.plan.form.has_special_header =
        model.tokenizer->decoder().token(*token).kind == Decoder::Kind::kSkipped;
  }
  for (const std::string_view marker : request.plan.banned_markers) {
    if (const auto token = model.MarkerToken(marker))
      request.tokens.banned_tokens.push_back(*token);
  }
  if (const auto budget = request.thinking_token_budget;
      budget && *budget < request.tokens.max_tokens) {
    ASSIGN_OR_RETURN(request.reasoning_budget,
                     PlanReasoningBudget(*budget, request.plan.form, prompt.text, model));
  }
  const auto encode = [&] { return chat_template.Encode(prompt); };
  return SetPrompt("the conversation", prompt.text, encode, images, request);
}

}  // namespace

absl::Status CheckSampling(const SamplingOverrides& sampling) {
  absl::Status status;
  ForEachSamplingField([&](const auto& field, auto member) {
    const auto value = member(sampling);
    if (!value) return;
    status.Update(
        Require(*value >= field.least && *value <= field.most, field.name, field.range, *value));
  });
  return status;
}

absl::Status CheckOutline(GenerationRequest& request) {
  RETURN_IF_ERROR(CheckSize("request_id", request.request_id.size(), kMaxRequestIdBytes, "bytes"));
  if (request.request_id.empty()) request.request_id = absl::StrFormat("%016x", RandomBits());
  return Require(request.n >= 1 && request.n <= kMaxChoices, "n",
                 absl::StrCat("from 1 to ", kMaxChoices), request.n);
}

absl::StatusOr<ValidRequest> Validate(GenerationRequest request, const ServedModel& model) {
  TokenRequest tokens{.adapter = model.adapter};
  tokens.max_tokens = request.max_tokens.value_or(
      model.defaults.max_tokens.value_or(request.fallback_max_tokens.value_or(tokens.max_tokens)));
  if (request.chat) model.defaults.ApplyTo(*request.chat);
  const bool add_special_tokens = request.add_special_tokens.value_or(!request.chat);
  const bool on_gpu = !model.backend->info().driver.empty();
  tokens.repeats_alone = request.seed && on_gpu && !model.backend->capacity().deterministic;

  RETURN_IF_ERROR(CheckSize("cache_salt", request.cache_salt.size(), kMaxCacheSaltBytes, "bytes"));
  RETURN_IF_ERROR(CheckStopping(request, tokens.max_tokens, model));
  ASSIGN_OR_RETURN(const std::optional<int> max_prompt_tokens,
                   MaxPromptTokens(request.truncate_prompt_tokens, tokens.max_tokens, model));
  if (max_prompt_tokens) KeepLastTokens(*max_prompt_tokens, request.token_ids, tokens.images);
  ASSIGN_OR_RETURN(const std::optional<int> budget, ResolveBudget(request, model.defaults));
  RETURN_IF_ERROR(CheckPrompt(request, tokens.max_tokens, model));
  RETURN_IF_ERROR(CheckDemands(request, model));
  RETURN_IF_ERROR(CheckBias(request, model));
  RETURN_IF_ERROR(CheckScoring(request, model));
  ASSIGN_OR_RETURN(tokens.sampling, ResolveSampling(request, model.config));

  tokens.prompt = std::move(request.token_ids);
  tokens.priority = request.priority;
  tokens.logit_bias.assign(request.logit_bias.begin(), request.logit_bias.end());
  tokens.banned_tokens = InVocabulary(model.config.suppress_tokens, model);
  tokens.banned_first_tokens = InVocabulary(model.config.begin_suppress_tokens, model);
  tokens.min_tokens = request.min_tokens;
  tokens.eos_tokens = model.EosTokens();
  tokens.stop_tokens = std::move(request.stop_token_ids);
  tokens.ignore_eos = request.ignore_eos;
  tokens.logprobs = request.logprobs;
  tokens.prompt_logprobs = request.prompt_logprobs;
  tokens.top_logprobs = request.top_logprobs;
  return ValidRequest{.model = &model,
                      .prompt = std::move(request.prompt),
                      .chat = std::move(request.chat),
                      .add_special_tokens = add_special_tokens,
                      .max_prompt_tokens = max_prompt_tokens,
                      .thinking_token_budget = budget,
                      .demands = {.tool_choice = std::move(request.tool_choice),
                                  .parallel_tool_calls = request.parallel_tool_calls,
                                  .format = std::move(request.output_format)},
                      .n = request.n,
                      .echo = request.echo,
                      .stream_calls = request.stream_calls,
                      .logprobs_of_text = request.logprobs_of_text,
                      .stop = std::move(request.stop),
                      .cache_salt = std::move(request.cache_salt),
                      .tokens = std::move(tokens)};
}

absl::Status Prepare(ValidRequest& request, bool prefix_cache) {
  const ServedModel& model = *request.model;
  TokenRequest& tokens = request.tokens;
  if (request.chat) {
    RETURN_IF_ERROR(PrepareChat(*request.chat, request, model));
  } else {
    request.plan = PlanAnswer(request.demands);
  }
  if (!request.prompt.empty()) {
    const auto encode = [&] {
      return model.Tokenize(request.prompt, /*add_special_tokens=*/false);
    };
    RETURN_IF_ERROR(SetPrompt("prompt", request.prompt, encode, {}, request));
  }
  // The grammar decides when the answer may end.
  if (request.plan.grammar && (tokens.ignore_eos || tokens.min_tokens > 0)) {
    return Invalid(tokens.ignore_eos ? "ignore_eos" : "min_tokens", " cannot be used with ",
                   request.demands.format ? "an output format" : "a strict tool or tool_choice");
  }
  if (prefix_cache) {
    tokens.prefix_keys =
        MakePrefixKeys(tokens.prompt, request.cache_salt, model.backend->capacity().page_tokens,
                       absl::StrCat(model.adapter, "/", model.adapter_version), tokens.images);
  }
  return absl::OkStatus();
}

}  // namespace nibble
