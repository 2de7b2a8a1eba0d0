#pragma once

#include <map>
#include <optional>
#include <string_view>
#include <vector>

#include "server/jinja/error.h"
#include "server/jinja/syntax.h"
#include "server/jinja/token_reader.h"

namespace nibble::jinja {

// Parses what is inside tags, and enters the names and strings that it meets in the program.
class ExpressionParser {
 public:
  ExpressionParser(TokenReader& tokens, Program& program) : tokens_(tokens), program_(program) {}

  Expression Parse();
  // Also takes "a, b" as a tuple. Without `conditional` it stops at an `if`.
  Expression ParseTuple(bool conditional = true);
  Expression ParseVariable();
  Expression ParseTarget(bool allow_attribute);
  // One filter, after its bar.
  Expression ParseFilter(Expression subject);
  Expression Literal(std::string_view text, int line);

  // The first unknown filter or test so far. As in Jinja, one that is under a condition is a fault
  // only if it runs, so whoever parses a condition puts back what was here before.
  std::optional<Error>& unknown_builtin() { return unknown_builtin_; }

 private:
  template <class... Children>
  Expression Node(Expression::Kind kind, int line, Children... children);
  void AddChild(Expression& parent, Expression child);
  Expression Constant(Value value);
  Expression Named(Builtin (*find)(std::string_view), const char* what, Expression subject);

  Expression ParseOr();
  Expression ParseAnd();
  Expression ParseNot();
  Expression ParseComparison();
  Expression ParseArithmetic(int precedence);
  Expression ParseFiltered();
  Expression ParseSigned();
  Expression ParsePrimary();
  Expression ParseNumber();
  Expression ParsePostfix(Expression subject);
  Expression ParseSubscript(Expression subject);
  Expression ParseTest(Expression subject);
  Expression ParseArguments(Expression call);

  TokenReader& tokens_;
  Program& program_;
  std::map<std::string_view, int> variable_of_name_ = {{"loop", Program::kLoopVariable}};
  std::optional<Error> unknown_builtin_;
};

}  // namespace nibble::jinja
