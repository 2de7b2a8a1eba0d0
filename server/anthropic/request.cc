#include "server/anthropic/request.h"

#include <string>
#include <utility>
#include <vector>

#include "server/anthropic/messages.h"
#include "server/anthropic/tools.h"
#include "server/api/image_fields.h"
#include "server/api/json.h"
#include "server/api/settings.h"
#include "server/generation/limits.h"
#include "server/log/log.h"

namespace nibble::anthropic {
namespace {

absl::Status ReadThinking(const JsonNode& node, Request& request) {
  Conversation& chat = *request.settings.chat;
  // As at Anthropic, so that the first block of a plain request's answer is its text.
  chat.thinks_unasked = false;
  if (!node.present()) return absl::OkStatus();
  ASSIGN_OR_RETURN(const std::string type, node["type"].Get<std::string>());
  if (type != "enabled" && type != "adaptive" && type != "between_tools" && type != "disabled") {
    return node["type"].Error("must be enabled, adaptive or disabled, but is ", Quoted(type));
  }
  chat.thinking = type != "disabled";
  ASSIGN_OR_RETURN(const std::string display, node["display"].GetOr<std::string>(""));
  request.hides_thinking = display == "omitted";
  return ReadTokenCount(node["budget_tokens"], request.settings.thinking_token_budget);
}

absl::Status ReadOutputConfig(Fields& fields, GenerationRequest& settings) {
  const JsonNode config = fields.Take("output_config");
  ASSIGN_OR_RETURN(std::string effort, config["effort"].GetOr<std::string>(""));
  // An effort alone does not ask for thinking.
  if (settings.chat->thinking == true) settings.chat->reasoning_effort = std::move(effort);
  // The first is the field's older place.
  for (const JsonNode& format : {fields.Take("output_format"), config["format"]}) {
    RETURN_IF_ERROR(ReadOutputFormat(format, format["schema"], settings.output_format));
  }
  return absl::OkStatus();
}

absl::Status ReadToolChoice(const JsonNode& node, GenerationRequest& settings) {
  using enum ToolChoice::Mode;
  if (!node.present()) return absl::OkStatus();
  ASSIGN_OR_RETURN(const std::string type, node["type"].Get<std::string>());
  ASSIGN_OR_RETURN(const bool one_call, node["disable_parallel_tool_use"].GetOr(false));
  settings.parallel_tool_calls = !one_call;
  if (type == "tool") {
    ASSIGN_OR_RETURN(std::string name, node["name"].Get<std::string>());
    settings.tool_choice = {kNamed, {std::move(name)}};
  } else if (type == "any" || type == "none") {
    settings.tool_choice = {type == "any" ? kRequired : kNone};
  } else if (type != "auto") {
    return node["type"].Error("must be auto, any, tool or none, but is ", Quoted(type));
  }
  return absl::OkStatus();
}

// The generator would refuse the same, but under gRPC's name for the field.
absl::Status ReadStopSequences(const JsonNode& node, std::vector<std::string>& stops) {
  ASSIGN_OR_RETURN(const std::vector<JsonNode> items, node.Items());
  if (items.size() > kMaxStopStrings)
    return node.Error("may have at most ", kMaxStopStrings, " strings");
  for (const JsonNode& item : items) {
    ASSIGN_OR_RETURN(stops.emplace_back(), item.Get<std::string>());
    if (stops.back().empty() || stops.back().size() > kMaxStopStringBytes) {
      return item.Error("must have from 1 to ", kMaxStopStringBytes, " bytes");
    }
  }
  return absl::OkStatus();
}

}  // namespace

absl::StatusOr<Request> ParseRequest(std::string_view body) {
  ASSIGN_OR_RETURN(const JsonNode root, ParseBody(body, {"tools", "input", "schema", "definition",
                                                         "chat_template_kwargs"}));
  Fields fields(root);
  Request request;
  GenerationRequest& settings = request.settings;
  Conversation& chat = settings.chat.emplace();
  RETURN_IF_ERROR(ReadSettings(fields, settings));
  fields.Read("stream", request.stream);
  fields.Read("max_tokens", settings.max_tokens);
  RETURN_IF_ERROR(ReadStopSequences(fields.Take("stop_sequences"), settings.stop));
  RETURN_IF_ERROR(ReadThinking(fields.Take("thinking"), request));
  RETURN_IF_ERROR(ReadOutputConfig(fields, settings));
  ASSIGN_OR_RETURN(chat.template_arguments, ObjectText(fields.Take("chat_template_kwargs")));

  ASSIGN_OR_RETURN(ToolSet tools, ToolSet::Read(fields.Take("tools")));
  RETURN_IF_ERROR(ReadMessages(fields.Take("system"), fields.Take("messages"), tools, chat));
  RETURN_IF_ERROR(RefuseImageSizing(fields, chat));
  tools.WriteTo(chat);
  RETURN_IF_ERROR(ReadToolChoice(fields.Take("tool_choice"), settings));

  // context_management lets a server clear old blocks, and an answer says which it cleared: none.
  fields.Ignore({"cache_control", "context_management", "diagnostics", "inference_geo", "speed"});
  fields.IgnoreIf("mcp_servers", "[]");
  RETURN_IF_ERROR(fields.status());
  RETURN_IF_ERROR(fields.CheckRest());
  request.prompts.push_back({.wire_bytes = std::ssize(body)});
  return request;
}

}  // namespace nibble::anthropic
