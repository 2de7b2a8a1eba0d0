// Harmony's messages, however the answer is split.
#include <gtest/gtest.h>

#include <random>
#include <string>
#include <vector>

#include "server/parse/json_text.h"
#include "tests/server/parse/parse.h"

namespace nibble::test {
namespace {

constexpr char kHarmony[] = "<|channel|> <|message|> <think> <tool_call>";

std::string Thought(const std::string& text) {
  return "<|channel|>analysis<|message|>" + text + "<|end|><|start|>assistant";
}
std::string Final(const std::string& text) { return "<|channel|>final<|message|>" + text; }
std::string Call(const std::string& name, const std::string& body) {
  return "<|channel|>commentary to=functions." + name + " <|constrain|>json<|message|>" + body;
}

TEST(Harmony, ChannelsAreReasoningAndText) {
  const AnswerForm form = Form(kHarmony);
  ASSERT_EQ(form.dialect.name, "harmony");
  EXPECT_EQ(Parse(form, Thought("\nA < b.\n") + Final(" Yes. ")), "(A < b.) Yes. ");
  EXPECT_EQ(Parse(form, Thought("A.") + Thought("B.") + Final("Yes.")), "(A.\nB.)Yes.");
  EXPECT_EQ(Parse(form, Final(R"({"name": "f"} <think>)")), R"({"name": "f"} <think>)");
  const std::string preamble = "<|channel|>commentary<|message|>Wait.<|end|><|start|>assistant";
  EXPECT_EQ(Parse(form, preamble + Thought("Hm.") + Final("Yes.")), "(Hm.)Wait.Yes.");
  EXPECT_EQ(Parse(form, Thought("Hm.") + preamble + Call("f", "{}")), "(Hm.)Wait.<f {}>");
}

TEST(Harmony, AHeaderMaySlip) {
  for (const std::string rest : {
           "<|end|><|start|>assistant<|channel|>commentary<|channel|>final<|message|>",
           "<|end|><|start|>assistant<|channel|>commentary to=assistant<|channel|>final<|message|>",
           "<|end|><|start|>assistant<|channel|>final <|constrain|>json<|message|>",
           "<|end|>\n<|start|>assistant<|message|>",
           "<|end|><|channel|>final<|message|>",
           "<|start|>assistant<|channel|>final<|message|>",
           "<|channel|>final<|message|>",
           "<|end|>",
       }) {
    EXPECT_EQ(Parse(Form(kHarmony), "<|channel|>analysis<|message|>Hm." + rest + "Yes."),
              "(Hm.)Yes.");
  }
  EXPECT_EQ(Parse(Form(kHarmony), "<|channel|>final Yes, it is."), " Yes, it is.");
}

TEST(Harmony, AnAnswerMayGoOnInsideABody) {
  AnswerForm form = Form(kHarmony);
  EXPECT_EQ(Parse(form, " to=5 is wrong."), " to=5 is wrong.");
  form.in_text = true;
  EXPECT_EQ(Show(ParseInPieces(form, " to=5", 1, /*cut_off=*/true)), " to=5");
  form.in_reasoning = true;
  EXPECT_EQ(Parse(form, "Hm.<|end|><|start|>assistant" + Final("Yes.")), "(Hm.)Yes.");
}

TEST(Harmony, ACallHasManyHeaders) {
  for (const std::string channel : {"<|channel|>commentary", "<|channel|>analysis"}) {
    for (const std::string type : {"", " json", " <|constrain|>json", "<|constrain|> json"}) {
      for (const std::string& start :
           {channel + " to=functions.f", " to=functions.f" + channel, channel + " to=f"}) {
        EXPECT_EQ(Parse(Form(kHarmony), Thought("Hm.") + start + type + R"(<|message|>{"n": 1})"),
                  R"((Hm.)<f {"n": 1}>)");
      }
    }
  }
  AnswerForm form = Form(kHarmony);
  form.tools["f é"] = {};
  EXPECT_EQ(Parse(form, Call("f é", "{}")), "<f é {}>");
  EXPECT_EQ(Parse(form, Call("un.listed", "{}")), "<un.listed {}>");
}

TEST(Harmony, ArgumentsAreMendedOrComeBackAsText) {
  const AnswerForm form = Form(kHarmony);
  EXPECT_EQ(Parse(form, Call("now", "")), "<now {}>");
  EXPECT_EQ(Parse(form, Call("f", R"({"s": "<|end|>"}})")), R"(<f {"s": "<|end|>"}>)");
  EXPECT_EQ(Parse(form, Call("f", R"({"n": 1)")), R"(<f {"n": 1}>)");
  EXPECT_EQ(Parse(form, Call("f", "{}<|end|><|start|>assistant") + Call("now", "{}")),
            "<f {}><now {}>");
  EXPECT_EQ(Parse(form, Call("f", "print(1)")), "print(1)");
  EXPECT_EQ(Parse(form, Call("f", R"({"n": 1}, "b": true})")), R"({"n": 1}, "b": true})");
  EXPECT_EQ(Parse({.dialect = form.dialect}, Call("f", "{}")), "{}");
}

TEST(Harmony, AnAnswerThatIsCutOffHasNoCallAndNoHeader) {
  const auto cut = [](const std::string& answer) {
    return Show(ParseInPieces(Form(kHarmony), answer, 1, /*cut_off=*/true));
  };
  EXPECT_EQ(cut(Call("f", R"({"n": 1)")), R"({"n": 1)");
  EXPECT_EQ(cut(Call("now", "")), "");
  EXPECT_EQ(cut(Thought("Hm.") + "<|channel|>commentary to"), "(Hm.)");
  EXPECT_EQ(cut(" to=functions.no"), "");
}

TEST(Harmony, AfterSpecialTokensASpelledHeaderIsText) {
  const AnswerForm form = Form(kHarmony);
  const std::string quoted = "<|end|><|start|>assistant" + Call("now", "{}");
  AnswerParser parser(form);
  AnswerParts parts;
  for (const char* channel : {"analysis", "final"}) {
    parser.PushControl("<|channel|>", parts);
    parser.Push(channel, parts);
    parser.PushControl("<|message|>", parts);
    parser.Push(quoted, parts);
    parser.PushControl("<|end|>", parts);
  }
  parser.Finish(parts);
  EXPECT_EQ(Show(parts), "(" + quoted + ")" + quoted);
}

TEST(Harmony, ASpecialTokenEndsABrokenCallsMessage) {
  const AnswerForm form = Form(kHarmony);
  AnswerParser parser(form);
  AnswerParts parts;
  parser.Push(Call("f", R"({"s": "a)"), parts);
  parser.PushControl("<|end|>", parts);
  parser.Push("<|start|>assistant" + Thought("Hm.") + Final("Yes."), parts);
  parser.Finish(parts);
  EXPECT_EQ(parts.reasoning, "Hm.");
  EXPECT_TRUE(parts.text.ends_with("Yes.")) << parts.text;
  EXPECT_EQ(parts.text.find("<|"), std::string::npos) << parts.text;
}

TEST(Harmony, AValueIsPassedOnAsItIs) {
  AnswerForm form = Form(kHarmony);
  form.kind = AnswerForm::Kind::kValue;
  EXPECT_EQ(Parse(form, Thought("Hm.") + Final("\n\"<|end|>\" ")), "(Hm.)\n\"<|end|>\" ");
}

TEST(Harmony, RandomAnswersDoNotDependOnTheirSplitting) {
  const std::vector<std::string> words = {
      Thought("a"),  Final("é"), Call("f", ""), "<|start|>", "<|channel|>",
      "<|message|>", "<|end|>",  "<|call|>",    " to=",      "functions.f",
      "analysis",    "json",     " ",           "{",         "}",
      "\"n\": ",     "1",        "\"",          "<"};
  const AnswerForm form = Form(kHarmony);
  std::mt19937 random(1);
  for (int round = 0; round < 3000; ++round) {
    std::string answer;
    for (int count = 0; count < 10; ++count) answer += words[random() % words.size()];
    Parse(form, answer);
    const AnswerParts parts = ParseInPieces(form, answer, 1);
    for (const ToolCall& call : parts.tool_calls)
      EXPECT_TRUE(IsJsonObject(call.arguments)) << answer;
    std::string sourced;
    for (const auto [begin, end] : parts.text_sources) sourced += answer.substr(begin, end - begin);
    EXPECT_EQ(sourced, parts.text) << answer;
  }
}

}  // namespace
}  // namespace nibble::test
