// Requests of each protocol, from their bytes to the tokens of their prompts.
#include <google/protobuf/text_format.h>

#include "backend/checkpoint/folder_checkpoint.h"
#include "base/check.h"
#include "server/anthropic/request.h"
#include "server/http/wire.h"
#include "server/openai/request.h"
#include "server/openai/response_request.h"
#include "server/parse/json_text.h"
#include "server/rpc/messages.h"
#include "server/rpc/wire.h"
#include "tests/fuzz/targets.h"
#include "tests/server/engine/fake_backend.h"
#include "tests/server/text/families.h"

namespace nibble::fuzz {
namespace {

constexpr char kTemplate[] =
    "{{ tools | tojson }}{% for m in messages %}<s>{{ m.role }} {{ m.content }}"
    "{% for c in m.tool_calls %}<tool_call>{{ c.function | tojson }}{% endfor %}</s>{% endfor %}"
    "{% if enable_thinking %}<think>{% endif %}";

std::string Serialized(const std::string& text) {
  v1::GenerateRequest message;
  NIBBLE_CHECK(google::protobuf::TextFormat::ParseFromString(text, &message));
  return message.SerializeAsString();
}

std::vector<std::string> Seeds() {
  return {
      R"({"prompt": ["a", "b"], "max_tokens": 4, "temperature": 0.7, "top_p": 1, "top_k": -1,
          "n": 2, "logprobs": 3, "echo": true, "stop": ["x"], "logit_bias": {"5": -100}, "seed": 1,
          "stream": true, "stream_options": {"include_usage": true}, "min_tokens": 1})",
      R"({"prompt": [[1, 2], [3]], "presence_penalty": 0.5, "stop_token_ids": [4], "min_p": 0.1})",
      R"({"messages": [{"role": "user", "content": [{"type": "text", "text": "hé"}]},
          {"role": "assistant", "tool_calls": [{"id": "1", "type": "function", "function":
          {"name": "f", "arguments": "{}"}}]}, {"role": "tool", "tool_call_id": "1", "content": ""}],
          "tools": [{"type": "function", "function": {"name": "f", "parameters": {}}}],
          "tool_choice": "required", "chat_template_kwargs": {"enable_thinking": true}})",
      R"({"messages": [{"role": "user", "content": "a"}], "logprobs": true, "top_logprobs": 2,
          "response_format": {"type": "json_schema", "json_schema": {"schema": {"type": "null"}}}})",
      R"({"instructions": "a", "input": [{"role": "user", "content": [{"type": "input_text",
          "text": "b"}]}, {"type": "reasoning", "summary": []}, {"type": "custom_tool_call",
          "call_id": "1", "name": "g", "input": "c"}, {"type": "custom_tool_call_output",
          "call_id": "1", "output": "d"}], "tools": [{"type": "custom", "name": "g"}, {"type":
          "namespace", "name": "n", "tools": [{"type": "function", "name": "f", "parameters": {}}]}],
          "text": {"format": {"type": "json_schema", "schema": {}}}, "reasoning": {"effort": "low"}})",
      R"({"system": "a", "messages": [{"role": "assistant", "content": [{"type": "thinking",
          "thinking": "", "signature": "nibble:YQ=="}, {"type": "tool_use", "id": "1", "name": "f",
          "input": {}}]}, {"role": "user", "content": [{"type": "tool_result", "tool_use_id": "1",
          "content": [{"type": "tool_reference", "tool_name": "g"}]}]}], "tools": [{"name": "f",
          "input_schema": {}}, {"name": "g", "defer_loading": true}], "stop_sequences": ["x"],
          "thinking": {"type": "enabled", "budget_tokens": 2}, "truncate_prompt_tokens": 9})",
      Serialized(R"(token_ids: [1, 2] temperature: 0.5 top_k: 3 logit_bias {key: 1 value: 2} n: 2
          max_tokens: 5 min_tokens: 1 stop: "x" logprobs: true top_logprobs: 2 cache_salt: "s")"),
      Serialized(R"(chat {messages {role: "user" content: "a"} tool_choice {name: "f"}
          tools {name: "f" parameters_json: "{}"} template_arguments_json: "{\"a\": 1}"})"),
      Serialized(R"(prompt: "a" request_id: "r" output_format {choices: ["a", "b"]})"),
      ("POST /v1/a%20b?c HTTP/1.1\r\nHost: h\r\nAuthorization: Bearer k\r\nExpect: 100-continue\r\n"
       "Transfer-Encoding: chunked\r\n\r\n2\r\n{}\r\n0\r\n\r\n"
       "GET /health HTTP/1.0\r\nContent-Length: 1\r\nx-request-id: 1\r\n\r\na"),
  };
}

const ServedModel& Model() {
  static const ServedModel model = [] {
    const std::shared_ptr<const Tokenizer> tokenizer = test::LoadFamily("qwen");
    return ServedModel{
        .names = {"m"},
        .backend = std::make_unique<test::FakeBackend>(test::FakeBackend::kDefaultCapacity,
                                                       tokenizer->size()),
        .tokenizer = tokenizer,
        .chat_template = ChatTemplate::Load(FolderCheckpoint(test::FamilyFolder("qwen")),
                                            TemplateSource{"template", kTemplate}, tokenizer)};
  }();
  return model;
}

bool Prepares(GenerationRequest request) {
  if (!CheckOutline(request).ok()) return false;
  absl::StatusOr<ValidRequest> valid = Validate(std::move(request), Model());
  if (!valid.ok() || !Prepare(*valid, /*prefix_cache=*/true).ok()) return false;
  NIBBLE_CHECK(!valid->tokens.prompt.empty() && valid->n > 0);
  NIBBLE_CHECK(Model().CheckTokens("prompt", valid->tokens.prompt).ok());
  return true;
}

bool PreparesAsJson(openai::Route route, std::string_view body) {
  absl::StatusOr<openai::Request> request = openai::ParseRequest(route, body);
  if (!request.ok()) return false;
  NIBBLE_CHECK(!request->prompts.empty());
  request->settings.prompt = request->prompts[0].text;
  request->settings.token_ids = request->prompts[0].token_ids;
  return Prepares(std::move(request->settings));
}

bool PreparesAsResponse(std::string_view body) {
  static openai::ResponseStore store({});
  absl::StatusOr<openai::ResponseRequest> request = openai::ParseResponseRequest(body, {}, store);
  if (!request.ok()) return false;
  // These members go into an event as they are.
  NIBBLE_CHECK(IsJson("{" + request->echoed + "}") && request->echoed.find('\n') == body.npos);
  return Prepares(std::move(request->settings));
}

bool PreparesAsAnthropic(std::string_view body) {
  absl::StatusOr<anthropic::Request> request = anthropic::ParseRequest(body);
  return request.ok() && Prepares(std::move(request->settings));
}

bool PreparesAsMessage(std::string_view bytes) {
  const grpc::Slice slice(bytes.data(), bytes.size());
  v1::GenerateRequest message;
  if (!Parse(grpc::ByteBuffer(&slice, 1), message).ok()) return false;
  absl::StatusOr<GenerationRequest> request = FromMessage(message);
  return request.ok() && Prepares(*std::move(request));
}

// The path and the body of each whole request.
std::vector<std::string> ReadHttp(std::string_view bytes, size_t piece_bytes) {
  const HttpLimits limits;
  RequestReader reader(limits);
  std::vector<std::string> requests;
  for (size_t at = 0; at < bytes.size(); at += piece_bytes) {
    reader.Append(bytes.substr(at, piece_bytes));
    using enum RequestReader::Event;
    for (auto event = reader.Read(); event != kNeedsMore; event = reader.Read()) {
      if (event == kRefused) return requests;
      if (event != kComplete) continue;
      requests.push_back(reader.head().path);
      requests.push_back(reader.Finish());
    }
  }
  return requests;
}

bool Run(std::string_view input) {
  const std::vector<std::string> requests = ReadHttp(input, input.size());
  NIBBLE_CHECK(requests == ReadHttp(input, 7));
  return !requests.empty() || PreparesAsJson(openai::Route::kChat, input) ||
         PreparesAsJson(openai::Route::kCompletions, input) || PreparesAsResponse(input) ||
         PreparesAsAnthropic(input) || PreparesAsMessage(input);
}

}  // namespace

const Target kRequests{"requests", Seeds, Run};

}  // namespace nibble::fuzz
