// What tests/templates cannot ask of transformers: files, forms of content, and refusals.
#include "server/template/chat_template.h"

#include <string>

#include "backend/checkpoint/folder_checkpoint.h"
#include "tests/server/text/families.h"
#include "tests/support/status.h"

namespace nibble::test {
namespace {

using Parts = ChatMessage::Parts;

constexpr char kTools[] = R"([{"type": "function", "function": {"name": "f"}}])";

class ChatTemplateTest : public ::testing::Test {
 protected:
  void Write(const std::string& name, std::string_view text) const {
    std::filesystem::create_directories((folder_.path() / name).parent_path());
    WriteFile(folder_.path() / name, text);
  }

  absl::StatusOr<std::unique_ptr<ChatTemplate>> Load() const {
    return ChatTemplate::Load(FolderCheckpoint(folder_.path()), replacement_, tokenizer_);
  }

  absl::StatusOr<std::string> Render(const Conversation& chat) const {
    ASSIGN_OR_RETURN(const auto loaded, Load());
    ASSIGN_OR_RETURN(const MarkedText prompt, loaded->Render(chat));
    return prompt.text;
  }

  std::string Text(const Conversation& chat) const {
    const absl::StatusOr<std::string> text = Render(chat);
    return text.value_or(text.status().ToString());
  }

  const TempFolder folder_;
  const std::shared_ptr<const Tokenizer> tokenizer_ = LoadFamily("llama3");
  const Conversation hello_{.messages = {{"user", "Hello"}}};
  std::optional<TemplateSource> replacement_;
};

TEST_F(ChatTemplateTest, EachPlaceWinsOverTheOneBefore) {
  const Conversation with_tools{.messages = hello_.messages, .tools = kTools};
  EXPECT_TRUE(absl::IsNotFound(Load().status()));
  Write("chat_template.json", R"({"chat_template": "processor"})");
  EXPECT_EQ(Text(hello_), "processor");
  Write("tokenizer_config.json", R"({"chat_template": "string"})");
  EXPECT_EQ(Text(with_tools), "string");
  Write("tokenizer_config.json", R"({"chat_template": [{"name": "rag", "template": "{%"},
      {"name": "tool_use", "template": "listed tools"}, {"name": "default", "template": "listed"}]})");
  EXPECT_EQ(Text(hello_), "listed");
  EXPECT_EQ(Text(with_tools), "listed tools");
  Write("chat_template.jinja", "file");
  EXPECT_EQ(Text(with_tools), "file");
  Write("additional_chat_templates/tool_use.jinja", "file of tools");
  EXPECT_EQ(Text(hello_), "file");
  EXPECT_EQ(Text(with_tools), "file of tools");
  replacement_ = {"mine.jinja", "mine"};
  EXPECT_EQ(Text(with_tools), "mine");
}

TEST_F(ChatTemplateTest, AFileFromWindowsIsLikeAnyOther) {
  Write("chat_template.jinja", "\xEF\xBB\xBF{% if true %}\r\na\r\nb\r\n{% endif %}\r\n");
  EXPECT_EQ(Text(hello_), "a\nb\n");
}

TEST_F(ChatTemplateTest, ABadTemplateIsNamedWithItsLine) {
  Write("tokenizer_config.json", R"({"chat_template": "a\n{{ 1 + }}"})");
  EXPECT_THAT(Load(), FailsWith("tokenizer_config.json: chat_template: line 2"));
  Write("chat_template.jinja", "\n\n\xFF");
  EXPECT_THAT(Load(), FailsWith("chat_template.jinja: line 3"));
  Write("chat_template.jinja", "version https://git-lfs.github.com/spec/v1");
  EXPECT_THAT(Load(), FailsWith("git lfs pull"));
}

TEST_F(ChatTemplateTest, SeesTheNamedTokensUnlessAnArgumentReplacesThem) {
  Write("chat_template.jinja", "{{ [bos_token, eos_token, boi_token, pad_token, add_bos_token] }}");
  Write("tokenizer_config.json", R"({"bos_token": {"content": "B"}, "pad_token": null,
      "add_bos_token": true, "extra_special_tokens": {"boi_token": "I"}})");
  Write("special_tokens_map.json", R"({"bos_token": "old", "eos_token": "E"})");
  EXPECT_EQ(Text(hello_), "['B', 'E', 'I', Undefined, Undefined]");
  EXPECT_EQ(Text({.messages = hello_.messages, .template_arguments = R"({"eos_token": ""})"}),
            "['B', '', 'I', Undefined, Undefined]");
}

TEST_F(ChatTemplateTest, PartsAreJoinedForTheRolesThatCannotTakeThem) {
  Write("chat_template.jinja", R"({% for m in messages %}
{% if m.role == 'system' or m.content is string %}[{{ m.content }}]
{%- else %}[{{ m.content | map(attribute='text') | join('+') }}]{% endif %}{% endfor %})");
  EXPECT_EQ(Text({.messages = {{"system", Parts{"a", "b"}},
                               {"user", Parts{"c", "d"}},
                               {"user", Parts{}}}}),
            "[a\nb][c+d][]");
}

TEST_F(ChatTemplateTest, MissingContentIsEmptyOnlyIfItMustBe) {
  const Conversation chat{.messages = {{.role = "assistant"}}};
  Write("chat_template.jinja", "{{ messages[0].content is defined }}");
  EXPECT_EQ(Text(chat), "False");
  Write("chat_template.jinja", "{{ '<' + messages[0].content + '>' }}");
  EXPECT_EQ(Text(chat), "<>");
}

TEST_F(ChatTemplateTest, RefusesAMalformedConversationByField) {
  Write("chat_template.jinja", "text");
  const auto calling = [](const char* arguments) {
    const ToolCall call{.name = "f", .arguments = arguments};
    return Conversation{.messages = {{"user", "a"}, {.role = "assistant", .tool_calls = {call}}}};
  };
  const auto with = [&](const std::string& arguments) {
    return Conversation{.messages = hello_.messages, .template_arguments = arguments};
  };
  EXPECT_OK(Render(calling("")));
  EXPECT_THAT(Render({}), FailsWith("at least 1 message"));
  EXPECT_THAT(Render({.messages = {{"", "a"}}}), FailsWith("messages[0].role"));
  EXPECT_THAT(Render(with(R"({"messages": []})")), FailsWith("must not set messages"));
  EXPECT_THAT(Render(with(std::string(5000, '['))), FailsWith("nested more than 100"));
  Conversation chat{.messages = hello_.messages, .continue_final_message = true};
  EXPECT_THAT(Render(chat), FailsWith("cannot both be set"));
  chat.add_generation_prompt = false;
  EXPECT_THAT(Render(chat), FailsWith("leaves that message out"));
}

TEST_F(ChatTemplateTest, EarlierArgumentsBecomeAnObjectWhateverTheyAre) {
  Write("chat_template.jinja", "{{ messages[0].tool_calls[0].function.arguments | tojson }}");
  for (const auto& [given, shown] : {
           std::pair{R"({"a": [1, {"b": "cu)", R"({"a": [1, {"b": "cu"}]})"},
           {R"({"a": 1, "b)", R"({"a": 1})"},
           {R"({"a": "\ud83c"})", "{\"a\": \"\uFFFD\"}"},
           {R"("{\"a\": 1}")", R"({"a": 1})"},
           {"{'a': True}", R"({"a": true})"},
           {"{", "{}"},
           {"null", "{}"},
           {"[1]", R"({"invalid_arguments": "[1]"})"},
           {R"({"a": 1}{"b": 2})", R"({"invalid_arguments": "{\"a\": 1}{\"b\": 2}"})"},
       }) {
    const ToolCall call{.name = "f", .arguments = given};
    EXPECT_EQ(Text({.messages = {{.role = "assistant", .tool_calls = {call}}}}), shown);
  }
}

TEST_F(ChatTemplateTest, AnEffortThatIsRefusedBecomesTheNearestLevel) {
  Write("chat_template.jinja",
        R"({% if enable_thinking and reasoning_effort not in ['low', 'medium', 'xhigh'] %}
{{ raise_exception('No such effort') }}{% endif %}{{ reasoning_effort }} {{ enable_thinking }})");
  const auto with = [&](const char* effort, const char* arguments = "") {
    return Text(
        {.messages = hello_.messages, .template_arguments = arguments, .reasoning_effort = effort});
  };
  EXPECT_EQ(with("high"), "xhigh True");
  EXPECT_EQ(with("max"), "xhigh True");
  EXPECT_EQ(with("minimal"), "low True");
  EXPECT_EQ(with("medium"), "medium True");
  EXPECT_EQ(with("none"), "none False");
  EXPECT_EQ(with("low", R"({"reasoning_effort": "high"})"), "xhigh True");
  EXPECT_THAT(with("hihg"), ::testing::HasSubstr("No such effort"));
}

TEST_F(ChatTemplateTest, NoMessageIsLeftOutForItsRole) {
  Write("chat_template.jinja",
        "{% for m in messages if m.role in ['system', 'user', 'document'] %}"
        "{{ m.role }}:{{ m.content }} {% endfor %}");
  EXPECT_EQ(Text({.messages = {{"developer", "a"}, {"user", "b"}}}), "system:a user:b ");
  const auto loaded = Load().value();
  EXPECT_OK(loaded->CheckRoles({.messages = {{"document", "a"}}}));
  EXPECT_THAT(loaded->CheckRoles({.messages = {{"user", "a"}, {"User", "b"}}}),
              FailsWith(R"(messages[1].role is "User")"));
}

TEST_F(ChatTemplateTest, ARefusalOrALimitIsTheCallersFault) {
  for (const auto& [source, text] : {
           std::pair{"{{ raise_exception('No ' ~ messages[0].role) }}", "conversation: No user"},
           {"\n{% macro f() %}{{ f() }}{% endmacro %}{{ f() }}", "line 2"},
           {"{{ 'x' * 100000000 }}", "limit"},
       }) {
    Write("chat_template.jinja", source);
    const absl::Status status = Render(hello_).status();
    EXPECT_TRUE(absl::IsInvalidArgument(status));
    EXPECT_THAT(status, FailsWith(text));
  }
}

}  // namespace
}  // namespace nibble::test
