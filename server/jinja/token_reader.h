#pragma once

#include <algorithm>
#include <string_view>
#include <utility>
#include <vector>

#include "server/jinja/lexer.h"
#include "server/jinja/limits.h"
#include "server/jinja/marked_string.h"

namespace nibble::jinja {

// The parsers' place in the tokens. A "word" is a name, a symbol or a tag's delimiter.
class TokenReader {
 public:
  // Counts one level of the parsers' recursion while it lives.
  class Level {
   public:
    explicit Level(TokenReader& reader) : reader_(reader) { reader.CheckDepth(++reader.depth_); }
    ~Level() { --reader_.depth_; }

   private:
    TokenReader& reader_;
  };

  explicit TokenReader(std::vector<Token> tokens) : tokens_(std::move(tokens)) {}

  const Token& Peek(size_t ahead = 0) const {
    return tokens_[std::min(at_ + ahead, tokens_.size() - 1)];
  }
  const Token& Next() { return tokens_[std::min(at_++, tokens_.size() - 1)]; }
  int line() const { return Peek().line; }

  bool At(Token::Kind kind) const { return Peek().kind == kind; }
  bool At(std::string_view word, size_t ahead = 0) const {
    const Token& token = Peek(ahead);
    return token.kind != Token::kText && token.kind != Token::kString && token.text == word;
  }
  bool Skip(std::string_view word) {
    if (!At(word)) return false;
    ++at_;
    return true;
  }
  void Expect(std::string_view word) {
    if (!Skip(word)) FailExpecting("'", word, "'");
  }
  std::string_view ExpectName() {
    if (!At(Token::kName)) FailExpecting("a name");
    return Next().text;
  }

  template <class... Pieces>
  [[noreturn]] void FailExpecting(const Pieces&... wanted) const {
    FailAt(line(), "expected ", wanted..., ", but found ",
           At(Token::kString) ? "a string" : "'" + Shorten(Peek().text) + "'");
  }

  void CheckDepth(int depth) const {
    if (depth > kMaxSyntaxDepth) FailAt(line(), "nested more than ", kMaxSyntaxDepth, " deep");
  }

 private:
  std::vector<Token> tokens_;
  size_t at_ = 0;
  int depth_ = 0;
};

}  // namespace nibble::jinja
