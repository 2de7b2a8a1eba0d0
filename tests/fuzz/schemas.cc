// JSON Schemas and regular expressions, and the answers that they allow.
#include <nlohmann/json.hpp>
#include <random>

#include "base/check.h"
#include "kernels/spec/sampling.h"
#include "server/grammar/compile/compiler.h"
#include "tests/fuzz/targets.h"
#include "tests/server/text/families.h"

namespace nibble::fuzz {
namespace {

constexpr int kMaxWalkedTokens = 24;

std::vector<std::string> Seeds() {
  return {
      R"({"type": "object", "required": ["a"], "additionalProperties": false, "properties":
          {"a": {"type": "integer", "minimum": -5, "exclusiveMaximum": 120}, "b": {"const": "é"}}})",
      R"({"type": "array", "minItems": 1, "maxItems": 3, "prefixItems": [{"type": "null"}],
          "items": {"type": ["string", "boolean"], "minLength": 1, "maxLength": 4}})",
      R"({"$ref": "#/$defs/N", "$defs": {"N": {"anyOf": [{"enum": [1.5, "\"", [], {"a": null}]},
          {"type": "object", "properties": {"next": {"$ref": "#/$defs/N"}}, "title": "N"}]}}})",
      R"({"allOf": [{"type": "object", "additionalProperties": {"multipleOf": 0.25}}],
          "patternProperties": {"^a": {"format": "date"}}, "propertyNames": {"maxLength": 3}})",
      R"({"$id": "a/b", "oneOf": [{"type": "integer"}, {"minimum": 2}, {"$ref": "b#n"}],
          "$defs": {"n": {"$anchor": "n", "not": {"pattern": "x$"}, "nullable": true}}})",
      R"({"type": "array", "uniqueItems": true, "contains": {"type": "object"}, "items": {
          "if": {"required": ["a"]}, "then": {"maxProperties": 2}, "dependencies": {"a": ["b"]}}})",
      R"(^(?!ab)(?<n>[^\W\d]|\u00e9|\p{Lu}){2,5}?\b[-x-z]*(?=\s)\x20.$)",
  };
}

// No allowed token leads to a dead end, and the masks agree with Accept. Returns a finished answer.
std::optional<std::string> Walk(const Constraint& constraint, const Tokenizer& tokenizer,
                                std::minstd_rand dice) {
  const std::unique_ptr<Matcher> matcher = constraint.NewMatcher();
  std::string answer;
  for (int count = 0; count < kMaxWalkedTokens; ++count) {
    const absl::StatusOr<TokenMask> mask = matcher->NextMask();
    if (!mask.ok()) {
      NIBBLE_CHECK(mask.status().message().find("too many alternatives") != std::string::npos);
      break;
    }
    if (MaskAllows(mask->data(), test::kEos)) return answer;
    auto token = static_cast<int32_t>(dice() % tokenizer.size());
    for (int tries = 0; !MaskAllows(mask->data(), token); token = (token + 1) % tokenizer.size()) {
      if (token != test::kEos && ++tries < 20) NIBBLE_CHECK(!matcher->Accept(token).ok());
    }
    NIBBLE_CHECK(matcher->Accept(token).ok());
    answer += tokenizer.Piece(token);
  }
  return std::nullopt;
}

bool Run(std::string_view input) {
  static const std::shared_ptr<const Tokenizer> tokenizer = test::LoadFamily("qwen");
  static const ConstraintCompiler compiler(tokenizer, tokenizer->size(), {test::kEos});
  const std::string text(input);
  using enum Grammar::Notation;
  const Grammar grammars[] = {Grammar::Value{text, kJson}, Grammar::Value{text, kXmlParameters},
                              Grammar::Value{text, kAtemParameters}, Grammar::Value{text, kGemma},
                              Grammar::Regex{text}};
  bool accepted = false;
  for (const Grammar& grammar : std::span(grammars).subspan(input.starts_with('{') ? 0 : 4)) {
    // A full compile can take a second, which would starve the search.
    const auto constraint = compiler.Compile(grammar, {.quick = true});
    if (!constraint.ok()) break;
    accepted = true;
    const auto answer = Walk(**constraint, *tokenizer, std::minstd_rand(input.size()));
    if (answer && &grammar == grammars) NIBBLE_CHECK(nlohmann::json::accept(*answer));
  }
  return accepted;
}

}  // namespace

const Target kSchema{"schema", Seeds, Run};

}  // namespace nibble::fuzz
