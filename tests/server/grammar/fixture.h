// Asks which answers a format allows. tests/schemas checks random ones against a validator.
#pragma once

#include <optional>
#include <utility>

#include "kernels/spec/sampling.h"
#include "server/grammar/compile/compiler.h"
#include "tests/server/text/families.h"
#include "tests/support/status.h"

namespace nibble::test {

using G = Grammar;
using Texts = std::initializer_list<std::string>;

inline std::string Repeated(const std::string& text, int times) {
  std::string repeated;
  while (times-- > 0) repeated += text;
  return repeated;
}

class FormatTest : public testing::Test {
 protected:
  FormatTest() { UseFamily("qwen"); }

  void UseFamily(const std::string& family) { Use(LoadFamily(family)); }
  void Use(std::shared_ptr<const Tokenizer> tokenizer) {
    tokenizer_ = std::move(tokenizer);
    compiler_.emplace(tokenizer_, tokenizer_->size() + 40, Ids{kEos});
    tokens_.clear();
    for (int32_t token = 0; token < tokenizer_->size(); ++token) {
      tokens_[tokenizer_->Piece(token)] = token;
    }
  }

  // Returns how many bytes of a text the masks allow, and one more if it may end there. It takes
  // the longest pieces, so that tokens span the parts of a value and markers stay whole.
  size_t AllowedBytes(const Constraint& constraint, std::string_view text) const {
    const auto matcher = constraint.NewMatcher();
    for (size_t done = 0;;) {
      const absl::StatusOr<TokenMask> mask = matcher->NextMask();
      EXPECT_OK(mask.status()) << "after " << text.substr(0, done);
      if (!mask.ok()) return done;
      if (done == text.size()) return done + MaskAllows(mask->data(), kEos);
      std::string_view piece = text.substr(done, 32);
      while (!tokens_.contains(piece)) piece.remove_suffix(1);
      const int32_t token = tokens_.at(piece);
      if (token == kEos || !MaskAllows(mask->data(), token)) return done;
      EXPECT_OK(matcher->Accept(token));
      done += piece.size();
    }
  }

  // The `others` are not whole answers. The `dead_ends` are not even the start of one.
  void Expect(const Grammar& grammar, Texts allowed, Texts others, Texts dead_ends = {}) {
    ASSERT_OK_AND_ASSIGN(const auto constraint, compiler_->Compile(grammar));
    for (const auto& text : allowed)
      EXPECT_GT(AllowedBytes(*constraint, text), text.size()) << text;
    for (const auto& text : others) EXPECT_LE(AllowedBytes(*constraint, text), text.size()) << text;
    for (const auto& text : dead_ends)
      EXPECT_LT(AllowedBytes(*constraint, text), text.size()) << text;
  }
  void ExpectSchema(const std::string& schema, Texts allowed, Texts others, Texts dead_ends = {}) {
    SCOPED_TRACE(schema.substr(0, 200));
    Expect(G::Value{schema}, allowed, others, dead_ends);
  }

  absl::Status Check(const Grammar& grammar) { return compiler_->Compile(grammar).status(); }
  void ExpectRefusal(const std::string& schema, const std::string& message) {
    const absl::Status status = Check(G::Value{schema});
    EXPECT_TRUE(absl::IsInvalidArgument(status)) << schema.substr(0, 200);
    EXPECT_THAT(status, FailsWith(message));
  }

  std::shared_ptr<const Tokenizer> tokenizer_;
  std::optional<ConstraintCompiler> compiler_;
  std::map<std::string_view, int32_t> tokens_;
};

}  // namespace nibble::test
