#include "server/rpc/messages.h"

#include <memory>
#include <string>
#include <utility>
#include <vector>

#include "server/parse/json_text.h"

namespace nibble {
namespace {

absl::StatusOr<ChatMessage::Content> ContentOf(const v1::Message& message, size_t index) {
  if (message.parts().empty()) return ChatMessage::Content(message.content());
  const std::string name = absl::StrCat("chat.messages[", index, "]");
  if (!message.content().empty()) return Invalid(name, " must not have both content and parts");
  ChatMessage::Parts parts;
  for (const v1::ContentPart& part : message.parts()) {
    if (part.part_case() != v1::ContentPart::kImage) {
      parts.emplace_back(part.text());
      continue;
    }
    parts.emplace_back(ImageFile{absl::StrCat(name, ".parts[", parts.size(), "]"),
                                 std::make_shared<const std::string>(part.image())});
  }
  return ChatMessage::Content(std::move(parts));
}

absl::StatusOr<ChatMessage> FromMessage(const v1::Message& message, size_t index) {
  ASSIGN_OR_RETURN(ChatMessage::Content content, ContentOf(message, index));
  ChatMessage result{.role = message.role(),
                     .content = std::move(content),
                     .reasoning = message.reasoning(),
                     .tool_call_id = message.tool_call_id(),
                     .name = message.name()};
  for (const v1::ToolCall& call : message.tool_calls()) {
    result.tool_calls.push_back({call.id(), call.name(), call.arguments_json()});
  }
  return result;
}

// As OpenAI's API has them, which is what templates expect.
absl::StatusOr<std::string> ToolsAsJson(const v1::Chat& chat) {
  std::string json;
  for (int i = 0; i < chat.tools_size(); ++i) {
    const v1::Tool& tool = chat.tools(i);
    absl::StrAppend(&json, i == 0 ? "[" : ",", R"({"type":"function","function":{"name":)",
                    AsJsonString(tool.name()));
    if (!tool.description().empty()) {
      absl::StrAppend(&json, R"(,"description":)", AsJsonString(tool.description()));
    }
    if (const std::string& schema = tool.parameters_json(); !schema.empty()) {
      if (!IsJsonObject(schema)) {
        return Invalid("chat.tools[", i, "].parameters_json must be a valid JSON object");
      }
      absl::StrAppend(&json, R"(,"parameters":)", schema);
    }
    if (tool.strict()) json += R"(,"strict":true)";
    json += i + 1 < chat.tools_size() ? "}}" : "}}]";
  }
  return json;
}

absl::StatusOr<ToolChoice> FromMessage(const v1::ToolChoice& message) {
  using enum ToolChoice::Mode;
  const v1::ToolChoice::Mode mode = message.mode();
  if (!v1::ToolChoice::Mode_IsValid(mode)) {
    return absl::UnimplementedError(
        absl::StrCat("chat.tool_choice.mode ", int{mode}, " is unknown to this release"));
  }
  const auto& allowed = message.allowed_names();
  if (mode == v1::ToolChoice::MODE_NONE) {
    if (message.name().empty() && allowed.empty()) return ToolChoice{kNone};
    return Invalid("chat.tool_choice must not have a name with MODE_NONE");
  }
  if (message.name().empty()) {
    return ToolChoice{mode == v1::ToolChoice::MODE_REQUIRED ? kRequired : kAuto,
                      {allowed.begin(), allowed.end()}};
  }
  if (!allowed.empty())
    return Invalid("chat.tool_choice must not have both name and allowed_names");
  return ToolChoice{kNamed, {message.name()}};
}

absl::StatusOr<OutputFormat> FromMessage(const v1::OutputFormat& message) {
  const int given = !message.json_schema().empty() + message.json_object() +
                    !message.choices().empty() + !message.regex().empty();
  if (given != 1) {
    return Invalid("output_format must have exactly one of json_schema, json_object, choices and ",
                   "regex, but has ", given);
  }
  if (message.json_object()) return JsonObjectFormat{};
  if (!message.regex().empty()) return RegexFormat{message.regex()};
  if (message.choices().empty()) return JsonSchemaFormat{message.json_schema()};
  return ChoiceFormat{{message.choices().begin(), message.choices().end()}};
}

void SetScore(TokenId token, float logprob, const ServedModel& model, v1::TokenLogprob& out) {
  out.set_token_id(token);
  out.set_logprob(logprob);
  out.set_piece(std::string(model.Piece(token)));
}

void AddScores(const std::vector<ScoredToken>& scores, const ServedModel& model,
               google::protobuf::RepeatedPtrField<v1::TokenLogprob>& out) {
  for (const ScoredToken& score : scores) {
    v1::TokenLogprob& entry = *out.Add();
    SetScore(score.token, score.logprob, model, entry);
    for (const TokenScore& other : score.top) {
      SetScore(other.token, other.logprob, model, *entry.add_top());
    }
  }
}

v1::FinishReason ToMessage(Completion::Reason reason) {
  if (reason == Completion::Reason::kEos) return v1::FINISH_REASON_EOS;
  if (reason == Completion::Reason::kToolCalls) return v1::FINISH_REASON_TOOL_CALLS;
  return reason == Completion::Reason::kStop ? v1::FINISH_REASON_STOP : v1::FINISH_REASON_LENGTH;
}

void SetCompletion(const Completion& completion, v1::GenerateResponse& out) {
  out.set_finish_reason(ToMessage(completion.reason));
  out.set_seed(completion.seed);
  v1::Usage& usage = *out.mutable_usage();
  usage.set_prompt_tokens(completion.usage.prompt_tokens);
  usage.set_cached_tokens(completion.usage.cached_tokens);
  usage.set_generated_tokens(completion.usage.generated_tokens);
  v1::Timings& timings = *out.mutable_timings();
  timings.set_queue_seconds(completion.timings.queue_seconds);
  timings.set_first_token_seconds(completion.timings.first_token_seconds);
  timings.set_total_seconds(completion.timings.total_seconds);
}

}  // namespace

absl::StatusOr<Conversation> FromMessage(const v1::Chat& chat) {
  Conversation conversation{.template_arguments = chat.template_arguments_json(),
                            .reasoning_effort = chat.reasoning_effort(),
                            .add_generation_prompt = chat.has_add_generation_prompt()
                                                         ? chat.add_generation_prompt()
                                                         : !chat.continue_final_message(),
                            .continue_final_message = chat.continue_final_message()};
  for (const v1::Message& message : chat.messages()) {
    ASSIGN_OR_RETURN(ChatMessage read, FromMessage(message, conversation.messages.size()));
    conversation.messages.push_back(std::move(read));
  }
  ASSIGN_OR_RETURN(conversation.tools, ToolsAsJson(chat));
  return conversation;
}

absl::StatusOr<GenerationRequest> FromMessage(const v1::GenerateRequest& message) {
  GenerationRequest request;
  request.request_id = message.request_id();
  request.model = message.model();
  request.prompt = message.prompt();
  request.token_ids.assign(message.token_ids().begin(), message.token_ids().end());
  if (message.has_chat()) {
    const v1::Chat& chat = message.chat();
    ASSIGN_OR_RETURN(request.chat, FromMessage(chat));
    ASSIGN_OR_RETURN(request.tool_choice, FromMessage(chat.tool_choice()));
    if (chat.has_parallel_tool_calls()) request.parallel_tool_calls = chat.parallel_tool_calls();
    request.stream_calls = chat.stream_tool_calls();
  }
  if (message.has_output_format()) {
    ASSIGN_OR_RETURN(request.output_format, FromMessage(message.output_format()));
  }
  if (message.has_n()) request.n = message.n();

#define NIBBLE_COPY(type, name, ...) \
  if (message.has_##name()) request.sampling.name = message.name();
  NIBBLE_SAMPLING_FIELDS(NIBBLE_COPY)
#undef NIBBLE_COPY
  for (const auto& entry : message.logit_bias()) request.logit_bias[entry.first] = entry.second;
  if (message.has_seed()) request.seed = message.seed();

  if (message.has_max_tokens()) request.max_tokens = message.max_tokens();
  request.min_tokens = message.min_tokens();
  request.stop.assign(message.stop().begin(), message.stop().end());
  request.stop_token_ids.assign(message.stop_token_ids().begin(), message.stop_token_ids().end());
  request.ignore_eos = message.ignore_eos();

  request.logprobs = message.logprobs();
  request.prompt_logprobs = message.prompt_logprobs();
  request.top_logprobs = message.top_logprobs();
  request.cache_salt = message.cache_salt();
  request.priority = message.priority();
  return request;
}

v1::GenerateResponse ToMessage(const Delta& delta, const ServedModel& model) {
  v1::GenerateResponse message;
  message.set_index(delta.index);
  message.set_text(delta.text);
  message.set_reasoning(delta.reasoning);
  for (const ToolCall& call : delta.tool_calls) {
    v1::ToolCall& out = *message.add_tool_calls();
    out.set_id(call.id);
    out.set_name(call.name);
    out.set_arguments_json(call.arguments);
  }
  for (const ToolCallPiece& piece : delta.call_pieces) {
    v1::ToolCallDelta& out = *message.add_tool_call_deltas();
    out.set_index(piece.index);
    out.set_id(piece.id);
    out.set_name(piece.name);
    out.set_arguments_json(piece.arguments);
  }
  message.mutable_token_ids()->Add(delta.token_ids.begin(), delta.token_ids.end());
  AddScores(delta.logprobs, model, *message.mutable_logprobs());
  AddScores(delta.prompt_logprobs, model, *message.mutable_prompt_logprobs());
  if (delta.completion) SetCompletion(*delta.completion, message);
  return message;
}

v1::ModelInfo Describe(const ServedModel& model) {
  const BackendInfo& info = model.backend->info();
  const Capacity& capacity = model.backend->capacity();
  v1::ModelInfo message;
  message.set_name(model.names.front());
  message.set_architecture(info.architecture);
  message.set_device(info.device);
  for (const std::string& format : info.weight_formats) message.add_weight_formats(format);
  message.set_max_context(capacity.max_context);
  message.set_vocabulary_size(info.vocabulary_size);
  for (const TokenId token : model.EosTokens()) message.add_eos_token_ids(token);
  message.set_weight_bytes(info.weight_bytes);
  message.set_kv_cache_tokens(capacity.CacheTokens());
  message.set_takes_chat(model.CheckCanChat().ok());
  message.set_takes_images(message.takes_chat() && model.Images().ok());
  for (const std::string& name : model.AllNames()) message.add_models(name);
  return message;
}

}  // namespace nibble
