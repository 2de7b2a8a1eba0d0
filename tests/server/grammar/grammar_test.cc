// Which answers a format allows. tests/schemas checks random ones against a validator.
#include "kernels/spec/sampling.h"
#include "server/grammar/compiler.h"
#include "tests/server/text/families.h"
#include "tests/support/status.h"

namespace nibble::test {
namespace {

using Texts = std::initializer_list<std::string>;

std::string Repeated(const std::string& text, int times) {
  std::string repeated;
  while (times-- > 0) repeated += text;
  return repeated;
}

constexpr std::string_view kOpening = "<think>";

class Grammar : public testing::Test {
 protected:
  Grammar() { UseFamily("qwen"); }

  void UseFamily(const std::string& family) {
    tokenizer_ = LoadFamily(family);
    compiler_.emplace(tokenizer_, tokenizer_->size() + 40, Ids{kEos});
  }

  // Longest pieces first, so that tokens span the parts of a value, and markers stay whole.
  Ids Spell(std::string_view text) const {
    Ids ids;
    if (text.starts_with(kOpening)) {  // It is forced, in the tokenizer's own spelling.
      ids = PlainIds(*tokenizer_, kOpening);
      text.remove_prefix(kOpening.size());
    }
    for (size_t longest = 0; !text.empty(); text.remove_prefix(std::exchange(longest, 0))) {
      ids.push_back(-1);
      for (int32_t token = 0; token < tokenizer_->size(); ++token) {
        const std::string_view piece = tokenizer_->Piece(token);
        if (piece.size() <= longest || !text.starts_with(piece)) continue;
        longest = piece.size();
        ids.back() = token;
      }
    }
    return ids;
  }

  bool Allows(const Constraint& constraint, const std::string& answer) const {
    const auto matcher = constraint.NewMatcher();
    for (const int32_t token : Spell(answer)) {
      if (!MaskAllows(matcher->NextMask().value().data(), token)) return false;
      if (token == kEos) return true;
      EXPECT_OK(matcher->Accept(token));
    }
    return MaskAllows(matcher->NextMask().value().data(), kEos);
  }

  void Expect(const OutputFormat& format, Texts allowed, Texts others, const Preamble& start = {}) {
    ASSERT_OK_AND_ASSIGN(const auto constraint, compiler_->Compile(format, start));
    for (const std::string& text : allowed) EXPECT_TRUE(Allows(*constraint, text)) << text;
    for (const std::string& text : others) EXPECT_FALSE(Allows(*constraint, text)) << text;
  }
  void ExpectSchema(const std::string& schema, Texts allowed, Texts others) {
    SCOPED_TRACE(schema);
    Expect(JsonSchemaFormat{schema}, allowed, others);
  }
  absl::Status Check(const OutputFormat& format) { return compiler_->Compile(format).status(); }
  void ExpectRefusal(const std::string& schema, const std::string& message) {
    const absl::Status status = Check(JsonSchemaFormat{schema});
    EXPECT_TRUE(absl::IsInvalidArgument(status)) << schema.substr(0, 200);
    EXPECT_THAT(status, FailsWith(message));
  }

  std::shared_ptr<const Tokenizer> tokenizer_;
  std::optional<ConstraintCompiler> compiler_;
};

TEST_F(Grammar, WhitespaceIsOneSpaceBetweenParts) {
  for (const char* family : {"qwen", "gemma", "llama2"}) {
    UseFamily(family);
    Expect(JsonObjectFormat{},
           {"{}", R"({"a":[1,{"b":null}]})", R"({ "a" : [ 1.5e3 , true ] , "b": "  " })"},
           {"", "[]", "{", " {}", "{} ", "{}\n", "{}{}", "{  }", "{\n}", "{\t\"a\":1}",
            R"({"a":  1})", R"({"a":[  ]})", R"({"a":1,})"});
  }
}

TEST_F(Grammar, StringsAreStrictJsonInValidUtf8) {
  for (const char* family : {"qwen", "gemma"}) {
    UseFamily(family);
    ExpectSchema(R"({"type": "string"})",
                 {R"("")", R"("a\n\"\\\u00e9\ud83d\ude00")", "\"é漢😀\xED\x9F\xBF\""},
                 {"\"\n\"", "\"\x01\"", R"("\x")", R"("\ud83d")", R"("\ude00")", "\"\xED\xA0\x80\"",
                  "\"\xC0\x80\"", "\"\xE0\x80\x80\"", "\"\xF4\x90\x80\x80\"", "\"\xE6\"", "\"<s>\"",
                  "\"</s>"});
  }
}

TEST_F(Grammar, LengthsCountCharacters) {
  ExpectSchema(R"({"type": "string", "minLength": 2, "maxLength": 3})", {"\"ab\"", "\"é漢😀\""},
               {"\"a\"", "\"😀\"", "\"abcd\"", "\"a\x01\"", "\"a\t\""});
  const auto quoted = [](int length) { return '"' + Repeated("é", length) + '"'; };
  ExpectSchema(R"({"minLength": 150, "maxLength": 300})", {quoted(150), quoted(300)},
               {quoted(149), quoted(301)});
}

TEST_F(Grammar, NumbersKeepTheirBounds) {
  ExpectSchema(R"({"type": "integer", "exclusiveMinimum": -3, "maximum": 120.5})",
               {"-2", "0", "99", "120"}, {"-3", "121", "1.5", "007", "1e9"});
  ExpectSchema(R"({"type": "integer", "minimum": -9007199254740991, "maximum": 9007199254740991})",
               {"-9007199254740991", "9007199254740991"}, {"9007199254740992"});
  ExpectSchema(R"({"type": "number", "exclusiveMinimum": 0, "maximum": 1})",
               {"0.000001", "0.5", "1", "1.0"}, {"0", "0.0", "1.000001", "-0.5", "1e3"});
}

TEST_F(Grammar, ObjectsHaveTheirPropertiesInOrder) {
  ExpectSchema(R"({"properties": {"z": {"type": "null"}, "title": {"const": 1}, "a\"/": true},
                   "required": ["title"], "description": "Ignored."})",
               {R"({"title":1})", R"({"z":null,"title":1,"a\"/":[]})"},
               {"{}", R"({"title":2})", R"({"title":1,"z":null})", R"({"title":1,"b":1})"});
  ExpectSchema(R"({"type": "object", "required": ["a"]})", {R"({"a":1})"}, {"{}", R"({"b":1})"});
  ExpectSchema(R"({"propertyNames": {"type": "string"}, "additionalProperties": {"enum": [1]}})",
               {"{}", R"({"x":1,"y":1})"}, {R"({"x":2})"});
}

TEST_F(Grammar, ArraysAndTuples) {
  ExpectSchema(R"({"items": {"type": "boolean"}, "minItems": 1, "maxItems": 2})",
               {"[true]", "[true, false]"}, {"[]", "[1]", "[true,true,true]"});
  for (const std::string key : {"items", "prefixItems"}) {
    ExpectSchema("{\"" + key + R"(": [{"const": 1}, {"type": ["string", "null"]}]})",
                 {"[1,null]", R"([1,"a"])"}, {"[null,1]", "[1,1]"});
  }
}

TEST_F(Grammar, ReferencesMayRecurse) {
  ExpectSchema(R"({"anyOf": [{"enum": [0]}, {"items": {"$ref": "#"}}]})",
               {"0", "[[],[0,[0]]]", Repeated("[", 300) + Repeated("]", 300)}, {"[[1]]"});
  ExpectSchema(R"({"$ref": "#/definitions/a~1b%20c", "definitions": {"a/b c": {"const": "é"}}})",
               {"\"é\""}, {"\"e\""});
}

TEST_F(Grammar, DatesExist) {
  ExpectSchema(R"({"type": "string", "format": "date"})", {R"("2024-02-29")", R"("1999-12-31")"},
               {R"("2023-02-29")", R"("2100-02-29")", R"("2024-04-31")", R"("2024-13-01")"});
  ExpectSchema(R"({"type": "string", "format": "time"})",
               {R"("23:59:59Z")", R"("00:00:00.25+01:30")"},
               {R"("23:59:5925Z")", R"("23:59:59.Z")", R"("24:00:00Z")", R"("23:59:59")"});
}

TEST_F(Grammar, ChoicesAreExactTexts) {
  Expect(ChoiceFormat{{"yes", "yes, \"sir\"\\\n", "漢 | [a]*", std::string("a\0b", 3)}},
         {"yes", "yes, \"sir\"\\\n", "漢 | [a]*", std::string("a\0b", 3)},
         {"", "ye", " yes", "yes ", "漢", "a"});
  EXPECT_THAT(Check(ChoiceFormat{}), FailsWith("at least one"));
  EXPECT_THAT(Check(ChoiceFormat{{"a", ""}}), FailsWith("choice 1 is empty"));
  EXPECT_THAT(Check(ChoiceFormat{{"\xFF"}}), FailsWith("choice 0 is not valid UTF-8"));
  EXPECT_THAT(Check(ChoiceFormat{{std::string(40000, 'a')}}), FailsWith("the limit is 32768"));
}

TEST_F(Grammar, EachToolHasItsOwnArgumentsAndReferences) {
  const auto taking = [](const std::string& value) {
    return R"({"properties": {"x": {"$ref": "#/$defs/x"}}, "$defs": {"x": {"const": )" + value +
           "}}}";
  };
  ToolCallFormat format{{{"f", taking("1")}, {"g", taking("2")}, {"h", ""}}};
  const std::string f = R"({"name":"f","arguments":{"x":1}})";
  const std::string g = R"({"name": "g", "arguments": {"x": 2}})";
  Expect(format, {f, g, R"({"name":"h","arguments":{}})"},
         {R"({"name":"g","arguments":{"x":1}})", R"({"name":"i","arguments":{}})", "[" + f + "]"});
  format.several = true;
  Expect(format, {f, "[" + f + "]"}, {"[]"});
  format.alone = false;
  Expect(format, {"[" + f + "]", "[" + g + ", " + f + "]"}, {"[]", f});
  EXPECT_THAT(Check(ToolCallFormat{{{"f", R"({"not": {}})"}}}),
              FailsWith("f# has the keyword not"));
}

TEST_F(Grammar, ArgumentsAreAnObject) {
  Expect(ToolCallFormat{{{"f", R"({"description": "None."})"}}},
         {R"({"name":"f","arguments":{"a":1}})"}, {R"({"name":"f","arguments":[]})"});
  for (const char* schema : {R"({"type": "string"})", R"({"anyOf": [{"type": "object"}, {}]})"}) {
    EXPECT_THAT(Check(ToolCallFormat{{{"f", schema}}}), FailsWith("f# must describe an object"));
  }
}

TEST_F(Grammar, AUnionsTagIsAlwaysWritten) {
  ExpectSchema(R"({"oneOf": [{"properties": {"k": {"const": 1}}},
                             {"oneOf": [{"properties": {"k": {"const": 2}, "c": {"const": 3}}},
                                        {"properties": {"k": {"const": 2}, "c": {"const": 4}}}]}]})",
               {R"({"k":1})", R"({"k":2,"c":4})"}, {"{}", R"({"k":2})", R"({"c":4})"});
}

TEST_F(Grammar, NamesMayComeFromAnEnum) {
  ExpectSchema(R"({"propertyNames": {"$ref": "#/$defs/n"}, "additionalProperties": {"const": 1},
                   "$defs": {"n": {"enum": ["a", "b"]}}})",
               {"{}", R"({"b":1})", R"({"a":1,"b":1})"}, {R"({"c":1})", R"({"a":2})"});
}

TEST_F(Grammar, OnlyWhatFollowsTheReasoningIsConstrained) {
  // The first has a token for each marker, and the second must spell them.
  for (const char* family : {"qwen", "smollm2"}) {
    UseFamily(family);
    Expect(JsonObjectFormat{}, {"{}", "<think></think>{}", "<think>\n\ta </ < b</think>\n\n{}"},
           {"\n{}", "<think>a", "<think></think>", "<think></think>a", "<think></think>\n\n\n{}",
            "<think></think><think></think>{}", "<think></think>{}\n"},
           {.reasoning_start = "<think>", .reasoning_end = "</think>"});
    Expect(JsonObjectFormat{}, {"{} <</think>\n{}"}, {"{}", "</think></think>{}"},
           {.reasoning_end = "</think>"});
  }
}

TEST_F(Grammar, AToolCallMayStandInPlaceOfTheValue) {
  UseFamily("mistral");
  ASSERT_OK_AND_ASSIGN(
      const auto constraint,
      compiler_->Compile(JsonObjectFormat{}, {.escape = "[INST]"}, ToolCallFormat{{{"f", ""}}}));
  const std::string call = R"({"name":"f","arguments":{}})";
  for (const std::string& text : {std::string("{}"), "[INST]" + call, "[INST]\n" + call}) {
    EXPECT_TRUE(Allows(*constraint, text)) << text;
  }
  for (const char* text : {"anything", "{}[INST]", "[INST]", "[INST]{}", "[INST][INST]"}) {
    EXPECT_FALSE(Allows(*constraint, text)) << text;
  }
}

TEST_F(Grammar, RefusesOtherKeywordsByNameAndPlace) {
  for (const std::string keyword :
       {"pattern", "uniqueItems", "not", "if", "multipleOf", "contains", "minProperties",
        "patternProperties", "dependentRequired", "unevaluatedItems", "$anchor", "$id", "typo"}) {
    ExpectRefusal(R"({"properties": {"a": {")" + keyword + R"(": true}}})",
                  "#/properties/a has the keyword " + keyword + ",");
  }
  ExpectRefusal(R"({"$ref": "#", "minimum": 1})", "minimum beside $ref");
  ExpectRefusal(R"({"enum": ["abc"], "maxLength": 1})", "maxLength beside enum");
  ExpectRefusal(R"({"allOf": [{}, {}]})", "#/allOf is supported only");
  ExpectRefusal(R"({"oneOf": [{"type": "integer"}, {"type": "number"}]})", "#/oneOf is supported");
  ExpectRefusal(R"({"format": "email"})", "email");
}

TEST_F(Grammar, RefusesSchemasThatAreMalformedOrAllowNothing) {
  ExpectRefusal("{", "not valid JSON");
  ExpectRefusal("[]", "must be a schema");
  ExpectRefusal("false", "allows no value");
  ExpectRefusal(R"({"type": "text"})", "not a type");
  ExpectRefusal(R"({"minLength": -1})", "#/minLength must be");
  ExpectRefusal(R"({"minItems": 2, "maxItems": 1})", "minItems above its maxItems");
  ExpectRefusal(R"({"type": "integer", "minimum": 1.2, "maximum": 1.8})", "leave no integer");
  ExpectRefusal(R"({"type": "string", "enum": [1]})", "#/enum has no value");
  ExpectRefusal(R"({"required": ["a"], "additionalProperties": false})", "#/required names a");
  ExpectRefusal(R"({"$ref": "other.json"})", "other documents are not read");
  ExpectRefusal(R"({"$ref": "#/$defs/a"})", "not in the schema");
  ExpectRefusal(R"({"$ref": "#"})", "comes back to itself");
  ExpectRefusal(R"({"properties": {"a": {"$ref": "#"}}, "required": ["a"]})", "requires itself");
}

TEST_F(Grammar, RefusesSchemasOverTheLimits) {
  ExpectRefusal(R"({"title": ")" + std::string(300000, 'a') + "\"}", "the limit is 262144");
  ExpectRefusal(std::string(100000, '['), "more than 64 deep");
  ExpectRefusal(R"({"anyOf": [)" + Repeated("{},", 3000) + "{}]}", "more than 2048 subschemas");
  ExpectRefusal(R"({"const": ")" + std::string(40000, 'a') + "\"}", "more than 32768 bytes");
  std::string properties = R"("last": {})";
  for (int i = 0; i < 256; ++i) absl::StrAppend(&properties, R"(, "p)", i, R"(": {})");
  ExpectRefusal(R"({"properties": {)" + properties + "}}", "# has 257 optional properties");
}

TEST_F(Grammar, AConstraintOutlivesItsCompilerAndNeedsAnEosToken) {
  ASSERT_OK_AND_ASSIGN(const auto constraint, compiler_->Compile(JsonObjectFormat{}));
  compiler_.emplace(tokenizer_, tokenizer_->size(), Ids{});
  EXPECT_TRUE(Allows(*constraint, "{}"));
  EXPECT_THAT(Check(JsonObjectFormat{}), FailsWith("no EOS token"));
}

}  // namespace
}  // namespace nibble::test
