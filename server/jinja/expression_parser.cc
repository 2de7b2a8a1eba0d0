#include "server/jinja/expression_parser.h"

#include <charconv>

#include "server/jinja/arithmetic.h"
#include "server/jinja/builtins.h"

namespace nibble::jinja {
namespace {

struct Operator {
  std::string_view symbol;
  int precedence;
  Value (*function)(const Value&, const Value&);
};

// Unlike Python's, they all group from the left, and all bind less tightly than a sign or a filter.
constexpr Operator kOperators[] = {
    {"+", 0, Add},    {"-", 0, Subtract},     {"~", 1, Concatenate}, {"*", 2, Multiply},
    {"/", 2, Divide}, {"//", 2, FloorDivide}, {"%", 2, Modulo},      {"**", 3, Power},
};

std::optional<Value> NamedConstant(std::string_view name) {
  if (name == "true" || name == "True") return Value::Bool(true);
  if (name == "false" || name == "False") return Value::Bool(false);
  if (name == "none" || name == "None") return Value::None();
  return std::nullopt;
}

// Reads items up to and including `close`. A comma may follow the last.
void ReadUntil(TokenReader& tokens, std::string_view close, const auto& read_item) {
  while (!tokens.Skip(close)) {
    read_item();
    if (!tokens.At(close) && !tokens.Skip(",")) tokens.FailExpecting("',' or '", close, "'");
  }
}

}  // namespace

template <class... Children>
Expression ExpressionParser::Node(Expression::Kind kind, int line, Children... children) {
  Expression node{.kind = kind, .line = line};
  (AddChild(node, std::move(children)), ...);
  return node;
}

void ExpressionParser::AddChild(Expression& parent, Expression child) {
  parent.height = std::max(parent.height, child.height + 1);
  tokens_.CheckDepth(parent.height);
  parent.children.push_back(std::move(child));
}

Expression ExpressionParser::Constant(Value value) {
  return {.kind = Expression::kConstant, .line = tokens_.line(), .value = std::move(value)};
}

Expression ExpressionParser::Literal(std::string_view text, int line) {
  program_.literals.append(text).push_back('\0');
  return {.kind = Expression::kConstant, .line = line, .value = Value(text)};
}

Expression ExpressionParser::ParseVariable() {
  if (NamedConstant(tokens_.Peek().text)) tokens_.FailExpecting("a name");
  Expression node = Node(Expression::kVariable, tokens_.line());
  const auto [entry, is_new] =
      variable_of_name_.emplace(tokens_.ExpectName(), program_.names.size());
  if (is_new) program_.names.emplace_back(entry->first);
  node.variable = entry->second;
  return node;
}

Expression ExpressionParser::ParseTarget(bool allow_attribute) {
  const TokenReader::Level level(tokens_);
  Expression tuple = Node(Expression::kTuple, tokens_.line());
  do {
    if (!tuple.children.empty() && tokens_.At(")")) break;
    const bool nested = tokens_.Skip("(");
    Expression target = nested ? ParseTarget(/*allow_attribute=*/false) : ParseVariable();
    if (nested) {
      tokens_.Expect(")");
    } else if (allow_attribute && tokens_.Skip(".")) {
      target = Node(Expression::kAttribute, tuple.line, std::move(target));
      target.value = Value(tokens_.ExpectName());
    }
    if (tuple.children.empty() && !tokens_.At(",")) return target;
    AddChild(tuple, std::move(target));
  } while (tokens_.Skip(","));
  return tuple;
}

Expression ExpressionParser::ParseTuple(bool conditional) {
  const TokenReader::Level level(tokens_);
  Expression first = conditional ? Parse() : ParseOr();
  if (!tokens_.At(",")) return first;
  Expression tuple = Node(Expression::kTuple, tokens_.line(), std::move(first));
  while (tokens_.Skip(",") && !tokens_.At(")") && !tokens_.At("}}") && !tokens_.At("%}")) {
    AddChild(tuple, conditional ? Parse() : ParseOr());
  }
  return tuple;
}

Expression ExpressionParser::Parse() {
  const TokenReader::Level level(tokens_);
  const std::optional<Error> unknown_before = unknown_builtin_;
  Expression result = ParseOr();
  for (int line = tokens_.line(); tokens_.Skip("if"); line = tokens_.line()) {
    result = Node(Expression::kConditional, line, std::move(result), ParseOr());
    AddChild(result, tokens_.Skip("else") ? Parse() : Constant(Value()));
    unknown_builtin_ = unknown_before;
  }
  return result;
}

Expression ExpressionParser::ParseOr() {
  Expression left = ParseAnd();
  for (int line = tokens_.line(); tokens_.Skip("or"); line = tokens_.line()) {
    left = Node(Expression::kOr, line, std::move(left), ParseAnd());
  }
  return left;
}

Expression ExpressionParser::ParseAnd() {
  Expression left = ParseNot();
  for (int line = tokens_.line(); tokens_.Skip("and"); line = tokens_.line()) {
    left = Node(Expression::kAnd, line, std::move(left), ParseNot());
  }
  return left;
}

Expression ExpressionParser::ParseNot() {
  const int line = tokens_.line();
  if (!tokens_.Skip("not")) return ParseComparison();
  const TokenReader::Level level(tokens_);
  return Node(Expression::kNot, line, ParseNot());
}

Expression ExpressionParser::ParseComparison() {
  Expression chain = Node(Expression::kComparison, tokens_.line());
  Expression first = ParseArithmetic(0);
  const auto next_test = [&]() -> Builtin {
    if (tokens_.At("not") && tokens_.At("in", 1)) return FindTest("not in");
    return tokens_.At(Token::kSymbol) || tokens_.At("in") ? FindTest(tokens_.Peek().text) : nullptr;
  };
  if (next_test() == nullptr) return first;
  AddChild(chain, std::move(first));
  while (const Builtin test = next_test()) {
    tokens_.Skip("not");
    const int line = tokens_.Next().line;
    Expression link = Node(Expression::kBuiltin, line, ParseArithmetic(0));
    link.builtin = test;
    AddChild(chain, std::move(link));
  }
  return chain;
}

Expression ExpressionParser::ParseArithmetic(int precedence) {
  Expression left = ParseFiltered();
  while (true) {
    const Operator* next = std::find_if(std::begin(kOperators), std::end(kOperators),
                                        [&](const Operator& op) { return tokens_.At(op.symbol); });
    if (next == std::end(kOperators) || next->precedence < precedence) return left;
    const int line = tokens_.Next().line;
    left =
        Node(Expression::kArithmetic, line, std::move(left), ParseArithmetic(next->precedence + 1));
    left.arithmetic = next->function;
  }
}

Expression ExpressionParser::ParseFiltered() {
  Expression subject = ParseSigned();
  while (true) {
    if (tokens_.Skip("|")) {
      subject = ParseFilter(std::move(subject));
    } else if (tokens_.Skip("is")) {
      subject = ParseTest(std::move(subject));
    } else if (tokens_.At("(")) {
      subject = ParseArguments(Node(Expression::kCall, tokens_.line(), std::move(subject)));
    } else {
      return subject;
    }
  }
}

Expression ExpressionParser::ParseSigned() {
  if (!tokens_.At("-") && !tokens_.At("+")) return ParsePostfix(ParsePrimary());
  const TokenReader::Level level(tokens_);
  const Token& sign = tokens_.Next();
  Expression node = Node(Expression::kSign, sign.line, ParseSigned());
  node.value = Value::Int(sign.text == "-" ? -1 : 1);
  return node;
}

Expression ExpressionParser::ParsePrimary() {
  const int line = tokens_.line();
  if (tokens_.At(Token::kName)) {
    const std::optional<Value> constant = NamedConstant(tokens_.Peek().text);
    if (!constant) return ParseVariable();
    tokens_.Next();
    return Constant(*constant);
  }
  if (tokens_.At(Token::kString)) {
    std::string text;
    while (tokens_.At(Token::kString)) text += tokens_.Next().text;
    return Literal(text, line);
  }
  if (tokens_.At(Token::kInteger) || tokens_.At(Token::kFloat)) return ParseNumber();
  if (tokens_.Skip("(")) {
    Expression inside = tokens_.At(")") ? Node(Expression::kTuple, line) : ParseTuple();
    tokens_.Expect(")");
    return inside;
  }
  if (tokens_.Skip("[")) {
    Expression list = Node(Expression::kList, line);
    ReadUntil(tokens_, "]", [&] { AddChild(list, Parse()); });
    return list;
  }
  if (!tokens_.Skip("{")) tokens_.FailExpecting("a value");
  Expression dict = Node(Expression::kDict, line);
  ReadUntil(tokens_, "}", [&] {
    AddChild(dict, Parse());
    tokens_.Expect(":");
    AddChild(dict, Parse());
  });
  return dict;
}

Expression ExpressionParser::ParseNumber() {
  const Token& token = tokens_.Next();
  const auto read = [&](auto number) {
    const std::string_view text = token.text;
    if (std::from_chars(text.begin(), text.end(), number).ec != std::errc()) {
      FailAt(token.line, "the number ", Shorten(text), " is out of range");
    }
    return number;
  };
  return Constant(token.kind == Token::kFloat ? Value::Float(read(0.0))
                                              : Value::Int(read(int64_t{0})));
}

Expression ExpressionParser::ParsePostfix(Expression subject) {
  while (true) {
    const int line = tokens_.line();
    if (tokens_.At("(")) {
      subject = ParseArguments(Node(Expression::kCall, line, std::move(subject)));
    } else if (tokens_.Skip("[")) {
      subject = ParseSubscript(std::move(subject));
      tokens_.Expect("]");
    } else if (!tokens_.Skip(".")) {
      return subject;
    } else if (tokens_.At(Token::kInteger)) {
      subject = Node(Expression::kItem, line, std::move(subject), ParseNumber());
    } else {
      subject = Node(Expression::kAttribute, line, std::move(subject));
      subject.value = Value(tokens_.ExpectName());
    }
  }
}

Expression ExpressionParser::ParseSubscript(Expression subject) {
  Expression node = Node(Expression::kItem, tokens_.line(), std::move(subject));
  AddChild(node, tokens_.At(":") ? Constant(Value::None()) : Parse());
  if (!tokens_.At(":")) return node;
  node.kind = Expression::kSlice;
  while (node.children.size() < 4) {
    const bool given = tokens_.Skip(":") && !tokens_.At(":") && !tokens_.At("]");
    AddChild(node, given ? Parse() : Constant(Value::None()));
  }
  return node;
}

Expression ExpressionParser::Named(Builtin (*find)(std::string_view), const char* what,
                                   Expression subject) {
  Expression node = Node(Expression::kBuiltin, tokens_.line(), std::move(subject));
  const std::string_view name = tokens_.ExpectName();
  node.builtin = find(name);
  if (node.builtin != nullptr) return node;
  node.value = Value(std::string("the ") + what + " '" + Shorten(name) + "' is not supported");
  if (!unknown_builtin_) {
    unknown_builtin_ = Error{.message = std::string(node.value.view()), .line = node.line};
  }
  return node;
}

Expression ExpressionParser::ParseFilter(Expression subject) {
  Expression filter = Named(FindFilter, "filter", std::move(subject));
  return tokens_.At("(") ? ParseArguments(std::move(filter)) : std::move(filter);
}

Expression ExpressionParser::ParseTest(Expression subject) {
  const int line = tokens_.line();
  const bool negated = tokens_.Skip("not");
  Expression test = Named(FindTest, "test", std::move(subject));
  // One argument needs no brackets, as in `is divisibleby 3`.
  const bool at_name =
      tokens_.At(Token::kName) && !tokens_.At("and") && !tokens_.At("or") && !tokens_.At("else");
  if (tokens_.At("(")) {
    test = ParseArguments(std::move(test));
  } else if (at_name || tokens_.At(Token::kString) || tokens_.At(Token::kInteger) ||
             tokens_.At(Token::kFloat) || tokens_.At("[") || tokens_.At("{")) {
    AddChild(test, ParsePostfix(ParsePrimary()));
  }
  return negated ? Node(Expression::kNot, line, std::move(test)) : std::move(test);
}

Expression ExpressionParser::ParseArguments(Expression call) {
  tokens_.Expect("(");
  bool after_keyword = false;
  ReadUntil(tokens_, ")", [&] {
    const int line = tokens_.line();
    if (tokens_.Skip("*")) return AddChild(call, Node(Expression::kSpread, line, Parse()));
    if (tokens_.Skip("**")) return AddChild(call, Node(Expression::kSpreadKeywords, line, Parse()));
    if (!tokens_.At(Token::kName) || !tokens_.At("=", 1)) {
      if (after_keyword) tokens_.FailExpecting("a named argument");
      return AddChild(call, Parse());
    }
    after_keyword = true;
    const Value name(tokens_.ExpectName());
    tokens_.Expect("=");
    AddChild(call, Node(Expression::kKeyword, line, Parse()));
    call.children.back().value = name;
  });
  return call;
}

}  // namespace nibble::jinja
