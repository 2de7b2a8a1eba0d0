#include "server/openai/request.h"

#include <algorithm>
#include <utility>

#include "server/api/fields.h"
#include "server/api/json.h"
#include "server/api/settings.h"
#include "server/log/log.h"
#include "server/openai/chat_request.h"

namespace nibble::openai {
namespace {

using Prompt = ApiRequest::Prompt;

constexpr int kDefaultCompletionTokens = 16;  // OpenAI's, for /v1/completions alone.

void ReadStopping(Fields& fields, GenerationRequest& settings) {
  fields.Read("max_tokens", settings.max_tokens);
  fields.Read("max_completion_tokens", settings.max_tokens);
  if (fields.Take("stop").is_string()) {
    fields.Read("stop", settings.stop.emplace_back());
  } else {
    fields.Read("stop", settings.stop);
  }
  std::erase(settings.stop, "");  // What a form sends for none.
}

// vLLM's field, which has the choices and the regular expression that OpenAI's lacks.
absl::Status ReadStructuredOutputs(const JsonNode& node, std::optional<OutputFormat>& format) {
  ASSIGN_OR_RETURN(const auto members, node.Members());
  for (const auto& [name, value] : members) {
    if (!value.present()) continue;
    if (name != "json" && name != "choice" && name != "regex") {
      return Unsupported(node, "takes json, choice or regex, but has ", Quoted(name));
    }
    if (format) return value.Error("cannot be given with another output format");
    if (name == "json") {
      ASSIGN_OR_RETURN(format, SchemaFormat(value));
    } else if (name == "regex") {
      RETURN_IF_ERROR(Fields::Assign(value, format.emplace().emplace<RegexFormat>().pattern));
    } else {
      RETURN_IF_ERROR(Fields::Assign(value, format.emplace().emplace<ChoiceFormat>().choices));
    }
  }
  return absl::OkStatus();
}

absl::Status ReadStreaming(Fields& fields, Request& request) {
  fields.Read("stream", request.stream);
  const JsonNode options = fields.Take("stream_options");
  ASSIGN_OR_RETURN(request.include_usage, options["include_usage"].GetOr(false));
  ASSIGN_OR_RETURN(request.continuous_usage, options["continuous_usage_stats"].GetOr(false));
  return absl::OkStatus();
}

// Text or token ids, or a list of either.
absl::StatusOr<std::vector<Prompt>> ReadPrompts(const JsonNode& node, int n) {
  RETURN_IF_ERROR(RefuseMedia(node));
  std::vector<JsonNode> nodes{node};
  if (node.is_array()) {
    ASSIGN_OR_RETURN(std::vector<JsonNode> items, node.Items());
    for (const JsonNode& item : items) RETURN_IF_ERROR(RefuseMedia(item));
    if (!items.empty() && (items[0].is_string() || items[0].is_array())) nodes = std::move(items);
  }
  if (const int most = std::max(kMaxTotalChoices / std::max(n, 1), 1); std::ssize(nodes) > most) {
    return node.Error("may have at most ", most, " prompts when n is ", n, ", but has ",
                      nodes.size());
  }
  std::vector<Prompt> prompts;
  for (const JsonNode& item : nodes) {
    Prompt& prompt = prompts.emplace_back();
    RETURN_IF_ERROR(item.is_array() ? Fields::Assign(item, prompt.token_ids)
                                    : Fields::Assign(item, prompt.text));
    if (prompt.text.empty() && prompt.token_ids.empty()) return item.Error("must not be empty");
  }
  return prompts;
}

absl::Status ReadCompletions(Fields& fields, Request& request) {
  GenerationRequest& settings = request.settings;
  ASSIGN_OR_RETURN(request.prompts, ReadPrompts(fields.Take("prompt"), settings.n));
  settings.fallback_max_tokens = kDefaultCompletionTokens;
  fields.Read("echo", request.echo);
  if (const JsonNode logprobs = fields.Take("logprobs"); logprobs.present()) {
    ASSIGN_OR_RETURN(settings.top_logprobs, logprobs.Get<int>());
    if (settings.top_logprobs < 0 || settings.top_logprobs > kMaxTopLogprobs) {
      return logprobs.Error("must be from 0 to ", kMaxTopLogprobs, ", but is ",
                            settings.top_logprobs);
    }
    settings.logprobs = true;
    settings.prompt_logprobs = request.echo;
  }
  settings.echo = request.echo || settings.logprobs;  // Text offsets need the prompt too.
  return absl::OkStatus();
}

absl::Status ShareBytes(const JsonNode& body, int64_t bytes, std::vector<Prompt>& prompts) {
  int64_t copied = 0;
  if (prompts.size() > 1) {
    ASSIGN_OR_RETURN(const auto members, body.Members());
    for (const auto& [name, node] : members) copied += name == "prompt" ? 0 : Dump(node).size();
  }
  for (Prompt& prompt : prompts) {
    prompt.wire_bytes = copied + std::max<int64_t>(bytes / std::ssize(prompts), prompt.text.size());
  }
  return absl::OkStatus();
}

}  // namespace

absl::StatusOr<JsonNode> ParseOpenAiBody(std::string_view body) {
  return ParseBody(body, {"tools", "arguments", "schema", "json", "chat_template_kwargs"});
}

absl::StatusOr<Request> ParseRequest(Route route, std::string_view body) {
  ASSIGN_OR_RETURN(const JsonNode root, ParseOpenAiBody(body));
  Fields fields(root);
  Request request;
  request.route = route;
  GenerationRequest& settings = request.settings;
  fields.Read("request_id", settings.request_id);
  fields.Read("n", settings.n);
  fields.Read("add_special_tokens", settings.add_special_tokens);
  ReadStopping(fields, settings);
  RETURN_IF_ERROR(ReadSettings(fields, settings));
  RETURN_IF_ERROR(ReadStreaming(fields, request));
  const JsonNode format = fields.Take("response_format");
  RETURN_IF_ERROR(
      ReadOutputFormat(format, format["json_schema"]["schema"], settings.output_format));
  RETURN_IF_ERROR(ReadStructuredOutputs(fields.Take("structured_outputs"), settings.output_format));
  if (route == Route::kChat) {
    RETURN_IF_ERROR(ReadChat(fields, request));
    request.prompts.emplace_back();
  } else {
    RETURN_IF_ERROR(ReadCompletions(fields, request));
  }
  // The best n of n are all of them.
  fields.IgnoreIf("best_of", absl::StrCat(settings.n));
  RETURN_IF_ERROR(fields.status());
  RETURN_IF_ERROR(fields.CheckRest());
  RETURN_IF_ERROR(ShareBytes(root, std::ssize(body), request.prompts));
  return request;
}

}  // namespace nibble::openai
