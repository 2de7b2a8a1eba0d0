// Conversations from end to end: the template, the parsers and the grammar together.
#include <google/protobuf/unknown_field_set.h>

#include <string>
#include <vector>

#include "tests/server/service/openai_harness.h"

namespace nibble::test {
namespace {

using ::testing::AllOf;
using ::testing::ElementsAreArray;
using ::testing::HasSubstr;

// It knows of Qwen's markers, which here are plain bytes.
constexpr char kTemplate[] = R"({# <think> <tool_call> #}{{ '<s>' }}
{%- for m in messages %}
{% if m.role == 'critic' %}{{ raise_exception('No critics') }}{% endif %}
{{ m.content }}<end>
{%- endfor %}
{% if opens %}<think>{% endif %})";
// As Qwen3.5's ends: within the reasoning, or after an empty one.
constexpr char kThinkingTemplate[] = R"({# <tool_call> #}{{ messages[0].content }}
{{- '<think>\n\n</think>\n\n' if enable_thinking is false else '<think>\n' }})";
constexpr char kXmlCall[] =
    "<tool_call>\n<function=f>\n<parameter=n>\nTrue\n</parameter>\n</function>\n</tool_call>";
constexpr char kQuestion[] = R"(messages {role: "user" content: "Hi"})";
constexpr char kTool[] = R"(tools {name: "f" parameters_json:
    '{"properties": {"n": {"type": "boolean"}}, "required": ["n"]}'})";

class Chat : public OpenAiTest {
 protected:
  Chat() { chat_template_ = kTemplate; }

  // The model says this, as far as it is allowed to.
  void Say(std::string_view text, bool ends = true) const {
    std::vector<TokenId> tokens;
    for (const char byte : text) tokens.push_back(Byte(byte));
    if (ends) tokens.push_back(kEos);
    backend_->Script(tokens);
  }

  v1::GenerateResponse Ask(const std::string& chat, const std::string& fields = "") {
    const Reply reply =
        GenerateBothWays(Request(absl::StrCat("seed: 1 chat {", kQuestion, chat, "}", fields)));
    EXPECT_OK(reply.status);
    return reply.answer;
  }
};

TEST_F(Chat, RunsTheIdsThatTokenizeGivesWithOneBos) {
  Start();
  backend_->Script({kHello, kWorld, kSecondEos});
  v1::TokenizeRequest request;
  *request.mutable_chat() = Request(R"(chat {messages {role: "user" content: "<end>"}})").chat();
  v1::TokenizeResponse response;
  grpc::ClientContext context;
  ASSERT_OK(FromGrpc(stub_->Tokenize(&context, request, &response)));
  EXPECT_THAT(response.token_ids(), ElementsAreArray({kBos, kSpace, Byte('<'), Byte('e'), Byte('n'),
                                                      Byte('d'), Byte('>'), kSecondEos}));
  const v1::GenerateResponse answer = Ask("");
  EXPECT_EQ(answer.usage().prompt_tokens(), 5);
  EXPECT_EQ(answer.text(), "Hello world");
}

TEST_F(Chat, ARefusalHasTheTemplatesWordsOnBothPorts) {
  Start();
  const Reply reply = GenerateStream(Request(R"(chat {messages {role: "critic"}})"));
  EXPECT_THAT(reply.status, HasCode(absl::StatusCode::kInvalidArgument));
  EXPECT_THAT(reply.status, FailsWith("No critics"));
  const HttpReply http = Post(kChat, R"({"messages": [{"role": "critic"}], "stream": true})");
  EXPECT_EQ(http.status, 400);
  EXPECT_THAT(http.body, HasSubstr("No critics"));
  EXPECT_TRUE(AwaitRequests("refused", 2));
}

TEST_F(Chat, ReasoningAndCallsHaveTheirOwnFields) {
  Start();
  Say("<think>\nHm.\n</think>\n\nSure.\n<tool_call>\n"
      R"({"name": "f", "arguments": {"n": true}})"
      "\n</tool_call>");
  const v1::GenerateResponse answer = Ask(kTool);
  EXPECT_EQ(answer.reasoning(), "Hm.");
  EXPECT_EQ(answer.text(), "Sure.");
  ASSERT_EQ(answer.tool_calls_size(), 1);
  EXPECT_EQ(answer.tool_calls(0).arguments_json(), R"({"n": true})");
  EXPECT_EQ(answer.finish_reason(), v1::FINISH_REASON_TOOL_CALLS);

  const JsonNode choice = At(Whole(kChat, R"("messages": [{"role": "user", "content": "Hi"}],
      "tools": [{"type": "function", "function": {"name": "f"}}])"),
                             "choices.0");
  EXPECT_EQ(TextAt(choice, "message.reasoning_content"), "Hm.");
  EXPECT_EQ(TextAt(choice, "message.content"), "Sure.");
  EXPECT_EQ(TextAt(choice, "message.tool_calls.0.function.name"), "f");
  EXPECT_EQ(TextAt(choice, "finish_reason"), "tool_calls");
}

TEST_F(Chat, XmlCallsFollowReasoningThatThePromptOpened) {
  chat_template_ = kThinkingTemplate;
  Start();
  for (const char* end : {"\n</think>\n\n", "\n\n"}) {
    Say(absl::StrCat("Hm.", end, kXmlCall, "\n", kXmlCall));
    const v1::GenerateResponse answer = Ask(kTool);
    EXPECT_EQ(answer.reasoning(), "Hm.");
    EXPECT_EQ(answer.text(), "");
    ASSERT_EQ(answer.tool_calls_size(), 2);
    EXPECT_EQ(answer.tool_calls(1).arguments_json(), R"({"n": true})");
    EXPECT_EQ(answer.finish_reason(), v1::FINISH_REASON_TOOL_CALLS);
    EXPECT_EQ(Ask(absl::StrCat(kTool, "parallel_tool_calls: false")).tool_calls_size(), 1);
  }
}

TEST_F(Chat, ACallWithinReasoningThatIsCutOffStaysReasoning) {
  chat_template_ = kThinkingTemplate;
  Start();
  const std::string draft = absl::StrCat("Say ", kXmlCall);
  Say(draft + " or not");
  const v1::GenerateResponse answer = Ask(kTool, absl::StrCat(" max_tokens: ", draft.size()));
  EXPECT_EQ(answer.reasoning(), draft);
  EXPECT_EQ(answer.tool_calls_size(), 0);
  EXPECT_EQ(answer.finish_reason(), v1::FINISH_REASON_LENGTH);
}

TEST_F(Chat, WithoutThinkingAnXmlCallStreamsAfterTheText) {
  chat_template_ = kThinkingTemplate;
  Start();
  Say(absl::StrCat("Sure.\n\n", kXmlCall));
  std::string text, arguments, finish;
  for (const JsonNode& event : Events(kChat, R"("messages": [{"role": "user", "content": "Hi"}],
      "reasoning_effort": "none", "tools": [{"type": "function", "function": {"name": "f",
      "parameters": {"properties": {"n": {"type": "string"}}}}}])")) {
    const JsonNode choice = At(event, "choices.0"), delta = choice["delta"];
    EXPECT_FALSE(delta["reasoning"].present());
    text += delta["content"].GetOr<std::string>("").value();
    if (delta["tool_calls"].present()) {
      arguments += TextAt(delta, "tool_calls.0.function.arguments");
    }
    finish += choice["finish_reason"].GetOr<std::string>("").value();
  }
  EXPECT_EQ(text, "Sure.");
  EXPECT_EQ(arguments, R"({"n": "True"})");
  EXPECT_EQ(finish, "tool_calls");
}

TEST_F(Chat, ToolChoiceHoldsWhetherThePromptOpensOrClosesTheReasoning) {
  chat_template_ = kThinkingTemplate;
  Start();
  const std::string unthinking = R"( template_arguments_json: '{"enable_thinking": false}')";
  for (const char* choice : {R"(tool_choice {name: "f"})",
                             "tool_choice {mode: MODE_REQUIRED} parallel_tool_calls: false"}) {
    Say(absl::StrCat("Hm.\n</think>\n\n", kXmlCall));
    for (const bool thinks : {true, false}) {
      const v1::GenerateResponse answer =
          Ask(absl::StrCat(kTool, choice, thinks ? "" : unthinking));
      EXPECT_EQ(answer.reasoning(), thinks ? "Hm." : "");
      EXPECT_EQ(answer.text(), "");
      ASSERT_EQ(answer.tool_calls_size(), 1);
      EXPECT_EQ(answer.tool_calls(0).name(), "f");
    }
  }
  EXPECT_EQ(Ask(absl::StrCat(kTool, "tool_choice {mode: MODE_NONE}")).text(),
            "<function=f>\n<parameter=n>\nTrue\n</parameter>\n</function>\n");
}

TEST_F(Chat, MediaAreRefusedByNameOnEveryRoute) {
  Start();
  const auto expect_refusal = [&](const char* path, const std::string& fields,
                                  const std::string& name) {
    for (const char* stream : {"true", "false"}) {
      const HttpReply reply = Post(path, absl::StrCat("{", fields, R"(, "stream": )", stream, "}"));
      EXPECT_EQ(reply.status, 400) << fields;
      EXPECT_THAT(reply.body, AllOf(HasSubstr(name), HasSubstr("unsupported_parameter")));
    }
  };
  for (const char* role : {"system", "user", "assistant", "tool"}) {
    const auto message = [&](const std::string& members) {
      return absl::StrCat(R"("messages": [{"role": ")", role, "\", ", members, "}]");
    };
    for (const std::string kind : {"image", "image_url", "audio", "audio_url", "input_audio",
                                   "video", "video_url", "file"}) {
      const std::string media = "\"" + kind + R"(": {"url": "data:;base64,AA=="})";
      const std::string typed = R"({"type": ")" + kind + "\", " + media + "}";
      expect_refusal(kChat,
                     message(R"("content": [{"type": "text", "text": "Hi"}, )" + typed + "]"),
                     kind == "image_url" ? "messages[0].content[1].image_url.url is an image, but"
                                         : R"(messages[0].content[1].type is \")" + kind);
      expect_refusal(kChat, message(R"("content": [{)" + media + "}]"), "content[0]." + kind);
      expect_refusal(kChat, message(R"("content": [{"type": "text", "text": "", )" + media + "}]"),
                     "content[0]." + kind);
      expect_refusal(kChat, message(R"("content": )" + typed), "content." + kind);
      expect_refusal(kChat, message(R"("content": "Hi", )" + media), "messages[0]." + kind);
    }
    expect_refusal(kChat, message(R"("content": "Hi", "images": ["AA=="])"), "messages[0].images");
  }
  expect_refusal(kCompletions, R"("prompt": "Hi", "multi_modal_data": {"image": "AA=="})",
                 "multi_modal_data");
  expect_refusal(kCompletions, R"("prompt": {"multi_modal_data": {}})", "prompt.multi_modal_data");
  expect_refusal(kCompletions, R"("prompt": ["Hi", {"video_url": {}}])", "prompt[1].video_url");
  expect_refusal(kCompletions, R"("prompt": "Hi", "images": ["AA=="])", "images");
  for (const std::string path : {"/v1/audio/transcriptions", "/v1/images/edits"}) {
    const HttpReply reply = Post(path, "{}");
    EXPECT_EQ(reply.status, 404);
    EXPECT_THAT(reply.body, HasSubstr(path));
  }
  Whole(kChat, R"("messages": [{"role": "user", "content": "Hi", "images": [], "audio": null}],
                  "max_tokens": 1)");
}

// Message has no field for audio or video, so they could come only in a later release's.
TEST_F(Chat, NoRpcDropsAPartOfAMessage) {
  Start();
  v1::GenerateRequest generate = Request(absl::StrCat("chat {", kQuestion, "}"));
  v1::Message& message = *generate.mutable_chat()->mutable_messages(0);
  message.GetReflection()->MutableUnknownFields(&message)->AddLengthDelimited(99, "a video");
  v1::TokenizeRequest tokenize;
  *tokenize.mutable_chat() = generate.chat();
  v1::TokenizeResponse response;
  grpc::ClientContext context;
  for (const absl::Status& status : {Generate(generate).status, GenerateStream(generate).status,
                                     FromGrpc(stub_->Tokenize(&context, tokenize, &response))}) {
    EXPECT_THAT(status, HasCode(absl::StatusCode::kUnimplemented));
    EXPECT_THAT(status, FailsWith("field number 99 of nibble.v1.Message"));
  }
}

TEST_F(Chat, ACallThatDoesNotParseOrIsNotWantedIsText) {
  Start();
  const std::string broken = R"(<tool_call>{"name": "f", "arguments": {,}}</tool_call>)";
  Say(broken);
  EXPECT_EQ(Ask(kTool).text(), broken);
  const std::string whole = R"(<tool_call>{"name": "f"}</tool_call>)";
  Say(whole);
  EXPECT_EQ(Ask(absl::StrCat(kTool, "tool_choice {mode: MODE_NONE}")).text(), R"({"name": "f"})");
}

TEST_F(Chat, AFormatHoldsOnlyAfterTheReasoning) {
  Start();
  Say("Not JSON.</think>", false);
  const v1::GenerateResponse answer = Ask(R"(template_arguments_json: '{"opens": true}')",
                                          R"(output_format {choices: ["yes", "no"]})");
  EXPECT_EQ(answer.reasoning(), "Not JSON.");
  EXPECT_THAT(answer.text(), ::testing::AnyOf("yes", "no"));
  EXPECT_EQ(answer.finish_reason(), v1::FINISH_REASON_EOS);
}

TEST_F(Chat, WithAFormatAndToolsAnAnswerIsAValueOrCalls) {
  chat_template_ = "{# <tool_call> #}{{ messages[0].content }}";
  Start();
  const std::string format = R"(output_format {choices: "yes"})";
  Say(R"(<tool_call>{"name":"f","arguments":{}}</tool_call>)");
  EXPECT_EQ(Ask(kTool, format).tool_calls_size(), 1);
  Say("yes");
  EXPECT_EQ(Ask(kTool, format).text(), "yes");
  const std::string resumed = absl::StrCat("chat {", kQuestion, "continue_final_message: true}");
  EXPECT_THAT(Generate(Request(resumed + format)).status, FailsWith("cannot go with"));
}

TEST_F(Chat, GrpcStreamsACallInPiecesOnlyIfAsked) {
  Start();
  const std::string start = R"(<tool_call>{"name": "f", "arguments": {"s": "a)";
  Say(start + R"(b"}}</tool_call>)");
  const auto request = [](const char* more) {
    return Request(absl::StrCat("chat {", kQuestion, kTool, more, "}"));
  };
  const v1::GenerateResponse whole = GenerateStream(request("")).answer;
  EXPECT_EQ(whole.tool_calls_size(), 1);
  EXPECT_EQ(whole.tool_call_deltas_size(), 0);
  EXPECT_EQ(Generate(request("stream_tool_calls: true")).answer.tool_call_deltas_size(), 0);

  const auto joined = [](const v1::GenerateResponse& answer) {
    std::string text;
    for (const auto& piece : answer.tool_call_deltas()) {
      absl::StrAppend(&text, piece.id(), piece.name(), piece.arguments_json());
    }
    return text;
  };
  v1::GenerateRequest streamed = request("stream_tool_calls: true");
  const v1::GenerateResponse pieces = GenerateStream(streamed).answer;
  ASSERT_EQ(pieces.tool_calls_size(), 1);
  EXPECT_EQ(joined(pieces), pieces.tool_calls(0).id() + R"(f{"s": "ab"})");

  streamed.set_max_tokens(start.size());
  const v1::GenerateResponse cut = GenerateStream(streamed).answer;
  EXPECT_THAT(joined(cut), ::testing::EndsWith(R"(f{"s": "a)"));
  EXPECT_EQ(cut.tool_calls_size(), 0);
  EXPECT_EQ(cut.text(), start);
}

TEST_F(Chat, ARegexAndStopsHoldTogether) {
  chat_template_ = kThinkingTemplate;
  Start();
  Say("Hm.</think>\n\n12-34");
  const std::string format = R"(output_format {regex: "\\d\\d-\\d\\d"})";
  EXPECT_EQ(Ask("", format).text(), "12-34");
  for (const std::string& stop :
       {std::string(" stop: '-'"), absl::StrCat(" stop_token_ids: ", Byte('-'))}) {
    const v1::GenerateResponse answer = Ask("", format + stop);
    EXPECT_EQ(answer.text(), "12");
    EXPECT_EQ(answer.finish_reason(), v1::FINISH_REASON_STOP);
  }
  Say("Hm.</think>\n\n\na");
  EXPECT_EQ(Ask("", R"(output_format {regex: "\\sa"})").text(), "\na");
  EXPECT_EQ(Ask("", R"(output_format {choices: "\na"})").text(), "\na");
}

TEST_F(Chat, LogprobsCoverTheContentAlone) {
  Start();
  Say(absl::StrCat("<think>Hm.</think>\n\u00e9\n", kXmlCall, "!STOP"));
  const std::string fields = R"("messages": [{"role": "user", "content": "Hi"}], "stop": "STOP",
      "tools": [{"function": {"name": "f"}}], "logprobs": true, "include_reasoning": false)";
  const auto bytes_of = [](const std::vector<JsonNode>& answers) {
    std::string bytes;
    for (const JsonNode& answer : answers) {
      const std::vector<JsonNode> scores = At(answer, "choices.0.logprobs.content").Items().value();
      for (const JsonNode& score : scores) bytes += At(score, "bytes.0").Get<int>().value();
    }
    return bytes;
  };
  const JsonNode whole = Whole(kChat, fields), message = At(whole, "choices.0.message");
  EXPECT_EQ(TextAt(message, "content"), "\u00e9\n!");
  EXPECT_EQ(bytes_of({whole}), "\u00e9\n!");
  EXPECT_EQ(bytes_of(Events(kChat, fields)), "\u00e9\n!");
  EXPECT_TRUE(message.Has("refusal"));
  EXPECT_FALSE(message.Has("reasoning"));
}

TEST_F(Chat, AnAnswerHasOneCallIfTheTemplateTakesNoMore) {
  const std::string call = R"(<tool_call>{"name": "f"}</tool_call>)";
  chat_template_ += R"({% if messages[-1].tool_calls | length > 1 %}
      {{ raise_exception('One at a time') }}{% endif %})";
  Start();
  Say(call + call);
  EXPECT_EQ(Ask(kTool).tool_calls_size(), 1);
}

TEST_F(Chat, ANamedToolIsCalledWhateverTheTemplateKnows) {
  chat_template_ = "{{ messages[0].content }}";
  Start();
  const v1::GenerateResponse answer = Ask(absl::StrCat(kTool, R"(tool_choice {name: "f"})"));
  EXPECT_EQ(answer.text(), "");
  ASSERT_EQ(answer.tool_calls_size(), 1);
  EXPECT_EQ(answer.tool_calls(0).name(), "f");
  std::string arguments = answer.tool_calls(0).arguments_json();
  std::erase_if(arguments, ::isspace);
  EXPECT_THAT(arguments, ::testing::AnyOf(R"({"n":true})", R"({"n":false})"));
}

TEST_F(Chat, ATemplateThatCannotBeParsedLeavesPlainPrompts) {
  chat_template_ = "\n{% if %}";
  Start();
  EXPECT_THAT(Generate(Request(absl::StrCat("chat {", kQuestion, "}"))).status,
              FailsWith("line 2"));
  EXPECT_OK(Generate(Request(R"(prompt: "Hi" max_tokens: 2)")).status);
}

}  // namespace
}  // namespace nibble::test
