// Calls with a slip: one reading is mended, and several leave the call as text.
#include <nlohmann/json.hpp>
#include <string>
#include <vector>

#include "absl/strings/str_replace.h"
#include "tests/server/parse/parse.h"

namespace nibble::test {
namespace {

struct Slip {
  const char* written;
  const char* arguments;  // Null if the call must come back as text.
};

// In `written`, ` stands for Gemma's quote token.
void Check(const char* family, const char* before, const char* after,
           const std::vector<Slip>& slips) {
  for (const auto& [written, arguments] : slips) {
    const std::string answer = before + absl::StrReplaceAll(written, {{"`", "<|\"|>"}}) + after;
    EXPECT_EQ(Parse(Form(family), answer),
              arguments ? absl::StrCat("<f ", arguments, ">") : answer);
  }
}

TEST(Slips, OfXmlParameters) {
  const char* both = R"({"s": "a", "n": 1})";
  Check(kXml, "<tool_call>\n<function=f>\n<parameter=s>\na", "\n</function>\n</tool_call>",
        {{"\n<parameter=n>\n1\n</parameter>", both},
         {"<parameter=n>\n1\n</parameter>", both},
         {"\n<parameter=n>\n1", both},
         {"\n</parameter>\n</parameter>\n<parameter=n>\n1\n</parameter>\n</parameter>", both},
         {"\n</parameter\n<parameter=n\n1\n</parameter=n>", both},
         {"\n</s>\n<parameter name=\"n\">\n1\n</n>", both},
         {"\n</parameter>\nparameter=n>\n1\n</parameter>", both},
         {"\n</parameter>\n<parameter=n>1</parameter><parameter=s>a</parameter>", both},
         {"\n</parameter>\n<parameter=x>\n1\n</parameter>", R"({"s": "a", "x": 1})"},
         {"\n</parameter>\n<parameter=s>\nb\n</parameter>", nullptr},
         {"\n</parameter>\n<parameter=n 1\n</parameter>", nullptr},
         {"\n</parameter>\n<n>1</n>", nullptr},
         {"\n</parameter>\n</function>\n<parameter=n>\n1\n</parameter>", nullptr}});
}

TEST(Slips, AreNotSeenInAnXmlValueThatHoldsTags) {
  for (const std::string text :
       {"<parameter=x>\n1", "<parameter=s>\n1", "Use <parameter=n> here.",
        "<parameter>1</parameter>", "End with </parameter>", "</parameter>\nmore",
        "</function>\nmore", "<s>1</s>", "Use <function=NAME> and <parameter=KEY> tags",
        "As in <function=f><parameter=n>1</parameter></function>.", "<parameter name=\"x\"/>",
        "As in <function=f> <parameter=n>1</parameter></function>.",
        "<tool_call><function=f>\n<parameter=n>\n1\n</parameter>\n</function>",
        "<parameter=x>\n1\n</parameter>\n<parameter=y>\n2\n</parameter>",
        "<tool_call>\n<function=f>\n<parameter=n>\n1\n</parameter>\n</function>\n</tool_call>"}) {
    const std::string call = "<tool_call>\n<function=f>\n<parameter=s>\n" + text +
                             "\n</parameter>\n</function>\n</tool_call>";
    EXPECT_EQ(Parse(Form(kXml), call), R"(<f {"s": )" + nlohmann::json(text).dump() + "}>");
  }
}

TEST(Slips, AMentionOfTagsSwallowsNoLaterParameter) {
  Check(kXml, "<tool_call>\n<function=f>\n<parameter=s>\n",
        "\n</parameter>\n<parameter=x>\n1\n</parameter>\n</function>\n</tool_call>",
        {{"Use <function=F> and <parameter=K>",
          R"({"s": "Use <function=F> and <parameter=K>", "x": 1})"},
         {"<parameter a='1'/>", R"({"s": "<parameter a='1'/>", "x": 1})"},
         {"<function=F>\n<parameter=K>", nullptr}});
}

TEST(Slips, AnXmlValueThatMayHoldItsOwnEndIsText) {
  Check(kXml, "<tool_call>\n<function=f>\n<parameter=s>\na", "\n</function>\n</tool_call>",
        {{"\n</parameter>,\n<parameter=t>\nb\n</parameter>", nullptr},
         {"</parameter>,\n<parameter=t>\nb\n</parameter>", nullptr},
         {"\n</parameter>>\n<parameter=t>\nb\n</parameter>", nullptr},
         {"\n</parameter>,\n<parameter=x>\nb\n</parameter>", nullptr},
         {"\n</parameter>\n</invoke>", nullptr},
         {"\n</invoke>", nullptr},
         {"\n<parameter>\n<parameter=t>\nb\n</parameter>", nullptr},
         {"\n</function>\n<function=f>\n<parameter=s>\nb\n</parameter>", nullptr},
         {"\n</function>\n</tool_call>\nAnd next:\n<tool_call>\n<function=f>\n<parameter=s>\nb\n"
          "</parameter>",
          nullptr}});
}

TEST(Slips, AKeyThatComesTwiceNeedsTheSameValue) {
  Check(kQwen, R"(<tool_call>{"name": "f", "arguments": )", "}</tool_call>",
        {{R"({"s": "a", "s": "b"})", nullptr},
         {R"({"list": [{"x": [1], "x": [2]}]})", nullptr},
         {R"({"s": "a", "s":"a"})", R"({"s": "a", "s":"a"})"},
         {R"({"x": {"x": 1}, "list": [{"x": 2}, {"x": 3}]})",
          R"({"x": {"x": 1}, "list": [{"x": 2}, {"x": 3}]})"}});
  Check(kGemma, "<|tool_call>call:f", "<tool_call|>",
        {{"{s:`a`,n:1,s:`b`}", nullptr}, {"{list:[1],list:[2}", nullptr}});
  Check(kXml, "<tool_call><function=f><parameter=list>", "</parameter></function></tool_call>",
        {{R"([{"x": 1, "x": 2}])", nullptr}});
}

TEST(Slips, AHeldJsonCallThatItsGrammarDidNotSeeIsText) {
  const std::pair<const char*, const char*> cases[] = {
      {kQwen, R"(<tool_call>{"arguments": {"n": "a"}, "name": "f"}</tool_call>)"},
      {kQwen, R"(<tool_call>{"name": "now"}, {"name": "f", "arguments": {}}</tool_call>)"},
      {kLlama, R"({"parameters": {"n": "a"}, "name": "f"})"},
      {kLlama, R"({"name": "f", "id": "1", "parameters": {"n": "a"}})"},
      {kLlama, R"({"name": "f"})"}};
  for (const auto& [family, answer] : cases) {
    AnswerForm form = Form(family);
    EXPECT_NE(Parse(form, answer).find("<f "), std::string::npos) << answer;
    form.tools["f"].held = true;
    EXPECT_EQ(Parse(form, answer).find("<f "), std::string::npos) << answer;
  }
}

TEST(Slips, AHeldXmlValueEndsWhereItsGrammarEndsIt) {
  AnswerForm form = Form(kXml);
  form.tools["f"].held = true;
  EXPECT_EQ(Parse(form,
                  "<tool_call>\n<function=f>\n<parameter=s>\na<parameter=n>\n</s>\n"
                  "<parameter=t>\nb\n</function>\nc\n</function>\n</tool_call>"),
            R"(<f {"s": "a<parameter=n>\n</s>", "t": "b\n</function>\nc"}>)");
  EXPECT_EQ(Parse(form,
                  "<tool_call>\n<function=f>\n<parameter=s>\na</parameter>b</parameter>\n"
                  "<parameter=t>\nc</parameter>\n</parameter>\n</function>\n</tool_call>"),
            R"(<f {"s": "a</parameter>b", "t": "c</parameter>"}>)");
  for (const std::string slip :
       {"<parameter>\n<parameter=t>", "</function>\n<function=f>\n<parameter=x>"}) {
    const std::string answer = "<tool_call>\n<function=f>\n<parameter=s>\na\n" + slip +
                               "\nb\n</parameter>\n</function>\n</tool_call>";
    EXPECT_EQ(Parse(form, answer), answer);
  }
}

TEST(Slips, OfTheTagsAroundAnXmlCall) {
  const char* one = R"({"n": 1})";
  Check(
      kXml, "", "",
      {{"<function=f>\n<parameter=n>\n1\n</parameter>\n</function>\n</tool_call>", one},
       {"<tool_call>\n<tool_call>\n<function=f\n<parameter=n>\n1\n</parameter>\n</tool_call>", one},
       {"<tool_call>\nfunction=f>\n<parameter=n>\n1\n</tool_call>", one},
       {"<tool_call><function=f><parameter=n>1</parameter></function></function></tool_call>"
        "</tool_call>",
        one},
       {"<tool_call><function=f><parameter=n>1</parameter>", one},
       {"<tool_call><function=f><parameter=s>Half a sent", nullptr},
       {"Write <function=f> to call it.", nullptr},
       {"Write <function=f>", nullptr}});
}

TEST(Slips, OfXmlValues) {
  Check(kXml, "<tool_call><function=f><parameter=", "</parameter></function></tool_call>",
        {{"list>[{'a': True, 'b': None},]", R"({"list": [{"a": true, "b": null}]})"},
         {"n>None", R"({"n": null})"},
         {"n>2.0", R"({"n": 2.0})"},
         {"either>2", R"({"either": 2})"},
         {"either>2.10", R"({"either": "2.10"})"}});
}

TEST(Slips, OfGemma) {
  Check(kGemma, "<|tool_call>call:f", "<tool_call|>",
        {{"{s:a, {b}`,n:1}", R"({"s": "a, {b}", "n": 1})"},
         {"{s:12`}", R"({"s": "12"})"},
         {"{s:`a}", R"({"s": "a"})"},
         {"{s:`a,t:`b`}", R"({"s": "a", "t": "b"})"},
         {"{s:`p(`a`, `z`)`,n:1}", R"x({"s": "p(\"a\", \"z\")", "n": 1})x"},
         {"{s:`a`n:1,}}", R"({"s": "a", "n": 1})"},
         {"{s:two words,list:[a,2]}", R"({"s": "two words", "list": ["a", 2]})"},
         {"(s='a', n=1)", R"({"s": "a", "n": 1})"},
         {"({n:1})", R"({"n": 1})"},
         {"{list:[1,{a:2}", R"({"list": [1, {"a": 2}]})"},
         {"{`n`:1}", R"({"n": 1})"},
         {"{s:`a,n:1}", nullptr},
         {"{s:`a\"}", nullptr},
         {"{s:`f() {}", nullptr},
         {"{s:`a`;t:`b`}", nullptr},
         {"{s:a,x:1}", nullptr},
         {"{n:many}", nullptr},
         {"{list:[a, b`]}", nullptr},
         {"{loop:{a:1,n:2}", nullptr},
         {"{s:`a`},n:1}", nullptr}});
}

TEST(Slips, OfJson) {
  Check(kQwen, R"(<tool_call>{"name": "f", )", "</tool_call>",
        {{R"("arguments": {"n": 1})", R"({"n": 1})"},
         {R"("arguments": {"n": 1}}})", R"({"n": 1})"},
         {R"("arguments": {"n": 1,},})", R"({"n": 1})"},
         {R"("arguments": {"s": "a" "n": 1}})", R"({"s": "a", "n": 1})"},
         {R"('arguments': {'s': 'it\'s "a"', b: True}})", R"({"s": "it's \"a\"", "b": true})"},
         {"\"arguments\": {\"s\": \"a\n\tb\"}}", R"({"s": "a\n\tb"})"},
         {R"("arguments": {"s": "\d+"}})", R"({"s": "\\d+"})"},
         {R"("arguments": {"s": "d = {"a": "z"}"}})", R"({"s": "d = {\"a\": \"z\"}"})"},
         {R"("arguments": {"list": [1, 2}})", R"({"list": [1, 2]})"},
         {R"("arguments": {"s": "a"}, "n": 1})", R"({"s": "a", "n": 1})"},
         {R"("s": "a", "n": 1})", R"({"s": "a", "n": 1})"},
         {R"("args": {"n": 1}})", R"({"n": 1})"},
         {R"("arguments": {"s": "C:\Users\new"}})", nullptr},
         {R"("arguments": {"s": "a, "t": "b"}})", nullptr},
         {R"("arguments": {"s": "a"; "t": "b"}})", nullptr},
         {R"("arguments": {"list": ["a" "b"]}})", nullptr},
         {R"("arguments": {"n": NaN}})", nullptr},
         {R"("arguments": {"n": 1 + 2}})", nullptr},
         {R"("arguments": {"loop": {"a": 1, "n": 2}})", nullptr},
         {R"("arguments": {"s": "a"}}, "n": 1})", nullptr},
         {R"("x": 1})", nullptr}});
}

TEST(Slips, JsonWithoutAMarkerIsACallOnlyIfItCanBeNothingElse) {
  const std::string call = R"({"name": "f", "arguments": {"n": 1}})";
  EXPECT_EQ(Parse(Form(kQwen), call + "</tool_call>"), R"(<f {"n": 1}>)");
  EXPECT_EQ(Parse(Form(kQwen), call), call);
  EXPECT_EQ(Parse(Form(""), "```json\n" + call + "\n```"), R"(<f {"n": 1}>)");
  Check(kLlama, "", "",
        {{R"({"name": "f", "description": "A tool.", "parameters": {}})", nullptr},
         {R"({"name": "Ada", "age": 36})", nullptr}});
}

TEST(Slips, AToolThatIsNotListedIsStillCalled) {
  const std::pair<const char*, const char*> cases[] = {
      {kQwen, R"(<tool_call>{"name": "g", "arguments": {"a": 1}}</tool_call>)"},
      {kXml, "<tool_call><function=g><parameter=a>1</parameter></function></tool_call>"},
      {kGemma, "<|tool_call>call:g{a:1}<tool_call|>"},
      {kMistral, R"([TOOL_CALLS]g[ARGS]{"a": 1})"},
      {kLlama, R"({"name": "g", "parameters": {"a": 1}})"}};
  for (const auto& [family, answer] : cases) {
    AnswerForm form = Form(family);
    EXPECT_EQ(Parse(form, answer), R"(<g {"a": 1}>)");
    form.takes_unlisted = false;
    EXPECT_EQ(Parse(form, answer), answer);
  }
}

constexpr std::pair<const char*, std::string_view> kSoundCalls[] = {
    {kQwen,
     R"(<tool_call>{"name": "f", "arguments": {"s": "a b", "list": [12, {"x": "y"}], "t": "c"}}</tool_call>)"},
    {kMistral, R"([TOOL_CALLS]f[ARGS]{"s": "a b", "list": [12, {"x": "y"}], "t": "c"})"},
    {kGemma,
     R"(<|tool_call>call:f{s:<|"|>a b<|"|>,list:[12,{x:<|"|>y<|"|>}],t:<|"|>c<|"|>}<tool_call|>)"},
    {kXml,
     "<tool_call>\n<function=f>\n<parameter=s>\na b\n</parameter>\n<parameter=list>\n"
     "[12, {\"x\": "
     "\"y\"}]\n</parameter>\n<parameter=t>\nc\n</parameter>\n</function>\n</tool_call>"}};

void ExpectNoWrongCall(const AnswerParts& parts, std::string_view answer) {
  for (const ToolCall& call : parts.tool_calls) {
    EXPECT_EQ(nlohmann::json::parse(call.arguments),
              nlohmann::json::parse(R"({"s": "a b", "list": [12, {"x": "y"}], "t": "c"})"))
        << answer;
  }
}

TEST(Slips, NoCutGivesWrongArguments) {
  for (const auto& [family, call] : kSoundCalls) {
    ASSERT_EQ(ParseInPieces(Form(family), call, 1).tool_calls.size(), 1);
    for (size_t size = 1; size < call.size(); ++size) {
      const std::string_view start = call.substr(0, size);
      ExpectNoWrongCall(ParseInPieces(Form(family), start, 1, /*cut_off=*/true), start);
    }
  }
}

TEST(Slips, NoMissingOrDoubledPunctuationGivesWrongArguments) {
  const std::vector<std::string_view> json = {"{", "}", "[", "]", ",", ":", "\""};
  const std::vector<std::string_view> gemma = {"{", "}", "[", "]", ",", ":", "<|\"|>"};
  const std::vector<std::string_view> xml = {"<tool_call>", "</tool_call>", "</function>",
                                             "</parameter>\n"};
  for (const auto& [family, call] : kSoundCalls) {
    for (const std::string_view mark : family == kXml ? xml : family == kGemma ? gemma : json) {
      for (size_t at = call.find(mark); at != call.npos; at = call.find(mark, at + 1)) {
        for (const std::string& answer :
             {std::string(call).erase(at, mark.size()), std::string(call).insert(at, mark)}) {
          ExpectNoWrongCall(ParseInPieces(Form(family), answer, 1), answer);
        }
      }
    }
  }
}

}  // namespace
}  // namespace nibble::test
