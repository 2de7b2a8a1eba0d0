// The interpreter's expressions.

#include "base/check.h"
#include "server/jinja/access.h"
#include "server/jinja/arithmetic.h"
#include "server/jinja/interpreter.h"
#include "server/jinja/limits.h"

namespace nibble::jinja {

Value Interpreter::Evaluate(const Expression& expression, Scope& scope) {
  const Step step(*this, expression.line);
  return step.Done(Compute(expression, scope));
}

Value Interpreter::Compute(const Expression& expression, Scope& scope) {
  const auto child = [&](size_t index) { return Evaluate(expression.children[index], scope); };
  switch (expression.kind) {
    case Expression::kConstant:
      return expression.value;
    case Expression::kVariable:
      for (Scope* at = &scope; at != nullptr; at = at->outer) {
        if (const Value* value = at->Find(expression.variable)) return *value;
      }
      return globals_[expression.variable];
    case Expression::kList:
      return Value(EvaluateChildren(expression, scope));
    case Expression::kTuple:
      return Value(EvaluateChildren(expression, scope), Kind::kTuple);
    case Expression::kDict:
      return EvaluateDict(expression, scope);
    case Expression::kAttribute:
      return GetAttribute(child(0), expression.value);
    case Expression::kItem:
    case Expression::kArithmetic: {
      const Value left = child(0);
      const auto apply = expression.kind == Expression::kItem ? GetItem : expression.arithmetic;
      return apply(left, child(1));
    }
    case Expression::kSlice: {
      const std::vector<Value> parts = EvaluateChildren(expression, scope);
      return Slice(parts[0], parts[1], parts[2], parts[3]);
    }
    case Expression::kCall:
    case Expression::kBuiltin:
      return EvaluateCall(expression, scope);
    case Expression::kSign: {
      const Value number = child(0);
      number.ExpectDefined();
      if (!number.is_number()) Fail(number.type_name(), " cannot have a sign");
      return Multiply(number, expression.value);
    }
    case Expression::kComparison:
      return EvaluateComparison(expression, scope);
    case Expression::kNot:
      return Value::Bool(!child(0).truthy());
    case Expression::kAnd:
    case Expression::kOr: {
      Value left = child(0);
      return left.truthy() == (expression.kind == Expression::kOr) ? std::move(left) : child(1);
    }
    case Expression::kConditional:
      return child(child(1).truthy() ? 0 : 2);
    default:
      NIBBLE_CHECK(expression.kind == Expression::kCapture);
      return std::exchange(capture_, Value());
  }
}

std::vector<Value> Interpreter::EvaluateChildren(const Expression& expression, Scope& scope) {
  std::vector<Value> values;
  values.reserve(expression.children.size());
  for (const Expression& child : expression.children) values.push_back(Evaluate(child, scope));
  return values;
}

Value Interpreter::EvaluateDict(const Expression& expression, Scope& scope) {
  const std::vector<Value> parts = EvaluateChildren(expression, scope);
  Dict dict;
  for (size_t index = 0; index < parts.size(); index += 2) dict.Set(parts[index], parts[index + 1]);
  return Value(std::move(dict));
}

Value Interpreter::EvaluateCall(const Expression& call, Scope& scope) {
  const Value subject = Evaluate(call.children[0], scope);
  Arguments arguments;
  const auto add_keyword = [&](const Value& name, Value value) {
    if (arguments.keywords.Find(name.view())) {
      Fail("the argument '", Shorten(name.view()), "' is given twice");
    }
    arguments.keywords.Set(name, std::move(value));
  };
  for (const Expression& argument : std::span(call.children).subspan(1)) {
    if (argument.kind == Expression::kKeyword) {
      add_keyword(argument.value, Evaluate(argument.children[0], scope));
    } else if (argument.kind == Expression::kSpreadKeywords) {
      const Value dict = Evaluate(argument.children[0], scope);
      for (const auto& [name, value] : dict.dict()) add_keyword(name, value);
    } else if (argument.kind == Expression::kSpread) {
      const Value items = Iterate(Evaluate(argument.children[0], scope));
      arguments.positional.insert(arguments.positional.end(), items.begin(), items.end());
    } else {
      arguments.positional.push_back(Evaluate(argument, scope));
    }
  }
  if (call.kind == Expression::kBuiltin) {
    if (call.builtin == nullptr) Fail(call.value.view());
    return call.builtin(subject, arguments);
  }
  subject.ExpectDefined();
  if (!subject.is(Kind::kObject)) Fail(subject.type_name(), " cannot be called");
  return subject.object().Call(arguments);
}

Value Interpreter::EvaluateComparison(const Expression& chain, Scope& scope) {
  Value left = Evaluate(chain.children[0], scope);
  for (const Expression& link : std::span(chain.children).subspan(1)) {
    Arguments right{EvaluateChildren(link, scope)};
    if (!link.builtin(left, right).truthy()) return Value::Bool(false);
    left = std::move(right.positional[0]);
  }
  return Value::Bool(true);
}

}  // namespace nibble::jinja
