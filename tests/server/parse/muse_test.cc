// Muse Glimmer's messages and calls, however the answer is split.
#include <gtest/gtest.h>

#include <nlohmann/json.hpp>
#include <random>
#include <string>
#include <vector>

#include "server/parse/json_text.h"
#include "tests/server/parse/parse.h"

namespace nibble::test {
namespace {

constexpr char kMuse[] = "<atem:function_calls> <|eom|> <|message|> <think>";
constexpr char kNext[] = "<|eom|><|start|>assistant";

std::string To(const std::string& recipient, const std::string& body) {
  return " to=" + recipient + "<|message|>" + body;
}
std::string Open(const std::string& key) { return "<atem:parameter name=\"" + key + "\">"; }
std::string Parameter(const std::string& key, const std::string& value) {
  return Open(key) + value + "</atem:parameter>\n";
}
std::string Invoke(const std::string& name, const std::string& parameters = "") {
  return "<atem:invoke name=\"" + name + "\">\n" + parameters + "</atem:invoke>\n";
}
std::string Block(const std::string& calls) {
  return "<atem:function_calls>\n" + calls + "</atem:function_calls>";
}
std::string Call(const std::string& name, const std::string& parameters = "") {
  return To(name, Block(Invoke(name, parameters)));
}

TEST(Muse, TheRecipientSaysWhatABodyIs) {
  const AnswerForm form = Form(kMuse);
  ASSERT_EQ(form.dialect.name, "muse");
  const std::string thought = To("self", "Hm.\n") + kNext;
  EXPECT_EQ(Parse(form, thought + thought + To("user", " Yes. ")), "(Hm.\nHm.) Yes. ");
  EXPECT_EQ(Parse(form, thought + "<|message|>Yes.<|eot|>"), "(Hm.)Yes.");
  EXPECT_EQ(Parse(form, "to=self<|message|>Hm.<|start|>assistant" + To("user", "Yes.")),
            "(Hm.)Yes.");
  EXPECT_EQ(
      Parse(form, To("user", "Wait.") + kNext + Call("now") + kNext + thought + Call("un.listed")),
      "(Hm.)Wait.<now {}><un.listed {}>");
  EXPECT_EQ(Parse(form, Call("now") + kNext + To("user", "Done.")), "Done.<now {}>");
  EXPECT_EQ(Parse(form, " to be continued"), " to be continued");
}

TEST(Muse, TagsInReasoningOrTextAreNoCall) {
  const std::string tags = Block(Invoke("now"));
  EXPECT_EQ(Parse(Form(kMuse), To("self", tags)), "(" + tags + ")");
  EXPECT_EQ(Parse(Form(kMuse), To("user", tags)), tags);
  EXPECT_EQ(Parse({.dialect = ChooseDialect(kMuse)}, Call("now")), tags);
}

TEST(Muse, AStringComesBackAsItWasWritten) {
  for (const std::string& text :
       std::vector<std::string>{"", " a ", "\na\n\n", "42", "null", R"("a\n")", "a <|eom|> b",
                                "</atem:parameter> ends it", "Use " + Open("KEY") + " tags",
                                "\n" + Block(Invoke("f", Parameter("t", "a")))}) {
    EXPECT_EQ(Parse(Form(kMuse), Call("f", Parameter("s", text) + Parameter("n", "1"))),
              R"(<f {"s": )" + nlohmann::json(text).dump() + R"(, "n": 1}>)");
  }
}

TEST(Muse, TheSchemaGivesOtherValuesTheirTypes) {
  EXPECT_EQ(
      Parse(Form(kMuse), Call("f", Parameter("n", "\n-3\n") + Parameter("b", "true") +
                                       Parameter("list", R"([1, "a"])") + Parameter("code", "1") +
                                       Parameter("maybe", "null") + Parameter("either", "1 a"))),
      R"(<f {"n": -3, "b": true, "list": [1, "a"], "code": "1", "maybe": null, "either": "1 a"}>)");
}

TEST(Muse, ASlipWithOneReadingIsMended) {
  const std::string n = Parameter("n", "1"), start = "<atem:invoke name=\"f\">";
  for (const std::string& body :
       {Invoke("f", n), start + n, Block(start + n), start + n + "<|eom|>",
        "\n<atem:function_calls>" + Block(Invoke("f", n + n)),
        Block(Invoke("f", n + "</atem:parameter>") + "</atem:invoke>")}) {
    EXPECT_EQ(Parse(Form(kMuse), To("f", body)), R"(<f {"n": 1}>)");
  }
  EXPECT_EQ(Parse(Form(kMuse), To("now", "")), "<now {}>");
  EXPECT_EQ(Parse(Form(kMuse), To("tools.now", Block(Invoke("now")))), "<now {}>");
  for (const std::string& body :
       {Block(Invoke("f") + Invoke("now")), Block(Invoke("f")) + Block(Invoke("now"))}) {
    EXPECT_EQ(Parse(Form(kMuse), To("f", body)), "<f {}><now {}>");
  }
}

TEST(Muse, ACallWithSeveralReadingsIsText) {
  for (const std::string& body :
       {std::string("print(1)"), Block(Invoke("f", Open("s") + "a\n" + Parameter("n", "1"))),
        Block(Invoke("f", Open("s") + "a\n")), Block(Invoke("f") + Parameter("n", "1")),
        Block(Invoke("f", Parameter("n", "1") + Parameter("n", "2"))),
        Block(Invoke("f", Parameter("s", "a") + "<atem:parameter n>1</atem:parameter>"))}) {
    EXPECT_EQ(Parse(Form(kMuse), To("f", body)), body);
  }
}

TEST(Muse, AHeldToolCountsOnlyWhereAGrammarHasSeenIt) {
  AnswerForm form = Form(kMuse);
  form.tools["f"].held = true;
  EXPECT_EQ(Parse(form, To("now", Block(Invoke("f")))), Block(Invoke("f")));
  EXPECT_EQ(ParseInPieces(form, To("now", Block(Invoke("now") + Invoke("f"))), 1).tool_calls.size(),
            1);
  const std::string list = R"(["\"</atem:parameter></atem:invoke>\\"])";
  EXPECT_EQ(Parse(form, Call("f", Parameter("list", list) + Parameter("s", "\n" + Open("n")))),
            R"(<f {"list": )" + list + R"(, "s": "\n<atem:parameter name=\"n\">"}>)");
}

TEST(Muse, ASpecialTokenEndsABrokenCallsMessage) {
  const AnswerForm form = Form(kMuse);
  const std::string broken = "<atem:invoke name=\"f\">" + Open("s") + "a";
  AnswerParser parser(form);
  AnswerParts parts;
  parser.Push(To("f", broken), parts);
  parser.PushControl("<|eom|>", parts);
  parser.Push("<|start|>assistant" + Call("f", Parameter("s", "b")), parts);
  parser.Finish(parts);
  EXPECT_EQ(Show(parts), broken + R"(<f {"s": "b"}>)");
}

TEST(Muse, AStringStreamsAndACutOffCallIsText) {
  const AnswerForm form = Form(kMuse);
  const std::string body = "<atem:invoke name=\"f\">" + Open("s") + "a\n";
  const AnswerParts parts = ParseInPieces(form, To("f", body), 1, /*cut_off=*/true);
  EXPECT_EQ(Show(parts), body);
  ASSERT_EQ(parts.call_pieces.size(), 1);
  EXPECT_EQ(parts.call_pieces[0].arguments, R"({"s": "a\n)");
  for (const std::string header :
       {" to", " to=us", " to=self", "<|start|>assistant to", " to=now<|message|>"}) {
    EXPECT_EQ(Show(ParseInPieces(form, header, 1, /*cut_off=*/true)), "") << header;
  }
}

TEST(Muse, CallsMayFollowEachOtherBesideAFormat) {
  AnswerForm form = Form(kMuse);
  form.kind = AnswerForm::Kind::kValue;
  EXPECT_EQ(Parse(form, Call("f") + kNext + Call("now")), "<f {}><now {}>");
  EXPECT_EQ(Parse(form, To("user", "\n\"<|eom|>\" ")), "\n\"<|eom|>\" ");
}

TEST(Muse, RandomAnswersDoNotDependOnTheirSplitting) {
  const std::vector<std::string> words = {kNext,
                                          To("self", "a"),
                                          To("user", "é"),
                                          To("f", ""),
                                          Call("now"),
                                          "<atem:invoke name=\"f\">",
                                          Open("s"),
                                          Open("list"),
                                          "</atem:parameter>",
                                          "</atem:invoke>",
                                          "</atem:function_calls>",
                                          "<|message|>",
                                          "\n",
                                          "[1]",
                                          "\"",
                                          "<"};
  AnswerForm form = Form(kMuse);
  std::mt19937 random(1);
  for (int round = 0; round < 3000; ++round) {
    form.tools["f"].held = round % 3 == 0;
    std::string answer = round % 2 == 0 ? To("f", words[5]) + words[6 + random() % 2] : "";
    for (int count = 0; count < 8; ++count) answer += words[random() % words.size()];
    Parse(form, answer);
    for (const ToolCall& call : ParseInPieces(form, answer, 1).tool_calls) {
      EXPECT_TRUE(IsJsonObject(call.arguments)) << answer;
    }
  }
}

}  // namespace
}  // namespace nibble::test
