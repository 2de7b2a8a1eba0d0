// Containers, combinations and references under a schema.
#include "tests/server/grammar/fixture.h"

namespace nibble::test {
namespace {

using Schemas = FormatTest;

TEST_F(Schemas, WhiteSpaceIsASpaceOrAnIndentedLine) {
  for (const char* family : {"qwen", "gemma", "llama2"}) {
    UseFamily(family);
    Expect(G::Of(JsonObjectFormat{}),
           {"{}", R"({"a":[1,{"b":null}]})", R"({ "a" : [ 1.5e3 , true ] , "b": "  " })",
            "{\n    \"a\": [\r\n\t\t1\n    ]\n}"},
           {"", "{"},
           {"[", " ", "{} ", "{}\n", "{}{", "{  ", "{\n\n", "{\t", "{\n" + std::string(17, ' '),
            R"({"a":1,})"});
  }
}

TEST_F(Schemas, KeysComeInAnyOrderAndOnce) {
  ExpectSchema(R"({"properties": {"z": {"type": "null"}, "title": {"const": 1}, "a\"/": true},
                   "required": ["title"], "description": "Ignored."})",
               {R"({"title":1})", R"({"title":1,"z":null})", R"({"a\"\/":[],"z":null,"title":1})"},
               {},
               {"{}", R"({"title":2)", R"({"title":1,"t)", R"({"title":1,"b)",
                R"({"title":1,"z":null,"a\"/":0,)"});
  ExpectSchema(R"({"type": "object"})", {R"({"a":1,"ab":2,"":3})"}, {},
               {R"({"a":1,"a")", R"({"a":1,"\u0061")"});
}

TEST_F(Schemas, OnlyAnObjectThatListsPropertiesAndSaysNoMoreIsClosed) {
  const std::string more = R"({"age": 41, "name": "Bob"})";
  const std::string listed = R"("properties": {"name": {"type": "string"}})";
  ExpectSchema("{" + listed + "}", {R"({"name": "Bob"})"}, {more});
  ExpectSchema("{" + listed + R"(, "additionalProperties": true})", {more}, {R"({"name": 1})"});
  ExpectSchema("{" + listed + R"(, "required": ["age"]})", {more}, {R"({"age": 1, "b": 1})"});
  ExpectSchema(R"({"allOf": [{)" + listed + R"(}, {"properties": {"age": {}}}]})", {more},
               {R"({"b": 1})"});
  for (const char* open : {R"({"properties": {}})", R"({"required": ["age"]})",
                           R"({"not": {"properties": {"age": {"const": 1}}}})"}) {
    ExpectSchema(open, {more}, {});
  }
}

TEST_F(Schemas, PatternsNamesAndCountsOfKeys) {
  ExpectSchema(R"({"properties": {"xa": {"minimum": 5}}, "additionalProperties": {"type": "null"},
                   "patternProperties": {"^x": {"type": "integer"}, "y": {"maximum": 2}}})",
               {R"({"xa":5,"xy":2,"y":"","b":null})"},
               {R"({"xa":4})", R"({"xa":""})", R"({"xy":3})", R"({"b":1})"});
  ExpectSchema(R"({"propertyNames": {"pattern": "^[ab]$"}})", {R"({"b":1,"a":1})"}, {},
               {R"({"a":1,"a)", R"({"a":1,"b":1,)", R"({"c)"});
  ExpectSchema(R"({"propertyNames": {"enum": ["a", "b"]}, "additionalProperties": {"const": 1}})",
               {"{}", R"({"b":1,"a":1})"}, {R"({"c":1})", R"({"a":2})"});
  ExpectSchema(R"({"required": ["r"], "minProperties": 2, "maxProperties": 2})",
               {R"({"a":1,"r":1})"}, {}, {R"({"r":1})", R"({"a":1,"b)", R"({"r":1,"a":1,)"});
  ExpectSchema(R"({"dependentRequired": {"a": ["b"]}})", {R"({"b":1})", R"({"a":1,"b":1})"},
               {R"({"a":1})"});
}

TEST_F(Schemas, ArraysAndTuples) {
  ExpectSchema(R"({"items": {"type": "boolean"}, "minItems": 1, "maxItems": 2})",
               {"[true]", "[true, false]"}, {}, {"[]", "[1", "[true,true,"});
  for (const std::string key : {"items", "prefixItems"}) {
    ExpectSchema("{\"" + key + R"(": [{"const": 1}, {"type": ["string", "null"]}]})",
                 {"[]", "[1]", "[1,null]", R"([1,"a",{}])"}, {"[null,1]", "[1,1]"});
  }
  ExpectSchema(R"({"contains": {"const": 1}, "maxItems": 2})", {"[1]", "[2,1]", "[1,1]"}, {},
               {"[]", "[2]", "[2,2"});
}

TEST_F(Schemas, UniqueItemsLeadToNoDeadEnd) {
  const auto unique = [](const std::string& items) {
    return R"({"uniqueItems": true, "items": )" + items + "}";
  };
  ExpectSchema(unique("{}"), {R"([1,"1",true,[1],{"a":1},{"a":1,"b":2},10,"1a"])"},
               {"[1,1.0]", "[10,1e1]", R"(["a","\u0061"])", R"([{"a":1,"b":2},{"b":2,"a":1}])"},
               {"[null,n", "[[],[]"});
  ExpectSchema(unique(R"({"enum": ["ab", "ac", 1]})"), {R"(["ac",1,"ab"])"}, {},
               {R"(["ab","ab)", R"(["ab","ac",")", R"(["ab","ac",1,)", "[1,1"});
  ExpectSchema(unique(R"({"type": "integer", "minimum": 1, "maximum": 3})"), {"[3,1,2]"}, {},
               {"[1,1", "[1,2,3,"});
  ExpectSchema(unique(R"({"properties": {"a": {"type": "boolean"}, "b": {"type": "boolean"}},
                          "type": "object", "required": ["a", "b"]})"),
               {R"([{"a":true,"b":true},{"b":true,"a":false}])"}, {},
               {R"([{"a":true,"b":true},{"b":true,"a":t)",
                R"([{"a":true,"b":true},{"a":true,"b":false},{"a":t)"});
  ExpectSchema(unique(R"({"type": "array", "items": {"const": 0}, "maxItems": 1})"), {"[[0],[]]"},
               {}, {"[[0],[0", "[[0],[],"});
}

TEST_F(Schemas, ConstraintsBesideAReferenceOrAUnionHold) {
  ExpectSchema(R"({"$ref": "#/$defs/n", "maximum": 3, "$defs": {"n": {"type": "integer"}}})", {"3"},
               {"4", "null"});
  ExpectSchema(R"({"anyOf": [{"type": "string"}, {"type": "null"}], "maxLength": 1})",
               {"\"a\"", "null"}, {"\"ab\""});
  ExpectSchema(R"({"enum": ["a", "abc", {"k": [1], "l": 2}], "maxLength": 1})",
               {"\"a\"", R"({"l": 2, "k": [1]})"}, {"\"abc\""});
  ExpectSchema(R"({"type": "string", "nullable": true})", {"null", "\"\""}, {"1"});
}

TEST_F(Schemas, OneOfMeansExactlyOne) {
  ExpectSchema(R"({"oneOf": [{"type": "integer"}, {"type": "number", "minimum": 2}]})",
               {"1", "2.5"}, {"2", "3.0", "1.5"});
  ExpectSchema(R"({"type": "object", "properties": {"a": {}, "b": {}},
                   "oneOf": [{"required": ["a"]}, {"required": ["b"]}]})",
               {R"({"a":1})", R"({"b":1})"}, {}, {"{}", R"({"a":1,)"});
  ExpectSchema(
      R"({"oneOf": [{"properties": {"k": {"const": 1}}}, {"properties": {"k": {"const": 2}}}]})",
      {R"({"k":1})", R"({"k":2})"}, {"{}", "1"});
  ExpectSchema(R"({"oneOf": [{"items": {"type": "integer"}}, {"items": {"minimum": 2}}]})",
               {"[2,1]", "[2.5]"}, {"[]", "[2]"});
}

TEST_F(Schemas, ADiscriminatorIsAlwaysWritten) {
  ExpectSchema(R"({"discriminator": {"propertyName": "k"},
                   "oneOf": [{"properties": {"k": {"const": 1}}},
                             {"properties": {"k": {"const": 2}}, "required": ["k"]}]})",
               {R"({"k":1})", R"({"k":2})"}, {"{}"});
}

TEST_F(Schemas, NegationsAndConditions) {
  ExpectSchema(R"({"type": "string", "not": {"enum": ["a"]}})", {"\"ab\"", "\"\""}, {"\"a\""});
  std::string conditions = "{}";
  for (int i = 0; i < 30; ++i) {
    absl::StrAppend(&conditions, R"(, {"if": {"properties": {"k": {"const": )", i,
                    R"(}}}, "then": {"properties": {"v": {"const": )", i + 1, "}}}}");
  }
  ExpectSchema(R"({"type": "object", "properties": {"k": {}, "v": {}}, "required": ["k", "v"],
                   "allOf": [)" +
                   conditions + "]}",
               {R"({"v":8,"k":7})", R"({"k":30,"v":0})"}, {R"({"v":7,"k":7})"});
}

TEST_F(Schemas, ReferencesMayRecurseAndHaveNames) {
  ExpectSchema(R"({"anyOf": [{"enum": [0]}, {"type": "array", "items": {"$ref": "#"}}]})",
               {"0", "[[],[0,[0]]]", Repeated("[", 300) + Repeated("]", 300)}, {"[[1]]"});
  ExpectSchema(R"({"$ref": "#/definitions/a~1b%20c", "definitions": {"a/b c": {"const": "é"}}})",
               {"\"é\""}, {"\"e\""});
  ExpectSchema(
      R"({"$id": "http://example.com/a/root", "prefixItems": [{"$ref": "b"}, {"$ref": "#n"}],
                   "$defs": {"x": {"$anchor": "n", "const": 2},
                             "b": {"$id": "b", "$ref": "#/$defs/x", "$defs": {"x": {"const": 1}}}}})",
      {"[1,2]"}, {"[2]", "[1,1]"});
}

TEST_F(Schemas, UndefinedKeywordsAreIgnored) {
  ExpectSchema(R"({"type": "string", "x-label": "A", "javaName": 1, "self": {"type": "null"}})",
               {"\"x\""}, {"null"});
}

TEST_F(Schemas, WhatCannotBeEnforcedIsRefusedByNameAndPlace) {
  ExpectRefusal(R"({"properties": {"a": {"$dynamicRef": "#a"}}})",
                "#/properties/a has the keyword $dynamicRef");
  ExpectRefusal(R"({"contains": {}, "maxContains": 1})", "#/maxContains is not supported");
  ExpectRefusal(R"({"allOf": [{}], "unevaluatedProperties": false})",
                "unevaluatedProperties beside");
  ExpectRefusal(R"({"not": {"uniqueItems": true}})", "#/not needs the negation of uniqueItems");
  ExpectRefusal(R"({"items": {"pattern": "(a)\\1"}})", "#/items/pattern has a backreference");
}

TEST_F(Schemas, MalformedOnesAndThoseWithoutAValueAreRefused) {
  ExpectRefusal("{", "not valid JSON");
  ExpectRefusal("[]", "must be a schema");
  ExpectRefusal("false", "# allows no value");
  ExpectRefusal(R"({"type": "text"})", "not a type");
  ExpectRefusal(R"({"minLength": -1})", "#/minLength must be");
  ExpectRefusal(R"({"multipleOf": 0})", "#/multipleOf must be above 0");
  ExpectRefusal(R"({"type": "object", "required": ["a"],
                    "properties": {"a": {"type": "integer", "minimum": 1.2, "maximum": 1.8}}})",
                "#/properties/a allows no value");
  ExpectRefusal(R"({"type": "string", "enum": [1]})", "# allows no value");
  ExpectRefusal(R"({"items": {"type": "boolean"}, "uniqueItems": true, "minItems": 3})",
                "too few distinct values");
  ExpectRefusal(R"({"$ref": "other.json"})", "other documents are not read");
  ExpectRefusal(R"({"$ref": "#/$defs/a"})", "not in the schema");
  ExpectRefusal(R"({"$ref": "#"})", "comes back to itself");
  ExpectRefusal(R"({"type": "object", "properties": {"a": {"$ref": "#"}}, "required": ["a"]})",
                "requires itself");
}

}  // namespace
}  // namespace nibble::test
