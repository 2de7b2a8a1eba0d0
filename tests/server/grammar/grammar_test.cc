// The parts of a Grammar, and the notations of calls.
#include "tests/server/grammar/fixture.h"

namespace nibble::test {
namespace {

using Grammars = FormatTest;

G Arguments(const std::string& schema, G::Notation notation) {
  return G::Value{.schema = schema, .notation = notation, .is_arguments = true, .label = "f"};
}

std::string Parameter(const std::string& key, const std::string& value) {
  return "<parameter=" + key + ">\n" + value + "\n</parameter>\n";
}

TEST_F(Grammars, ChoicesAreExactTexts) {
  Expect(G::Choices{{"yes", "yes, \"sir\"\\\n", "漢 | [a]*", std::string("a\0b", 3)}},
         {"yes", "yes, \"sir\"\\\n", "漢 | [a]*", std::string("a\0b", 3)},
         {"", "ye", " yes", "yes ", "漢", "a"});
  EXPECT_THAT(Check(G::Choices{}), FailsWith("at least one"));
  EXPECT_THAT(Check(G::Choices{{"a", ""}}), FailsWith("choice 1 is empty"));
  EXPECT_THAT(Check(G::Choices{{"\xFF"}}), FailsWith("choice 0 is not valid UTF-8"));
}

TEST_F(Grammars, OnlyWhatFollowsTheReasoningIsConstrained) {
  const G thought = G::Sequence{{G::Literal{"<think>"}, G::FreeText{{"</think>"}},
                                 G::Literal{"</think>"}, G::Regex{"\\n{0,2}"}}};
  // The first has a token for each marker, and the second must spell them.
  for (const char* family : {"qwen", "smollm2"}) {
    UseFamily(family);
    Expect(G::Sequence{{G::Optional(thought), G::Of(JsonObjectFormat{})}},
           {"{}", "<think></think>{}", "<think>\n\ta </ <s> < b</think>\n\n{}"},
           {"\n{}", "<think>a", "<think></think>", "<think></think>a", "<think></think>\n\n\n{}",
            "<think></think><think></think>{}", "<think></think>{}\n"});
  }
}

TEST_F(Grammars, AMarkerInFreeTextBeginsACall) {
  const G call =
      G::Sequence{{G::Literal{"<s>"}, G::Value{R"({"type": "integer"})"}, G::Literal{";"}}};
  const G text = G::FreeText{{"<s>", "never"}};
  Expect(G::Sequence{{G::Repeat{{text, call}, 1, 2}, text}}, {"<s>1;", "a <<s>12; b<s>3; c"}, {"a"},
         {"<s>a", "nevnever", "<s>1;<s>2;<s>"});
}

TEST_F(Grammars, ArgumentsAreAnObject) {
  for (const char* none : {"", "{}", R"({"type": "object", "properties": {}})"}) {
    Expect(Arguments(none, G::Notation::kJson), {"{}"}, {R"({"a":1})"});
  }
  Expect(Arguments(R"({"description": "Any."})", G::Notation::kJson), {R"({"a":1})"}, {"[]"});
  EXPECT_THAT(Check(Arguments(R"({"type": "string"})", G::Notation::kJson)),
              FailsWith("f# must describe an object"));
}

TEST_F(Grammars, ALenientSchemaGivesWayToAnyObject) {
  for (const char* schema :
       {R"({"$ref": "elsewhere"})", R"({"patternProperties": {"a.{40}$": {}}})"}) {
    Expect(G::Sequence{{G::Value{.schema = R"({"const": 1})"},
                        G::Value{.schema = schema, .is_arguments = true, .lenient = true}}},
           {R"(1{"a":1})"}, {"1[]", "2{}"});
  }
}

TEST_F(Grammars, XmlParameters) {
  const G grammar = Arguments(
      R"({"properties": {"s": {"type": "string", "minLength": 1}, "n": {"type": "integer"},
                         "b": {"type": "boolean"}, "l": {"type": "array"}, "e": {"enum": ["x"]},
                         "u": {"type": ["string", "integer"], "minimum": 5}}, "required": ["s"]})",
      G::Notation::kXmlParameters);
  const std::string s = Parameter("s", "a");
  Expect(grammar,
         {Parameter("s", "\"<a>\\\n</b>\n"), Parameter("n", "12") + s + Parameter("b", "True"),
          "<parameter=s>a</parameter><parameter=l>[\"a\", true]</parameter>",
          s + Parameter("e", "x"), s + Parameter("u", "7"), s + Parameter("u", "3 cats"),
          Parameter("s", "a</parameter>b"), Parameter("s", "<c><parameter>1</parameter></c>"),
          Parameter("s", "a</parameter>"), "<parameter=s>\na</parameter>\n" + Parameter("n", "1")},
         {"", Parameter("n", "1"), Parameter("s", ""), s + s, s + Parameter("n", "a"),
          s + Parameter("e", "x\n"), s + Parameter("u", "3"), s + Parameter("other", "1"),
          Parameter("s", "a\n</parameter>b"), "<parameter=s>a</parameter>b</parameter>",
          "<parameter=s>\na</parameter>\n" + Parameter("other", "1")});
  Expect(Arguments(R"({"properties": {"e": {"enum": ["1", 3]}}})", G::Notation::kXmlParameters),
         {Parameter("e", "1"), Parameter("e", "3")}, {Parameter("e", "2")});
  Expect(Arguments(R"({"additionalProperties": true})", G::Notation::kXmlParameters),
         {"", Parameter("a", "1") + Parameter("ab", "[1") + Parameter("c", "{}")},
         {Parameter("a", "1") + Parameter("a", "1")});
}

TEST_F(Grammars, AnXmlStringEndsAtAListedKeyIfItsClosingTagIsMissing) {
  const G arguments =
      Arguments(R"({"properties": {"s": {"type": "string"}, "n": {"type": "integer"}}})",
                G::Notation::kXmlParameters);
  const std::string open = "<parameter=s>\ntext\n", end = "</function>\n</tool_call>";
  Expect(G::Sequence{{arguments, G::Literal{end}}},
         {open + Parameter("n", "1") + end, open + end, open + Parameter("other", "a") + end,
          open + "</function>\n</parameter>\n" + end},
         {}, {open + "<parameter=n>\na", open + end + " "});
}

TEST_F(Grammars, AtemParameters) {
  const auto tagged = [](const std::string& key, const std::string& value) {
    return "<atem:parameter name=\"" + key + "\">" + value + "</atem:parameter>\n";
  };
  const G grammar = Arguments(
      R"({"properties": {"s": {"type": "string", "minLength": 1, "maxLength": 20},
                         "n": {"type": "integer"}, "l": {"type": "array"},
                         "e": {"enum": ["x", " y\n"]}, "a>b": {"type": "null"},
                         "u": {"type": ["string", "integer"], "minimum": 5}}, "required": ["s"]})",
      G::Notation::kAtemParameters);
  const std::string s = tagged("s", "a");
  Expect(
      grammar,
      {tagged("s", "\n"), tagged("s", "\"\\</atem:parameter"), tagged("s", "\n</parameter>\n"),
       tagged("n", "12") + s + tagged("l", R"(["a", true])"), s + tagged("e", " y\n"),
       s + tagged("a>b", "null"), s + tagged("u", "7"), s + tagged("u", "3 cats")},
      {"", tagged("n", "1"), tagged("s", ""), tagged("s", std::string(20, 'a') + "\n"), s + s,
       s + tagged("n", "a"), s + tagged("e", "\nx"), s + tagged("e", "x\n"), s + tagged("u", "3"),
       s + tagged("other", "1"), tagged("s", "a</atem:parameter>b"), Parameter("s", "a")});
  Expect(Arguments(R"({"additionalProperties": true})", G::Notation::kAtemParameters),
         {"", tagged("a", "1") + tagged("ab", "[1") + tagged("c", "")},
         {tagged("a", "1") + tagged("a", "1"), tagged("", "1"), tagged("a\"b", "1")});
}

TEST_F(Grammars, GemmaValues) {
  Expect(Arguments(
             R"({"properties": {"s": {"type": "string", "maxLength": 4}, "a b:": {"type": "null"},
                                      "o": {"type": "object"}}})",
             G::Notation::kGemma),
         {"{}", R"({s:<|"|>"\<|<|"|>,o:{k:[1,<|"|><|"|>], l: None}})", R"({<|"|>a b:<|"|>:null})"},
         {R"({s:"a"})", R"({s:<|"|>abcde<|"|>})", "{o:{k:1,k:2}}", "{x:1}"}, {"{a"});
}

TEST_F(Grammars, ACloneGoesItsOwnWayAndNeedsNoMasksOnIt) {
  ASSERT_OK_AND_ASSIGN(const auto constraint, compiler_->Compile(G::Of(JsonObjectFormat{})));
  const auto read = [&](Matcher& matcher, std::string_view text, bool with_masks) {
    for (size_t i = 0; i < text.size(); ++i) {
      EXPECT_TRUE(!with_masks || matcher.NextMask().ok());
      EXPECT_OK(matcher.Accept(tokens_.at(text.substr(i, 1))));
    }
    return matcher.NextMask().value();
  };
  const std::string start = R"({"a":[1)";
  const auto matcher = constraint->NewMatcher();
  const TokenMask at_start = read(*matcher, start, true);
  for (const std::string rest : {R"(],"a)", "2]}"}) {
    const TokenMask expected = read(*constraint->NewMatcher(), start + rest, true);
    EXPECT_NE(expected, at_start);
    EXPECT_EQ(read(*matcher->Clone(), rest, false), expected);
    EXPECT_EQ(matcher->NextMask().value(), at_start);
  }
}

TEST_F(Grammars, AConstraintOutlivesItsCompilerAndNeedsAnEosToken) {
  ASSERT_OK_AND_ASSIGN(const auto constraint, compiler_->Compile(G::Of(JsonObjectFormat{})));
  compiler_.emplace(tokenizer_, tokenizer_->size(), Ids{});
  EXPECT_EQ(AllowedBytes(*constraint, "{}"), 3);
  EXPECT_THAT(Check(G::Of(JsonObjectFormat{})), FailsWith("no EOS token"));
}

}  // namespace
}  // namespace nibble::test
