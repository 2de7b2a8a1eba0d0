// From the body of an OpenAI request to the protocol-neutral one.
#include <string>

#include "server/openai/request.h"
#include "tests/support/status.h"

namespace nibble::test {
namespace {

using openai::Route;
using ::testing::ElementsAre;
using ::testing::FieldsAre;
using ::testing::IsEmpty;
using ::testing::Pair;
using ::testing::VariantWith;

absl::StatusOr<openai::Request> Completions(const std::string& fields) {
  return openai::ParseRequest(Route::kCompletions, R"({"prompt": "x", )" + fields + "}");
}

absl::StatusOr<openai::Request> Chat(const std::string& fields) {
  return openai::ParseRequest(
      Route::kChat, R"({"messages": [{"role": "user", "content": "x"}], )" + fields + "}");
}

GenerationRequest Settings(const absl::StatusOr<openai::Request>& request) {
  return request.value().settings;
}

std::string Repeat(const std::string& text, int count) {
  std::string all;
  while (count-- > 0) all += text;
  return all;
}

TEST(OpenAiRequest, CarriesEverySetting) {
  const std::string fields = R"(
      "model": "m", "request_id": "r", "n": 3, "temperature": 0, "top_k": 4, "top_p": 0.5,
      "min_p": 0.25, "repetition_penalty": 1.5, "presence_penalty": -1, "frequency_penalty": 2,
      "logit_bias": {"7": -100, "12": 0.5}, "seed": 18446744073709551615, "max_tokens": 9,
      "min_tokens": 2, "stop": ["a", "b"], "stop_token_ids": [5], "ignore_eos": true,
      "cache_salt": "s", "priority": -6)";
  for (const GenerationRequest& got : {Settings(Completions(fields)), Settings(Chat(fields))}) {
    EXPECT_THAT(std::tie(got.model, got.request_id, got.n, got.cache_salt, got.priority),
                FieldsAre("m", "r", 3, "s", -6));
    EXPECT_THAT(std::tie(got.sampling.temperature, got.sampling.top_k, got.sampling.top_p,
                         got.sampling.min_p, got.seed),
                FieldsAre(0, 4, 0.5, 0.25, UINT64_MAX));
    EXPECT_THAT(std::tie(got.sampling.repetition_penalty, got.sampling.presence_penalty,
                         got.sampling.frequency_penalty),
                FieldsAre(1.5, -1, 2));
    EXPECT_THAT(got.logit_bias, ElementsAre(Pair(7, -100), Pair(12, 0.5)));
    EXPECT_THAT(
        std::tie(got.max_tokens, got.min_tokens, got.stop, got.stop_token_ids, got.ignore_eos),
        FieldsAre(9, 2, ElementsAre("a", "b"), ElementsAre(5), true));
  }
}

TEST(OpenAiRequest, TakesWhatClientsSend) {
  const std::string unset = R"("temperature": null, "max_tokens": null, "stop": null, "seed": null,
      "logprobs": null, "tools": null, "stream_options": null, "response_format": null, "x": null,
      "user": "u", "metadata": {"a": "b"}, "best_of": 1, "suffix": "", "use_beam_search": false)";
  EXPECT_EQ(Settings(Completions(unset)).max_tokens, std::nullopt);
  EXPECT_EQ(Settings(Completions(unset)).fallback_max_tokens, 16);
  EXPECT_EQ(Settings(Chat(unset)).max_tokens, std::nullopt);
  EXPECT_EQ(Settings(Chat(unset)).sampling.temperature, std::nullopt);
  EXPECT_EQ(Settings(Chat(R"("max_completion_tokens": 5.0, "max_tokens": 6)")).max_tokens, 5);
  EXPECT_THAT(Settings(Chat(R"("stop": "\n")")).stop, ElementsAre("\n"));
  EXPECT_THAT(Settings(Chat(R"("stop": "")")).stop, IsEmpty());
  EXPECT_EQ(Settings(Chat(R"("seed": -1)")).seed, UINT64_MAX);
  EXPECT_GT(Settings(Chat(R"("top_p": 0)")).sampling.top_p, 0);
  EXPECT_OK(Completions(R"("n": 2, "best_of": 2)"));
  EXPECT_OK(openai::ParseRequest(Route::kCompletions, "\xEF\xBB\xBF{\"prompt\":\r\n\"x\"}\r\n"));
}

TEST(OpenAiRequest, CarriesAConversation) {
  ASSERT_OK_AND_ASSIGN(const auto request, openai::ParseRequest(Route::kChat, R"({"messages": [
      {"role": "developer", "content": "Be brief."},
      {"role": "user", "name": "Ann", "content": [{"type": "text", "text": "a"},
                                                  {"type": "text", "text": "b"}]},
      {"role": "assistant", "content": null, "reasoning_content": "hm", "annotations": [],
       "tool_calls": [{"id": "1", "type": "function", "function": {"name": "f", "arguments": "{ }"}},
                      {"function": {"name": "g", "arguments": {"z": 1.0, "a": "é"}}}]},
      {"role": "tool", "tool_call_id": "1", "content": "ok"}]})"));
  const std::vector<ChatMessage>& messages = request.settings.chat->messages;
  ASSERT_EQ(messages.size(), 4);
  EXPECT_EQ(messages[0].role, "system");
  EXPECT_THAT(messages[0].content, VariantWith<std::string>("Be brief."));
  EXPECT_EQ(messages[1].name, "Ann");
  EXPECT_THAT(messages[1].content,
              VariantWith<ChatMessage::Parts>(
                  ElementsAre(VariantWith<std::string>("a"), VariantWith<std::string>("b"))));
  EXPECT_EQ(messages[2].content.index(), 0);
  EXPECT_EQ(messages[2].reasoning, "hm");
  EXPECT_THAT(messages[2].tool_calls,
              ElementsAre(ToolCall{"1", "f", "{ }"}, ToolCall{"", "g", R"({"z":1.0,"a":"é"})"}));
  EXPECT_EQ(messages[3].tool_call_id, "1");
  EXPECT_TRUE(request.settings.chat->add_generation_prompt);
  EXPECT_FALSE(Settings(Chat(R"("continue_final_message": true)")).chat->add_generation_prompt);
}

TEST(OpenAiRequest, CarriesToolsAndFormatsWithTheirKeysInOrder) {
  using enum ToolChoice::Mode;
  const std::string schema =
      R"({"type":"object","properties":{"tools":{},"schema":{"const":1e2}}})";
  const std::string tools =
      R"([{"type":"function","function":{"name":"f","parameters":)" + schema + "}}]";
  const GenerationRequest named = Settings(Chat(R"("tools": )" + tools + R"(,
      "tool_choice": {"type": "function", "function": {"name": "f"}}, "parallel_tool_calls": false)"));
  EXPECT_EQ(named.chat->tools, tools);
  EXPECT_THAT(named.tool_choice, FieldsAre(kNamed, ElementsAre("f")));
  EXPECT_FALSE(named.parallel_tool_calls);
  EXPECT_EQ(Settings(Chat(R"("tool_choice": "required")")).tool_choice.mode, kRequired);
  EXPECT_EQ(Settings(Chat(R"("tool_choice": "none")")).tool_choice.mode, kNone);
  EXPECT_THAT(Settings(Chat(R"("tool_choice": {"type": "allowed_tools", "allowed_tools": {
      "mode": "required", "tools": [{"type": "function", "function": {"name": "f"}},
                                    {"type": "function", "name": "g"}]}})"))
                  .tool_choice,
              FieldsAre(kRequired, ElementsAre("f", "g")));
  EXPECT_EQ(Settings(Chat(R"("tools": [])")).chat->tools, "");

  const auto format = [](const std::string& field) { return Settings(Chat(field)).output_format; };
  const auto is_schema = VariantWith<JsonSchemaFormat>(FieldsAre(schema));
  EXPECT_THAT(format(R"("response_format": {"type": "json_schema",
                         "json_schema": {"name": "n", "strict": true, "schema": )" +
                     schema + "}}")
                  .value(),
              is_schema);
  EXPECT_THAT(format(R"("structured_outputs": {"json": )" + schema + "}").value(), is_schema);
  EXPECT_THAT(format(R"("structured_outputs": {"choice": ["a", "b"]})").value(),
              VariantWith<ChoiceFormat>(FieldsAre(ElementsAre("a", "b"))));
  EXPECT_THAT(format(R"("structured_outputs": {"regex": "a+"})").value(),
              VariantWith<RegexFormat>(FieldsAre("a+")));
  EXPECT_TRUE(std::holds_alternative<JsonObjectFormat>(
      format(R"("response_format": {"type": "json_object"})").value()));
  EXPECT_FALSE(format(R"("response_format": {"type": "text"})").has_value());
}

TEST(OpenAiRequest, CarriesTemplateArguments) {
  const auto arguments = [](const char* fields) {
    return Settings(Chat(fields)).chat->template_arguments;
  };
  EXPECT_EQ(arguments(R"("chat_template_kwargs": {"enable_thinking": false})"),
            R"({"enable_thinking":false})");
  EXPECT_EQ(Settings(Chat(R"("reasoning_effort": "low")")).chat->reasoning_effort, "low");
  EXPECT_EQ(Settings(Chat(R"("think": "low")")).chat->reasoning_effort, "low");
  EXPECT_EQ(Settings(Chat(R"("think": false)")).chat->thinking, false);
}

TEST(OpenAiRequest, TakesFieldsThatCannotChangeTheAnswer) {
  EXPECT_OK(Chat(R"("prompt_cache_options": {"mode": "implicit"}, "cache_prompt": false,
      "verbosity": "low", "include_reasoning": true, "add_special_tokens": false, "mirostat": 0,
      "mirostat_tau": 5, "repeat_penalty": 1.0, "n_predict": -1, "keep_alive": "5m", "chat_id": "c",
      "options": {"num_ctx": 8192}, "features": {"web_search": false}, "tool_ids": [])"));
}

TEST(OpenAiRequest, TakesHalfAnEmoji) {
  EXPECT_THAT(Settings(Chat(R"("stop": ["\ud83c.", "\udf0a\ud83c\udf0a", "\\ud83c"])")).stop,
              ElementsAre("\uFFFD.", "\uFFFD\U0001F30A", "\\ud83c"));
}

TEST(OpenAiRequest, RefusesTextOrCallsUnderAMistypedKey) {
  const auto message = [](const std::string& role, const std::string& members) {
    return Chat(R"("messages": [{"role": ")" + role + "\", " + members + "}]");
  };
  for (const char* role : {"system", "developer", "user", "assistant", "tool"}) {
    EXPECT_THAT(message(role, R"("Content": "a")"), FailsWith(R"(unknown key "Content")"));
    EXPECT_THAT(message(role, R"("contnet": "a")"), FailsWith(R"(unknown key "contnet")"));
    EXPECT_THAT(message(role, R"("content": "", "text": "a")"), FailsWith(R"(key "text")"));
    EXPECT_THAT(message(role, R"("content": null, "parts": [{"text": "a"}])"), FailsWith("parts"));
    EXPECT_THAT(message(role, R"("content": " \n", "text": "a")"), FailsWith(R"(key "text")"));
    const auto part = [&](const std::string& members) {
      return message(
          role, R"("content": [{"type": "text", "text": "a"}, {"type": "text", )" + members + "}]");
    };
    EXPECT_THAT(part(R"("text": "", "content": "b")"), FailsWith(R"(unknown key "content")"));
    EXPECT_THAT(part(R"("text": " ", "Text": "b")"), FailsWith(R"(unknown key "Text")"));
    EXPECT_THAT(part(R"("content": "b")"), FailsWith("text"));
    EXPECT_OK(part(R"("text": "b", "note": "c")"));
    EXPECT_OK(part(R"("text": " ", "cache_control": {"type": "ephemeral"})"));
    EXPECT_THAT(Settings(message(role, R"("content": " ")")).chat->messages[0].content,
                VariantWith<std::string>(" "));
    EXPECT_OK(message(role, R"("content": "a", "text": "a", "note": "b")"));
    EXPECT_OK(message(role, R"("content": "", "id": "m1", "done": true)"));
  }
  EXPECT_OK(message("assistant", R"("content": "", "note": "b")"));
  EXPECT_THAT(message("assistant", R"("content": "a", "toolCalls": [{}])"), FailsWith("toolCalls"));
  EXPECT_THAT(
      message("assistant", R"("tool_calls": [{"function": {"name": "f", "args": {"a": 1}}}])"),
      FailsWith(R"(has no arguments, but has the unknown key "args")"));
  EXPECT_THAT(Settings(message("assistant", R"("refusal": "No.")")).chat->messages[0].content,
              VariantWith<std::string>("No."));
}

TEST(OpenAiRequest, RefusesByName) {
  const auto message = [](const std::string& members) {
    return R"("messages": [{"role": "user", )" + members + "}]";
  };
  for (const auto& [fields, error] : std::vector<std::pair<std::string, std::string>>{
           {R"("temperature": "hot")", "temperature must be a number"},
           {R"("max_tokens": 1.5)", "max_tokens must be an integer"},
           {R"("n": 4294967297)", "n is out of range"},
           {R"("stream": 1)", "stream must be true or false"},
           {R"("stream_options": true)", "stream_options must be an object"},
           {R"("stop": [1])", "stop[0] must be a string"},
           {R"("logit_bias": {"the": 1})", "logit_bias must have token ids as keys"},
           {R"("messages": [])", "messages must have at least 1"},
           {R"("messages": [null])", "messages[0].role is missing"},
           {message(R"("content": 1)"), "messages[0].content must be a string or a list"},
           {message(R"("content": [{"type": "image_url"}])"), "content[0].image_url is missing"},
           {message(R"("content": [{"type": "file"}])"), R"(content[0].type is "file")"},
           {R"("tools": 1)", "tools must be a list"},
           {R"("tool_choice": "any")", "tool_choice must be auto, none, required or a function"},
           {R"("chat_template_kwargs": [])", "chat_template_kwargs must be an object"},
           {R"("response_format": {"type": "yaml"})", "response_format.type must be"},
           {R"("response_format": {"type": "json_schema"})", "json_schema.schema is missing"},
           {R"("structured_outputs": {"grammar": "a"})", R"(but has "grammar")"},
           {R"("mirostat": 2)", "mirostat is not supported"},
           {R"("options": {"temperature": 1})", R"(options: the field "temperature")"},
           {R"("features": {"web_search": true})", "web_search"},
           {R"("structured_outputs": {"json": {}, "choice": []})", "another output format"},
           {R"("best_of": 2)", "best_of is not supported"},
           {R"("echo": true)", "echo is not supported"},
           {R"("temprature": 1)", R"("temprature" is unknown)"},
           {R"("seed": 1,)", "not valid JSON"},
           {R"("top_p": NaN)", "not valid JSON"},
           {R"("top_p": 1e999)", "not valid JSON"},
           {"\"user\": \"\xE9\"", "UTF-8"}}) {
    EXPECT_THAT(Chat(fields), FailsWith(error)) << fields;
  }
  EXPECT_THAT(Completions(R"("prompt": null)"), FailsWith("prompt is missing"));
  EXPECT_THAT(Completions(R"("prompt": [])"), FailsWith("prompt must not be empty"));
  EXPECT_THAT(Completions(R"("prompt": ["a", ""])"), FailsWith("prompt[1] must not be empty"));
  EXPECT_THAT(Completions(R"("prompt": [1, "a"])"), FailsWith("prompt[1] must be an integer"));
  EXPECT_THAT(Completions(R"("logprobs": 21)"), FailsWith("logprobs must be from 0 to 20"));
  EXPECT_THAT(openai::ParseRequest(Route::kChat, ""), FailsWith("not valid JSON"));
  EXPECT_THAT(openai::ParseRequest(Route::kChat, "[]"), FailsWith("must be a JSON object"));
}

TEST(OpenAiRequest, LimitsNestingValuesAndPrompts) {
  const auto nested = [](int depth) {
    return Chat(R"("tools": )" + Repeat("[", depth - 1) + Repeat("]", depth - 1));
  };
  EXPECT_OK(nested(128));
  EXPECT_THAT(nested(129), FailsWith("at most 128 levels"));
  EXPECT_THAT(nested(1'000'000), FailsWith("at most 128 levels"));

  const auto values = [](int count) {
    return Completions(R"("metadata": [0)" + Repeat(",0", count - 4) + "]");
  };
  EXPECT_OK(values(1 << 20));
  EXPECT_THAT(values((1 << 20) + 1), FailsWith("at most 1048576 JSON values"));

  const auto prompts = [](int count, const std::string& n) {
    return Completions(R"("n": )" + n + R"(, "prompt": [[1])" + Repeat(",[1]", count - 1) + "]");
  };
  EXPECT_OK(prompts(1024, "1"));
  EXPECT_THAT(prompts(1025, "1"), FailsWith("at most 1024 prompts when n is 1, but has 1025"));
  EXPECT_THAT(prompts(9, "128"), FailsWith("at most 8 prompts"));
}

}  // namespace
}  // namespace nibble::test
