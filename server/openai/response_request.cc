#include "server/openai/response_request.h"

#include <utility>
#include <vector>

#include "server/api/image_fields.h"
#include "server/api/json.h"
#include "server/api/settings.h"
#include "server/generation/refusal.h"
#include "server/log/log.h"
#include "server/openai/chat_request.h"
#include "server/openai/response_input.h"

namespace nibble::openai {
namespace {

absl::StatusOr<std::string> ReadChosenName(const JsonNode& node) {
  ASSIGN_OR_RETURN(const std::string type, node["type"].Get<std::string>());
  if (type == "function" || type == "custom") return ReadFlatName(node);
  return UnsupportedType(node, "function, custom and allowed_tools are");
}

absl::StatusOr<ResponseStore::Messages> ReadHistory(const JsonNode& node, const Caller& caller,
                                                    ResponseStore& store) {
  if (!node.present()) return ResponseStore::Messages();
  ASSIGN_OR_RETURN(const std::string id, node.Get<std::string>());
  if (const auto kept = store.Find(caller, id)) return *kept;
  return WithCause(RefusalCause::kUnknownResponse,
                   node.Error(Quoted(id), " is not found: it has expired, or was not stored by ",
                              "this server for this key. Send the whole conversation as input"));
}

// The other things that can be included belong to hosted tools or to encryption.
absl::Status CheckIncludes(const JsonNode& node) {
  ASSIGN_OR_RETURN(const std::vector<JsonNode> items, node.Items());
  for (const JsonNode& item : items) {
    ASSIGN_OR_RETURN(const std::string name, item.Get<std::string>());
    if (!name.ends_with("logprobs")) continue;
    return Unsupported(item, "asks for log-probabilities, which /v1/chat/completions has");
  }
  return absl::OkStatus();
}

// Repeats the request's settings, whose types have been checked, or else their defaults.
absl::StatusOr<std::string> Echo(const JsonNode& root, std::string_view body) {
  constexpr std::pair<std::string_view, std::string_view> kEchoed[] = {
      {"instructions", "null"},
      {"max_output_tokens", "null"},
      {"metadata", "{}"},
      {"parallel_tool_calls", "true"},
      {"previous_response_id", "null"},
      {"reasoning", "null"},
      {"temperature", "null"},
      {"text", R"({"format":{"type":"text"}})"},
      {"tool_choice", R"("auto")"},
      {"tools", "[]"},
      {"top_p", "null"},
      {"truncation", R"("disabled")"}};
  // In this second reading each of them is its own text, on one line and with its keys in order.
  ASSIGN_OR_RETURN(const JsonNode texts,
                   ParseBody(body, {"metadata", "reasoning", "text", "tool_choice", "tools"}));
  JsonWriter json;
  for (const auto& [key, fallback] : kEchoed) {
    json.Key(key);
    if (!root[key].present()) {
      json.Raw(fallback);
    } else if (root[key].is_object() || key == "tools") {
      ASSIGN_OR_RETURN(std::string text, texts[key].Get<std::string>());
      // Tools that came as a string may still have line breaks, which would end an event.
      std::erase_if(text, [](char byte) { return byte == '\n' || byte == '\r'; });
      json.Raw(text);
    } else {
      json.Raw(Dump(root[key]));
    }
  }
  return json.Take();
}

}  // namespace

absl::StatusOr<ResponseRequest> ParseResponseRequest(std::string_view body, const Caller& caller,
                                                     ResponseStore& store) {
  ASSIGN_OR_RETURN(const JsonNode root, ParseOpenAiBody(body));
  Fields fields(root);
  ResponseRequest request;
  GenerationRequest& settings = request.settings;
  Conversation& chat = settings.chat.emplace();
  RETURN_IF_ERROR(ReadSettings(fields, settings));
  fields.Read("stream", request.stream);
  RETURN_IF_ERROR(ReadTokenCount(fields.Take("max_output_tokens"), settings.max_tokens));
  const JsonNode format = fields.Take("text")["format"];
  RETURN_IF_ERROR(ReadOutputFormat(format, format["schema"], settings.output_format));
  ASSIGN_OR_RETURN(chat.reasoning_effort,
                   fields.Take("reasoning")["effort"].GetOr<std::string>(""));
  ASSIGN_OR_RETURN(chat.template_arguments, ObjectText(fields.Take("chat_template_kwargs")));

  ASSIGN_OR_RETURN(request.tools, ReadResponseTools(fields.Take("tools")));
  chat.tools = std::exchange(request.tools.list, "");
  ASSIGN_OR_RETURN(settings.tool_choice,
                   ReadToolChoice(fields.Take("tool_choice"), ReadChosenName));
  fields.Read("parallel_tool_calls", settings.parallel_tool_calls);

  ASSIGN_OR_RETURN(chat.messages, ReadHistory(fields.Take("previous_response_id"), caller, store));
  int64_t bytes = std::ssize(body) + ResponseStore::BytesOf(chat.messages) +
                  ResponseStore::ImageBytesOf(chat.messages);
  Transcript transcript(chat);
  RETURN_IF_ERROR(ReadInput(fields.Take("input"), transcript));
  ASSIGN_OR_RETURN(const bool keeps, fields.Take("store").GetOr(true));
  if (keeps && store.enabled()) {
    request.store = &store;
    request.history = chat.messages;
    bytes += ResponseStore::BytesOf(request.history);
  }
  std::string instructions;
  fields.Read("instructions", instructions);
  if (!instructions.empty()) {
    chat.messages.insert(chat.messages.begin(), {"system", std::move(instructions)});
  }
  if (chat.messages.empty()) return root["input"].Error("must have at least 1 message");
  RETURN_IF_ERROR(RefuseImageSizing(fields, chat));

  RETURN_IF_ERROR(CheckIncludes(fields.Take("include")));
  RETURN_IF_ERROR(root["metadata"].Members().status());
  // The limit of max_tool_calls is on hosted tools.
  fields.Ignore({"client_metadata", "max_tool_calls", "storage_routing", "stream_options"});
  fields.IgnoreIf("background", "false");
  fields.IgnoreIf("context_management", "[]");
  fields.IgnoreIf("top_logprobs", "0");
  fields.IgnoreIf("truncation", R"("disabled")");
  RETURN_IF_ERROR(fields.status());
  RETURN_IF_ERROR(fields.CheckRest());
  ASSIGN_OR_RETURN(request.echoed, Echo(root, body));
  request.prompts.push_back({.wire_bytes = bytes + std::ssize(request.echoed)});
  return request;
}

}  // namespace nibble::openai
