// Conversations from end to end: the template, the parsers and the grammar together.
#include <string>
#include <vector>

#include "tests/server/service/openai_harness.h"

namespace nibble::test {
namespace {

using ::testing::ElementsAreArray;

// It knows of Qwen's markers, which here are plain bytes.
constexpr char kTemplate[] = R"({# <think> <tool_call> #}{{ '<s>' }}
{%- for m in messages %}
{% if m.role == 'critic' %}{{ raise_exception('No critics') }}{% endif %}
{{ m.content }}<end>
{%- endfor %}
{% if opens %}<think>{% endif %})";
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
  EXPECT_THAT(http.body, ::testing::HasSubstr("No critics"));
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

TEST_F(Chat, ACallThatDoesNotParseOrIsNotWantedIsText) {
  Start();
  const std::string broken = R"(<tool_call>{"name": "f", "arguments": {,}}</tool_call>)";
  Say(broken);
  EXPECT_EQ(Ask(kTool).text(), broken);
  const std::string whole = R"(<tool_call>{"name": "f"}</tool_call>)";
  Say(whole);
  EXPECT_EQ(Ask(absl::StrCat(kTool, "tool_choice {mode: MODE_NONE}")).text(), whole);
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
  Say(R"(<tool_call>{"name":"f","arguments":{}})");
  EXPECT_EQ(Ask(kTool, format).tool_calls_size(), 1);
  Say("yes");
  EXPECT_EQ(Ask(kTool, format).text(), "yes");
  const std::string resumed = absl::StrCat("chat {", kQuestion, "continue_final_message: true}");
  EXPECT_THAT(Generate(Request(resumed + format)).status, FailsWith("cannot go with"));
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
  std::erase(arguments, ' ');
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
