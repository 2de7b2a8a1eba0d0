#include "server/jinja/parser.h"

#include <initializer_list>

#include "server/jinja/expression_parser.h"
#include "server/jinja/token_reader.h"

namespace nibble::jinja {
namespace {

class Parser {
 public:
  Parser(std::string_view source, Program& program)
      : tokens_(Tokenize(source)), expressions_(tokens_, program) {}

  Statement::Body Run() {
    Statement::Body body = ParseUntil({});
    if (const std::optional<Error>& unknown = expressions_.unknown_builtin()) throw *unknown;
    return body;
  }

 private:
  using Words = std::initializer_list<std::string_view>;

  // Stops at the end of the template, or at a tag's name that is one of `ends`.
  Statement::Body ParseUntil(Words ends) {
    const TokenReader::Level level(tokens_);
    Statement::Body body;
    while (!tokens_.At(Token::kEnd)) {
      const Token& token = tokens_.Next();
      Statement statement{Statement::kPrint, token.line};
      if (token.kind == Token::kText) {
        statement.expressions.push_back(expressions_.Literal(token.text, token.line));
      } else if (token.kind == Token::kOutputBegin) {
        statement.expressions.push_back(expressions_.ParseTuple());
        tokens_.Expect("}}");
      } else {
        for (const std::string_view end : ends) {
          if (tokens_.At(end)) return body;
        }
        ParseTag(statement, ends);
        tokens_.Expect("%}");
      }
      body.push_back(std::move(statement));
    }
    return body;
  }

  // Ends the open tag, and adds a body to the statement. Returns which of `ends` closed it; the
  // last of them is the one that must come in the end.
  std::string_view ParseBody(Statement& statement, Words ends) {
    tokens_.Skip(":");
    tokens_.Expect("%}");
    statement.bodies.push_back(ParseUntil(ends));
    if (tokens_.At(Token::kEnd)) FailAt(statement.line, "the tag has no '", ends.end()[-1], "'");
    return tokens_.ExpectName();
  }

  void ParseTag(Statement& statement, Words ends) {
    const std::string_view name = tokens_.ExpectName();
    if (name == "if") return ParseIf(statement);
    if (name == "for") return ParseFor(statement);
    if (name == "set") return ParseSet(statement);
    if (name == "macro") return ParseMacro(statement);
    if (name == "filter") return ParseFilter(statement);
    if (name == "with") return ParseWith(statement, "endwith");
    // transformers' mark for the text that a model is trained on. It only makes a scope.
    if (name == "generation") return ParseWith(statement, "endgeneration");
    if (name == "break" || name == "continue") {
      if (!in_loop_) FailAt(statement.line, "'", name, "' is outside a loop");
      statement.kind = name == "break" ? Statement::kBreak : Statement::kContinue;
      return;
    }
    if (!name.starts_with("end") && name != "else" && name != "elif") {
      FailAt(statement.line, "the tag '", Shorten(name), "' is not supported");
    }
    if (ends.size() == 0) FailAt(statement.line, "unexpected '", Shorten(name), "'");
    FailAt(statement.line, "expected '", ends.end()[-1], "', but found '", Shorten(name), "'");
  }

  void ParseIf(Statement& statement) {
    statement.kind = Statement::kIf;
    const std::optional<Error> unknown_before = expressions_.unknown_builtin();
    std::string_view end;
    do {
      statement.expressions.push_back(expressions_.ParseTuple(/*conditional=*/false));
      end = ParseBody(statement, {"elif", "else", "endif"});
    } while (end == "elif");
    if (end == "else") ParseBody(statement, {"endif"});
    expressions_.unknown_builtin() = unknown_before;
  }

  void ParseFor(Statement& statement) {
    statement.kind = Statement::kFor;
    statement.expressions.push_back(expressions_.ParseTarget(/*allow_attribute=*/false));
    tokens_.Expect("in");
    statement.expressions.push_back(expressions_.ParseTuple(/*conditional=*/false));
    if (tokens_.Skip("if")) statement.expressions.push_back(expressions_.Parse());
    if (tokens_.At("recursive")) FailAt(tokens_.line(), "a recursive loop is not supported");
    const bool was_in_loop = std::exchange(in_loop_, true);
    const std::string_view end = ParseBody(statement, {"else", "endfor"});
    in_loop_ = was_in_loop;
    if (end == "else") ParseBody(statement, {"endfor"});
  }

  Expression ParseFiltersOfBody(bool first_has_bar) {
    Expression value{.kind = Expression::kCapture, .line = tokens_.line()};
    if (!first_has_bar) value = expressions_.ParseFilter(std::move(value));
    while (tokens_.Skip("|")) value = expressions_.ParseFilter(std::move(value));
    return value;
  }

  void ParseSet(Statement& statement) {
    statement.expressions.push_back(expressions_.ParseTarget(/*allow_attribute=*/true));
    if (tokens_.Skip("=")) {
      statement.kind = Statement::kSet;
      statement.expressions.push_back(expressions_.ParseTuple());
      return;
    }
    statement.kind = Statement::kSetBlock;
    statement.expressions.push_back(ParseFiltersOfBody(/*first_has_bar=*/true));
    ParseBody(statement, {"endset"});
  }

  void ParseFilter(Statement& statement) {
    statement.kind = Statement::kFilter;
    statement.expressions.push_back(ParseFiltersOfBody(/*first_has_bar=*/false));
    ParseBody(statement, {"endfilter"});
  }

  void ParseWith(Statement& statement, std::string_view end) {
    statement.kind = Statement::kWith;
    while (!tokens_.At("%}")) {
      if (!statement.expressions.empty()) tokens_.Expect(",");
      statement.expressions.push_back(expressions_.ParseTarget(/*allow_attribute=*/false));
      tokens_.Expect("=");
      statement.expressions.push_back(expressions_.Parse());
    }
    ParseBody(statement, {end});
  }

  void ParseMacro(Statement& statement) {
    statement.kind = Statement::kMacro;
    statement.expressions.push_back(expressions_.ParseVariable());
    tokens_.Expect("(");
    while (!tokens_.Skip(")")) {
      if (statement.expressions.size() > 1) tokens_.Expect(",");
      Expression parameter = expressions_.ParseVariable();
      if (tokens_.Skip("=")) parameter.children.push_back(expressions_.Parse());
      statement.expressions.push_back(std::move(parameter));
    }
    const bool was_in_loop = std::exchange(in_loop_, false);
    ParseBody(statement, {"endmacro"});
    in_loop_ = was_in_loop;
  }

  TokenReader tokens_;
  ExpressionParser expressions_;
  bool in_loop_ = false;
};

}  // namespace

Program ParseProgram(std::string_view source) {
  Program program;
  program.body = Parser(source, program).Run();
  return program;
}

}  // namespace nibble::jinja
