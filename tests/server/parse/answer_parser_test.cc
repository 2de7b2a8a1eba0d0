// Each family's reasoning and tool calls, however the answer is split.
#include "server/parse/answer_parser.h"

#include <random>
#include <string>
#include <vector>

#include "tests/server/parse/parse.h"

namespace nibble::test {
namespace {

TEST(Reasoning, ComesFirstAndLosesTheSpaceAroundIt) {
  const AnswerForm form = Form(kQwen);
  EXPECT_EQ(Parse(form, "<think>\nA < b.\n\nSo.\n</think>\n\nYes. "), "(A < b.\n\nSo.)Yes. ");
  EXPECT_EQ(Parse(form, "\n<think>\n\n</think>\n\nYes."), "Yes.");
  EXPECT_EQ(Parse(form, "<think>Cut </thi"), "(Cut </thi)");
  EXPECT_EQ(Parse(form, " Write <think>so</think>."), " Write <think>so</think>.");
  EXPECT_EQ(Parse(form, "<thin"), "<thin");
  EXPECT_EQ(Parse(Form(kMistral), "[THINK]Hm.[/THINK]Yes."), "(Hm.)Yes.");
  EXPECT_EQ(Parse(Form(kGemma), "<|channel>thought\nHm.\n<channel|>Yes."), "(Hm.)Yes.");
  EXPECT_EQ(Parse(Form(kGemma), "<|channel>those<channel|>Yes."), "(those)Yes.");
  EXPECT_EQ(Parse(Form(kLlama), "<think>Hm.</think>"), "<think>Hm.</think>");
}

TEST(Reasoning, MayBeOpenedOrClosedByThePrompt) {
  AnswerForm form = Form(kQwen);
  const ReasoningSyntax gemma = ChooseDialect(kGemma).reasoning;
  EXPECT_TRUE(OpensReasoning("assistant\n<think>\n", form.dialect.reasoning));
  EXPECT_TRUE(OpensReasoning("model\n<|channel>thought\n", gemma));
  EXPECT_FALSE(OpensReasoning("model\n<|channel>thought\n<channel|>", gemma));
  EXPECT_FALSE(OpensReasoning("assistant\n", {}));
  EXPECT_TRUE(ClosesReasoning("<think>\n\n</think>\n\n", form.dialect.reasoning));
  form.in_reasoning = true;
  EXPECT_EQ(Parse(form, "Hm.\n</think>\n\nYes."), "(Hm.)Yes.");
}

TEST(Calls, QwensJson) {
  const AnswerForm form = Form(kQwen);
  EXPECT_EQ(Parse(form, R"(<think>Hm.</think>
Wait.
<tool_call>
{"name": "f", "arguments": {"s": "</tool_call> \"}", "n": 1.50}}
</tool_call>
<tool_call>
{"name": "now"}
</tool_call>
)"),
            R"((Hm.)Wait.<f {"s": "</tool_call> \"}", "n": 1.50}><now {}>)");
  EXPECT_EQ(Parse(form, R"(<tool_call>{"arguments": "{\"n\": 1}", "name": "f"})"),
            R"(<f {"n": 1}>)");
}

TEST(Calls, QwensXmlTakesItsTypesFromTheSchema) {
  const auto arguments = [](const std::string& key, const std::string& value) {
    return Parse(Form(kQwen), "<tool_call>\n<function=f>\n<parameter=" + key + ">\n" + value +
                                  "\n</parameter>\n</function>\n</tool_call>");
  };
  EXPECT_EQ(arguments("n", "42"), R"(<f {"n": 42}>)");
  EXPECT_EQ(arguments("s", "42"), R"(<f {"s": "42"}>)");
  EXPECT_EQ(arguments("s", "  \"é\"\n"), R"(<f {"s": "  \"é\"\n"}>)");
  EXPECT_EQ(arguments("n", "many"), R"(<f {"n": "many"}>)");
  EXPECT_EQ(arguments("b", "True"), R"(<f {"b": true}>)");
  EXPECT_EQ(arguments("list", R"([1, "a"])"), R"(<f {"list": [1, "a"]}>)");
  EXPECT_EQ(arguments("code", "1"), R"(<f {"code": "1"}>)");
  EXPECT_EQ(arguments("maybe", "null"), R"(<f {"maybe": null}>)");
  EXPECT_EQ(arguments("loop", "1"), R"(<f {"loop": 1}>)");
  EXPECT_EQ(arguments("maybe", "None"), R"(<f {"maybe": null}>)");
  EXPECT_EQ(arguments("s", "None"), R"(<f {"s": "None"}>)");
  EXPECT_EQ(arguments("s", ""), R"(<f {"s": ""}>)");
  EXPECT_EQ(arguments("s", "<a><parameter>1</parameter>\n</a>"),
            R"(<f {"s": "<a><parameter>1</parameter>\n</a>"}>)");
  EXPECT_EQ(arguments("s", "End with </tool_call>."), R"(<f {"s": "End with </tool_call>."}>)");
  EXPECT_EQ(Parse(Form(kQwen), "<tool_call>\n<function=now>\n</function>\n</tool_call>"),
            "<now {}>");
}

TEST(Calls, WithinReasoningCountOnlyIfTheyEndTheAnswer) {
  AnswerForm form = Form(kQwen);
  form.in_reasoning = true;
  const std::string call = "<tool_call>\n<function=now>\n</function>\n</tool_call>";
  EXPECT_EQ(Parse(form, "Hm.\n\n" + call + "\n" + call + "\n"), "(Hm.)<now {}><now {}>");
  EXPECT_EQ(Parse(form, call), "<now {}>");
  EXPECT_EQ(Parse(form, "<tool <" + call), "(<tool <)<now {}>");
  EXPECT_EQ(Parse(form, "Say " + call + "\n</think>\n\nNo."), "(Say " + call + ")No.");
  for (const std::string& reasoning : std::vector<std::string>{
           "Say " + call + " or not", "A <tool_call>", "A <tool", "A <tool _call>"}) {
    EXPECT_EQ(Parse(form, reasoning), "(" + reasoning + ")");
    EXPECT_EQ(Parse(form, reasoning + "</think>"), "(" + reasoning + ")");
  }
  form.tools.clear();
  EXPECT_EQ(Parse(form, call), "(" + call + ")");
}

TEST(Calls, WithinReasoningStayReasoningIfTheAnswerIsCutOff) {
  AnswerForm form = Form(kQwen);
  form.in_reasoning = true;
  const auto cut_off = [&](const std::string& answer) {
    AnswerParser parser(form);
    AnswerParts parts;
    parser.Push(answer, parts);
    parser.Finish(parts, /*cut_off=*/true);
    return Show(parts);
  };
  const std::string call = "<tool_call>\n<function=now>\n</function>";
  for (const std::string& draft : {call, call + "\n</tool_call>"}) {
    EXPECT_EQ(Parse(form, "Say " + draft), "(Say)<now {}>");
    EXPECT_EQ(cut_off("Say " + draft), "(Say " + draft + ")");
    EXPECT_EQ(cut_off("Hm.</think>" + draft), "(Hm.)<now {}>");
  }
}

TEST(Calls, Llama3) {
  const AnswerForm form = Form(kLlama);
  EXPECT_EQ(Parse(form, R"({"name": "f", "parameters": {"n": 1}}; {"name": "now"})"),
            R"(<f {"n": 1}><now {}>)");
  EXPECT_EQ(Parse(form, R"(<|python_tag|>{"type": "function", "name": "f", "parameters": {}})"),
            "<f {}>");
  for (const char* text : {R"({"name": "Ada"} is JSON.)", R"(Send {"name": "now"})"}) {
    EXPECT_EQ(Parse(form, text), text);
  }
}

TEST(Calls, MistralAndGranite) {
  const AnswerForm form = Form(kMistral);
  EXPECT_EQ(
      Parse(form, R"([TOOL_CALLS] [{"name": "f", "arguments": {"s": "]"}}, {"name": "now"}])"),
      R"(<f {"s": "]"}><now {}>)");
  EXPECT_EQ(Parse(form, R"(So[TOOL_CALLS]f[ARGS]{"n": 1}[TOOL_CALLS]now[CALL_ID]a1[ARGS]{})"),
            R"(So<f {"n": 1}><now {}>)");
}

TEST(Calls, GraniteWithItsTokenOrItsSpelling) {
  const std::string calls = R"([{"name": "now", "arguments": {}}])";
  const AnswerForm form = Form(kGranite);
  EXPECT_EQ(Parse(form, "<tool_call>" + calls), "<now {}>");
  AnswerParser parser(form);
  AnswerParts parts;
  parser.PushControl("<|tool_call|>", parts);
  parser.Push(calls, parts);
  parser.Finish(parts);
  EXPECT_EQ(Show(parts), "<now {}>");
}

TEST(Calls, ThoseOfAnArrayThatWasCutShortAreKept) {
  const std::string start = R"([TOOL_CALLS][{"name": "now", "arguments": {}})";
  EXPECT_EQ(Parse(Form(kMistral), start + ", "), "<now {}>");
  EXPECT_EQ(Parse(Form(kMistral), start + R"(, {"name": "}")"), R"({"name": "}"<now {}>)");
}

TEST(Calls, Gemma4) {
  EXPECT_EQ(Parse(Form(kGemma),
                  R"(<|tool_call>call:f{s:<|"|>a: "b", {c}<|"|>,list:[-1.5,{k:null}],b:true})"
                  "<tool_call|><|tool_call>call:now{}<tool_call|>"),
            R"(<f {"s": "a: \"b\", {c}", "list": [-1.5, {"k": null}], "b": true}><now {}>)");
}

TEST(Calls, OneThatCannotBeReadIsText) {
  const std::pair<const char*, const char*> cases[] = {
      {kQwen, R"(A <tool_call>{"name": "f", "arguments": {"n": }}</tool_call> B)"},
      {kQwen, R"(<tool_call>{"name": "f", "arguments": [1]}</tool_call>)"},
      {kQwen, R"(<tool_call>{"name": "f", "arguments": {"n": 1e999}}</tool_call>)"},
      {kQwen, R"(<tool_call>{"name": "f", "argu)"},
      {kQwen, "<tool_call></tool_call> <tool_c"},
      {kMistral, "[TOOL_CALLS][]"},
      {kGemma, R"(<|tool_call>call:f{s:<|"|>open)"}};
  for (const auto& [family, answer] : cases) EXPECT_EQ(Parse(Form(family), answer), answer);
}

TEST(Calls, NeedTools) {
  const char* answer = R"(<tool_call>{"name": "now"}</tool_call>)";
  EXPECT_EQ(Parse({.dialect = ChooseDialect(kQwen)}, answer), answer);
}

TEST(AnswerParser, HoldsBackOnlyWhatMayBeAMarker) {
  const AnswerForm form = Form(kQwen);
  AnswerParser parser(form);
  AnswerParts parts;
  const auto push = [&](const char* text) {
    parser.Push(text, parts);
    return Show(parts);
  };
  EXPECT_EQ(push("<think>Hm"), "(Hm)");
  EXPECT_EQ(push("</think>A <tool"), "(Hm)A");
  EXPECT_EQ(push("box>"), "(Hm)A <toolbox>");
  EXPECT_EQ(push(R"(<tool_call>{"name": "now"})"), "(Hm)A <toolbox>");
  EXPECT_EQ(push("</tool_call>"), "(Hm)A <toolbox><now {}>");
}

TEST(AnswerParser, StreamsACallAsItBecomesCertain) {
  const auto streamed = [](const char* family, std::string_view start) {
    const AnswerForm form = Form(family);
    AnswerParser parser(form);
    AnswerParts parts;
    for (const char byte : start) parser.Push({&byte, 1}, parts);
    EXPECT_EQ(Show(parts), "");
    return parts.call_pieces.empty() ? ""
                                     : parts.call_pieces[0].name + parts.call_pieces[0].arguments;
  };
  const std::string xml = "<tool_call>\n<function=f>\n";
  EXPECT_EQ(streamed(kXml, "<tool_call>\n<function=f"), "");
  EXPECT_EQ(streamed(kXml, xml), "f{");
  EXPECT_EQ(streamed(kXml, xml + "<parameter=s>\n\"a\"\nb\n</para"), R"(f{"s": "\"a\"\nb)");
  EXPECT_EQ(streamed(kXml, xml + "<parameter=maybe>\nnu"), R"(f{"maybe": )");
  EXPECT_EQ(streamed(kXml, xml + "<parameter=maybe>\nnut"), R"(f{"maybe": "nut)");
  EXPECT_EQ(streamed(kQwen, R"(<tool_call>{"name": "f", "arguments": {"s": "ab)"), R"(f{"s": "ab)");
  EXPECT_EQ(streamed(kGemma, R"(<|tool_call>call:f{s:<|"|>ab<|)"), R"(f{"s": "ab)");
  EXPECT_EQ(streamed(kMistral, R"([TOOL_CALLS]f[ARGS]{"n": 1, "s": "a)"), R"(f{"n": 1, "s": "a)");
  EXPECT_EQ(streamed(kLlama, R"({"name": "f", "parameters": {"s": "a)"), R"(f{"s": "a)");
  EXPECT_EQ(streamed(kLlama, R"({"name": "f", "descr)"), "");
}

TEST(AnswerParser, TakesALaterThoughtOnlyWhereTheDialectHasThem) {
  EXPECT_EQ(
      Parse(Form(kGemma), "<|channel>thought\nA<channel|>So. <|channel>thought\nB<channel|>Yes."),
      "(A\nB)So. Yes.");
  EXPECT_EQ(Parse(Form(kQwen), "So. <think>B</think>"), "So. <think>B</think>");
}

TEST(AnswerParser, HidesMarkersThatAreSpelledOut) {
  const AnswerForm form{.dialect = ChooseDialect(kQwen), .hides_markers = true};
  EXPECT_EQ(Parse(form, "A <tool_call>{}</tool_call> <tool>"), "A {} <tool>");
}

TEST(AnswerParser, TakesNoCallOfAHeldToolThatItsGrammarDidNotSee) {
  const std::pair<const char*, const char*> cases[] = {
      {kQwen, R"({"name": "f", "arguments": {}}</tool_call>)"},
      {kGemma, "call:f{}<tool_call|>"},
      {kLlama, R"({"name" : "f", "parameters": {}})"},
      {kLlama, R"({"parameters": {"n": "x"}, "name": "f"})"}};
  for (const auto& [family, answer] : cases) {
    AnswerForm form = Form(family);
    EXPECT_NE(Parse(form, answer), answer);
    form.tools["f"].held = true;
    EXPECT_EQ(Parse(form, answer), answer);
  }
}

TEST(AnswerParser, LeavesAFormattedValueAsItIs) {
  AnswerForm form = Form(kQwen);
  form.kind = AnswerForm::Kind::kValue;
  form.gap_bytes = 2;
  const std::string value = R"({"s": "<tool_call>{\"name\": \"now\"}</tool_call>"})";
  EXPECT_EQ(Parse(form, "<think>Hm</think>\n\n" + value), "(Hm)" + value);
  EXPECT_EQ(Parse(form, "<think>Hm</think>\n yes "), "(Hm) yes ");
  EXPECT_EQ(Parse(form, R"(<tool_call>{"name": "now"}</tool_call>)"), "<now {}>");
}

TEST(AnswerParser, LosesNothingOfRandomAnswersWithoutCallsOrReasoning) {
  const std::vector<std::string> pieces = {"<tool_call>",
                                           "</tool_call>",
                                           "<|tool_call>",
                                           "<tool_call|>",
                                           "[TOOL_CALLS]",
                                           "[ARGS]",
                                           "<function=f>",
                                           "<parameter=",
                                           "</parameter>",
                                           "call:",
                                           "<|\"|>",
                                           "<",
                                           ">",
                                           "{",
                                           "}",
                                           "[",
                                           "]",
                                           "\"",
                                           "\\",
                                           ":",
                                           ",",
                                           ";",
                                           " ",
                                           "\n",
                                           "1",
                                           "é"};
  std::mt19937 random(1);
  for (const char* family : {kQwen, kXml, kLlama, kMistral, kGemma, kGranite, ""}) {
    const AnswerForm form = Form(family);
    for (int round = 0; round < 2000; ++round) {
      std::string answer;
      for (int i = 1 + random() % 12; i > 0; --i) answer += pieces[random() % pieces.size()];
      if (ParseInPieces(form, answer, 1).tool_calls.empty()) {
        ASSERT_EQ(Parse(form, answer), answer) << family;
      }
      if (family != kQwen) continue;
      ASSERT_EQ(Parse(form, "<think>A" + answer + "."), "(A" + answer + ".)");
    }
  }
}

TEST(AnswerParser, TakesAnyDepth) {
  const std::string deep =
      R"({"list": )" + std::string(50'000, '[') + std::string(50'000, ']') + "}";
  EXPECT_TRUE(Show(ParseInPieces(Form(kLlama), R"({"name": "f", "parameters": )" + deep + "}",
                                 5)) == "<f " + deep + ">");
}

TEST(Tools, AreChecked) {
  EXPECT_THAT(ReadTools("{}"), FailsWith("tools must be a JSON array"));
  EXPECT_THAT(ReadTools(R"([{"function": {}}])"), FailsWith("tools[0] must be a function with a"));
  EXPECT_THAT(ReadTools(R"([{"function": {"name": "f", "parameters": 1}}])"),
              FailsWith("the parameters of tools[0]"));
  EXPECT_THAT(ReadTools(R"([{"function": {"name": "f"}}, {"function": {"name": "f"}}])"),
              FailsWith("tools[1] has the name of an earlier tool"));
  EXPECT_THAT(ReadTools(R"([{"function": {"name": "f", "input_schema": {}}}])"),
              FailsWith("tools[0].function has input_schema"));
  EXPECT_THAT(ReadTools(R"([{"function": {"name": "f", "strict": "yes"}}])"),
              FailsWith("strict of tools[0]"));
}

TEST(Tools, ShareTheTypesOfOneDefinition) {
  // The type comes last, where a search that gave up would not find it.
  std::string options;
  for (int i = 0; i < 200; ++i) options += R"({"$ref": "#/one"}, )";
  ASSERT_OK_AND_ASSIGN(const Tools tools, ReadTools(R"([{"function": {"name": "f", "parameters": {
      "properties": {"a": {"$ref": "#/d"}, "b": {"$ref": "#/d"}}, "one": {"const": "1"},
      "d": {"$ref": "#/d", "anyOf": [)" + options + R"({"enum": ["2", null]}]}}}}])"));
  const Tool& tool = tools.at("f");
  EXPECT_EQ(tool.TypesOf("a").json, kJsonString | kJsonNull);
  EXPECT_TRUE(tool.TypesOf("a").ListsString("1") && tool.TypesOf("a").ListsString("2"));
  EXPECT_EQ(tool.TypesOf("a").strings, tool.TypesOf("b").strings);
}

TEST(Dialects, FollowTheTemplateUnlessOneIsNamed) {
  EXPECT_EQ(ChooseDialect(kXml).name, "qwen-xml");
  EXPECT_EQ(ChooseDialect("[TOOL_CALLS] [ARGS]").name, "mistral-args");
  EXPECT_EQ(ChooseDialect("<tool_call>").reasoning.open, "");
  for (const std::string& name : DialectNames()) EXPECT_EQ(ChooseDialect(kXml, name).name, name);
  EXPECT_EQ(ChooseDialect(kXml, "llama3").reasoning.open, "<think>");
  EXPECT_EQ(ChooseDialect("", "gemma4").reasoning.open, "<|channel>");
}

}  // namespace
}  // namespace nibble::test
