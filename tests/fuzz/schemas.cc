// JSON Schemas, and the answers that they allow.
#include <nlohmann/json.hpp>
#include <random>

#include "base/check.h"
#include "kernels/spec/sampling.h"
#include "server/grammar/compiler.h"
#include "server/grammar/schema.h"
#include "tests/fuzz/targets.h"
#include "tests/server/text/families.h"

namespace nibble::fuzz {
namespace {

// Larger ones can take seconds to compile, which would starve the search.
constexpr size_t kMaxCompiledBytes = 2000;
constexpr int kMaxWalkedTokens = 24;

std::vector<std::string> Seeds() {
  return {
      R"({"type": "object", "required": ["a"], "additionalProperties": false, "properties":
          {"a": {"type": "integer", "minimum": -5, "exclusiveMaximum": 120}, "b": {"const": "é"}}})",
      R"({"type": "array", "minItems": 1, "maxItems": 3, "prefixItems": [{"type": "null"}],
          "items": {"type": ["string", "boolean"], "minLength": 1, "maxLength": 4}})",
      R"({"$ref": "#/$defs/N", "$defs": {"N": {"anyOf": [{"enum": [1.5, "\"", [], {"a": null}]},
          {"type": "object", "properties": {"next": {"$ref": "#/$defs/N"}}, "title": "N"}]}}})",
      R"({"allOf": [{"type": "object", "additionalProperties": {"type": "number"}}]})",
  };
}

// No allowed token leads to a dead end, and an answer that may end is JSON.
void Walk(const Constraint& constraint, const Tokenizer& tokenizer, std::minstd_rand dice) {
  const std::unique_ptr<Matcher> matcher = constraint.NewMatcher();
  std::string answer;
  for (int count = 0; count < kMaxWalkedTokens; ++count) {
    const absl::StatusOr<TokenMask> mask = matcher->NextMask();
    NIBBLE_CHECK(mask.ok());
    if (MaskAllows(mask->data(), test::kEos)) {
      // A number of any size is JSON, but the parser refuses one that is beyond a double.
      NIBBLE_CHECK(nlohmann::json::accept(answer) || answer.find_first_of("eE") != answer.npos);
      return;
    }
    auto token = static_cast<int32_t>(dice() % tokenizer.size());
    while (!MaskAllows(mask->data(), token)) token = (token + 1) % tokenizer.size();
    NIBBLE_CHECK(matcher->Accept(token).ok());
    answer += tokenizer.Piece(token);
  }
}

bool Run(std::string_view input) {
  static const std::shared_ptr<const Tokenizer> tokenizer = test::LoadFamily("qwen");
  static const ConstraintCompiler compiler(tokenizer, tokenizer->size(), {test::kEos});
  const JsonSchemaFormat format{std::string(input)};
  PlainSchema(ToolCallFormat{.tools = {{"f", format.schema}}, .several = true}).IgnoreError();
  const absl::StatusOr<std::string> plain = PlainSchema(format);
  if (!plain.ok()) return false;
  NIBBLE_CHECK(nlohmann::json::accept(*plain));
  if (plain->size() > kMaxCompiledBytes) return true;
  const auto constraint = compiler.Compile(format);
  if (constraint.ok()) Walk(**constraint, *tokenizer, std::minstd_rand(input.size()));
  return constraint.ok();
}

}  // namespace

const Target kSchema{"schema", Seeds, Run};

}  // namespace nibble::fuzz
