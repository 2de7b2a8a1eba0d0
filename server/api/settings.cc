#include "server/api/settings.h"

#include <limits>
#include <set>
#include <string>
#include <utility>

#include "absl/strings/numbers.h"
#include "absl/strings/str_join.h"
#include "server/api/json.h"
#include "server/log/log.h"
#include "server/parse/json_text.h"

namespace nibble {
namespace {

void ReadSampling(Fields& fields, SamplingOverrides& sampling) {
  ForEachSamplingField(
      [&](const auto& field, auto member) { fields.Read(field.name, member(sampling)); });
  // OpenAI takes 0, which keeps the best token alone.
  if (sampling.top_p == 0) sampling.top_p = std::numeric_limits<float>::min();
}

absl::Status RefuseOtherDefaults(const JsonNode& root) {
  std::set<std::string> known{"chat_template_kwargs", "max_tokens", "reasoning_effort",
                              "thinking_token_budget"};
  ForEachSamplingField([&](const auto& field, auto) { known.emplace(field.name); });
  ASSIGN_OR_RETURN(const auto members, root.Members());
  for (const auto& [name, value] : members) {
    if (known.contains(name)) continue;
    return Invalid("has ", Quoted(name), ", but takes only ", absl::StrJoin(known, ", "));
  }
  return absl::OkStatus();
}

}  // namespace

absl::Status ReadSettings(Fields& fields, GenerationRequest& settings) {
  fields.Read("model", settings.model);
  fields.Read("cache_salt", settings.cache_salt);
  fields.Read("priority", settings.priority);
  fields.Read("min_tokens", settings.min_tokens);
  fields.Read("stop_token_ids", settings.stop_token_ids);
  fields.Read("ignore_eos", settings.ignore_eos);
  fields.Read("truncate_prompt_tokens", settings.truncate_prompt_tokens);
  // The first is llama.cpp's name, and the second vLLM's.
  fields.Read("reasoning_budget", settings.thinking_token_budget);
  fields.Read("thinking_token_budget", settings.thinking_token_budget);
  ReadSampling(fields, settings.sampling);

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

absl::Status ReadTokenCount(const JsonNode& node, std::optional<int>& count) {
  ASSIGN_OR_RETURN(const std::optional<int> given, node.GetOptional<int>());
  if (given.value_or(0) < 0) return node.Error("must be at least 0, but is ", *given);
  if (given) count = given;
  return absl::OkStatus();
}

absl::StatusOr<OutputFormat> SchemaFormat(const JsonNode& schema) {
  ASSIGN_OR_RETURN(std::string text, JsonText(schema, "an object"));
  if (text.empty()) return schema.Error("is missing; it must be a JSON Schema");
  return JsonSchemaFormat{std::move(text)};
}

absl::Status ReadOutputFormat(const JsonNode& node, const JsonNode& schema,
                              std::optional<OutputFormat>& format) {
  RETURN_IF_ERROR(node.Members().status());
  if (!node.present()) return absl::OkStatus();
  ASSIGN_OR_RETURN(const std::string type, node["type"].Get<std::string>());
  if (type == "json_schema") {
    ASSIGN_OR_RETURN(format, SchemaFormat(schema));
  } else if (type == "json_object") {
    // Some servers take one here, and their callers count on it.
    if (node["schema"].present()) return Unsupported(node["schema"], "needs the type json_schema");
    format = JsonObjectFormat{};
  } else if (type != "text") {
    return node["type"].Error("must be text, json_object or json_schema, but is ", Quoted(type));
  }
  return absl::OkStatus();
}

absl::StatusOr<RequestDefaults> ParseRequestDefaults(std::string_view text) {
  if (!IsJsonObject(text)) return Invalid(R"(must be a JSON object, such as {"temperature": 0.6})");
  ASSIGN_OR_RETURN(const JsonNode root, ParseBody(text, {"chat_template_kwargs"}));
  RETURN_IF_ERROR(RefuseOtherDefaults(root));
  Fields fields(root);
  RequestDefaults defaults;
  ReadSampling(fields, defaults.sampling);
  fields.Read("reasoning_effort", defaults.reasoning_effort);
  RETURN_IF_ERROR(fields.status());
  RETURN_IF_ERROR(CheckSampling(defaults.sampling));
  RETURN_IF_ERROR(ReadTokenCount(root["max_tokens"], defaults.max_tokens));
  if (defaults.max_tokens == 0) return Invalid("max_tokens must be at least 1, but is 0");
  RETURN_IF_ERROR(ReadTokenCount(root["thinking_token_budget"], defaults.thinking_token_budget));
  ASSIGN_OR_RETURN(defaults.template_arguments, ObjectText(root["chat_template_kwargs"]));
  for (const char* key : {"messages", "tools"}) {
    if (JsonMember(Trimmed(defaults.template_arguments), key).empty()) continue;
    return Invalid("chat_template_kwargs must not set ", key);
  }
  return defaults;
}

}  // namespace nibble
