#include "server/openai/request.h"

#include <algorithm>
#include <limits>
#include <utility>

#include "absl/strings/numbers.h"
#include "server/log/log.h"
#include "server/openai/chat_request.h"
#include "server/openai/fields.h"
#include "server/openai/json.h"

namespace nibble::openai {
namespace {

constexpr int kDefaultCompletionTokens = 16;  // OpenAI's, for /v1/completions alone.

absl::Status ReadSampling(Fields& fields, GenerationRequest& settings) {
  ForEachSamplingField(
      [&](const auto& field, auto member) { fields.Read(field.name, member(settings.sampling)); });
  // OpenAI takes 0, which keeps the best token alone.
  if (settings.sampling.top_p == 0) settings.sampling.top_p = std::numeric_limits<float>::min();

  if (const JsonNode seed = fields.Take("seed"); seed.present()) {
    // OpenAI's seeds are signed, and those that gRPC returns are not.
    if (!absl::SimpleAtoi(Dump(seed), &settings.seed.emplace())) {
      ASSIGN_OR_RETURN(settings.seed, seed.Get<int64_t>());
    }
  }
  const JsonNode biases = fields.Take("logit_bias");
  ASSIGN_OR_RETURN(const auto members, biases.Members());
  for (const auto& [key, bias] : members) {
    TokenId token = 0;
    if (!absl::SimpleAtoi(key, &token)) {
      return biases.Error("must have token ids as keys, but has ", Quoted(key));
    }
    if (bias.present()) RETURN_IF_ERROR(Fields::Assign(bias, settings.logit_bias[token]));
  }
  return absl::OkStatus();
}

void ReadStopping(Fields& fields, GenerationRequest& settings) {
  fields.Read("max_tokens", settings.max_tokens);
  fields.Read("max_completion_tokens", settings.max_tokens);
  fields.Read("min_tokens", settings.min_tokens);
  fields.Read("stop_token_ids", settings.stop_token_ids);
  fields.Read("ignore_eos", settings.ignore_eos);
  if (fields.Take("stop").is_string()) {
    fields.Read("stop", settings.stop.emplace_back());
  } else {
    fields.Read("stop", settings.stop);
  }
  std::erase(settings.stop, "");  // What a form sends for none.
}

absl::StatusOr<OutputFormat> SchemaFormat(const JsonNode& schema) {
  ASSIGN_OR_RETURN(std::string text, JsonText(schema, "an object"));
  if (text.empty()) return schema.Error("is missing; it must be a JSON Schema");
  return JsonSchemaFormat{std::move(text)};
}

absl::Status ReadResponseFormat(const JsonNode& node, std::optional<OutputFormat>& format) {
  if (!node.present()) return absl::OkStatus();
  ASSIGN_OR_RETURN(const std::string type, node["type"].Get<std::string>());
  if (type == "json_schema") {
    ASSIGN_OR_RETURN(format, SchemaFormat(node["json_schema"]["schema"]));
  } else if (type == "json_object") {
    // Some servers take one here, and their callers count on it.
    if (node["schema"].present()) return Unsupported(node["schema"], "needs the type json_schema");
    format = JsonObjectFormat{};
  } else if (type != "text") {
    return node["type"].Error("must be text, json_object or json_schema, but is ", Quoted(type));
  }
  return absl::OkStatus();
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
  if (!settings.max_tokens) settings.max_tokens = kDefaultCompletionTokens;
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

absl::StatusOr<Request> ParseRequest(Route route, std::string_view body) {
  ASSIGN_OR_RETURN(const JsonNode root, ParseBody(body));
  Fields fields(root);
  Request request{.route = route};
  GenerationRequest& settings = request.settings;
  fields.Read("model", settings.model);
  fields.Read("request_id", settings.request_id);
  fields.Read("n", settings.n);
  fields.Read("cache_salt", settings.cache_salt);
  fields.Read("priority", settings.priority);
  ReadStopping(fields, settings);
  RETURN_IF_ERROR(ReadSampling(fields, settings));
  RETURN_IF_ERROR(ReadStreaming(fields, request));
  RETURN_IF_ERROR(ReadResponseFormat(fields.Take("response_format"), settings.output_format));
  RETURN_IF_ERROR(ReadStructuredOutputs(fields.Take("structured_outputs"), settings.output_format));
  if (route == Route::kChat) {
    RETURN_IF_ERROR(ReadChat(fields, request));
    request.prompts.emplace_back();
  } else {
    RETURN_IF_ERROR(ReadCompletions(fields, request));
  }
  // A chat's template writes the special tokens, and a plain prompt gets the tokenizer's.
  if (Equals(root["add_special_tokens"], route == Route::kChat ? "false" : "true")) {
    fields.Take("add_special_tokens");
  }
  // The best n of n are all of them.
  if (Equals(root["best_of"], absl::StrCat(settings.n))) fields.Take("best_of");
  RETURN_IF_ERROR(fields.status());
  RETURN_IF_ERROR(fields.CheckRest());
  RETURN_IF_ERROR(ShareBytes(root, std::ssize(body), request.prompts));
  return request;
}

}  // namespace nibble::openai
