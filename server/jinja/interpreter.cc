#include "server/jinja/interpreter.h"

#include "server/jinja/access.h"
#include "server/jinja/builtins.h"
#include "server/jinja/limits.h"
#include "server/jinja/loop.h"
#include "server/jinja/print.h"

namespace nibble::jinja {

class Interpreter::Macro : public Object {
 public:
  Macro(Interpreter& interpreter, const Statement& definition, Scope& scope)
      : interpreter_(interpreter), definition_(definition) {
    if (!scope.alive) scope.alive = std::make_shared<Scope*>(&scope);
    scope_ = scope.alive;
  }

  std::string_view type_name() const override { return "macro"; }
  bool callable() const override { return true; }
  Value Call(const Arguments& arguments) override {
    const std::shared_ptr<Scope*> scope = scope_.lock();
    if (!scope) Fail("calling a macro outside the block that defines it is not supported");
    return interpreter_.CallMacro(definition_, **scope, arguments);
  }

 private:
  Interpreter& interpreter_;
  const Statement& definition_;
  std::weak_ptr<Scope*> scope_;
};

class Interpreter::Namespace : public Object {
 public:
  std::string_view type_name() const override { return "namespace"; }
  std::optional<Value> Attribute(std::string_view name) override {
    const Value* found = attributes.Find(name);
    return found ? std::optional(*found) : std::nullopt;
  }

  Dict attributes;
};

class Interpreter::NamespaceMaker : public Object {
 public:
  explicit NamespaceMaker(Interpreter& interpreter) : interpreter_(interpreter) {}

  std::string_view type_name() const override { return "function"; }
  bool callable() const override { return true; }
  Value Call(const Arguments& arguments) override {
    const auto made = interpreter_.namespaces_.emplace_back(std::make_shared<Namespace>());
    made->attributes = MakeDict(arguments);
    return {made, 0};
  }

 private:
  Interpreter& interpreter_;
};

Value* Interpreter::Scope::Find(int variable) {
  Budget::Charge(variables.size() / 32);
  for (auto& [name, value] : variables) {
    if (name == variable) return &value;
  }
  return nullptr;
}

void Interpreter::Scope::Set(int variable, Value value) {
  if (Value* old = Find(variable)) {
    *old = std::move(value);
  } else {
    variables.emplace_back(variable, std::move(value));
  }
}

Interpreter::Step::Step(Interpreter& interpreter, int line)
    : interpreter_(interpreter), outer_line_(std::exchange(interpreter.line_, line)) {
  Budget::Charge(1);
  if (++interpreter.depth_ > kMaxRunDepth) {
    Throw(Error::kLimit, 0, "macros and blocks are nested more than ", kMaxRunDepth, " deep");
  }
}

Interpreter::~Interpreter() {
  for (const std::shared_ptr<Namespace>& space : namespaces_) space->attributes = Dict();
}

String Interpreter::Run(const Dict& variables) {
  for (const Value& name : program_.names) {
    if (const Value* given = variables.Find(name)) {
      globals_.push_back(*given);
    } else if (const Builtin function = FindGlobal(name.view())) {
      globals_.push_back(BindSubject(function, Value()));
    } else if (name.view() == "namespace") {
      globals_.emplace_back(std::make_shared<NamespaceMaker>(*this), 0);
    } else {
      globals_.push_back(Value::Undefined(name));
    }
  }
  Scope scope;
  String out;
  Execute(program_.body, scope, out);
  return out;
}

Interpreter::Flow Interpreter::Execute(const Statement::Body& body, Scope& scope, String& out) {
  for (const Statement& statement : body) {
    const Step step(*this, statement.line);
    const Flow flow = step.Done(Execute(statement, scope, out));
    if (flow != Flow::kNext) return flow;
  }
  return Flow::kNext;
}

Interpreter::Flow Interpreter::Execute(const Statement& statement, Scope& scope, String& out) {
  const std::vector<Expression>& expressions = statement.expressions;
  switch (statement.kind) {
    case Statement::kPrint:
      Print(Evaluate(expressions[0], scope), out);
      break;
    case Statement::kIf:
      for (size_t index = 0; index < statement.bodies.size(); ++index) {
        if (index == expressions.size() || Evaluate(expressions[index], scope).truthy()) {
          return Execute(statement.bodies[index], scope, out);
        }
      }
      break;
    case Statement::kFor:
      return ExecuteFor(statement, scope, out);
    case Statement::kSet:
      Assign(expressions[0], Evaluate(expressions[1], scope), scope);
      break;
    case Statement::kSetBlock:
    case Statement::kFilter:
      return ExecuteBlock(statement, scope, out);
    case Statement::kWith:
      return ExecuteWith(statement, scope, out);
    case Statement::kMacro:
      scope.Set(expressions[0].variable, {std::make_shared<Macro>(*this, statement, scope), 0});
      break;
    case Statement::kBreak:
      return Flow::kBreak;
    case Statement::kContinue:
      return Flow::kContinue;
  }
  return Flow::kNext;
}

Interpreter::Flow Interpreter::ExecuteFor(const Statement& statement, Scope& scope, String& out) {
  const Expression& target = statement.expressions[0];
  const Value items = Iterate(Evaluate(statement.expressions[1], scope));
  std::function<bool(const Value&)> keeps;
  if (statement.expressions.size() > 2) {
    keeps = [&](const Value& item) {
      Scope inner{&scope};
      Assign(target, item, inner);
      return Evaluate(statement.expressions[2], inner).truthy();
    };
  }
  const auto loop = std::make_shared<Loop>(items, std::move(keeps));
  const Value loop_value(loop, items.depth());

  Scope inner{&scope};
  bool passed = false;  // Jinja runs `else` unless some pass reached the end of the body.
  while (const Value* item = loop->Advance()) {
    inner.variables.clear();
    inner.Set(Program::kLoopVariable, loop_value);
    Assign(target, *item, inner);
    const Flow flow = Execute(statement.bodies[0], inner, out);
    if (flow == Flow::kBreak) break;
    passed |= flow == Flow::kNext;
  }
  loop->Finish();
  if (passed || statement.bodies.size() == 1) return Flow::kNext;
  inner.variables.clear();
  return Execute(statement.bodies[1], inner, out);
}

Interpreter::Flow Interpreter::ExecuteBlock(const Statement& statement, Scope& scope, String& out) {
  Scope inner{&scope};
  String printed;
  const Flow flow = Execute(statement.bodies[0], inner, printed);
  if (flow != Flow::kNext) return flow;
  // It is the innermost subject, and so is read before any other block can run.
  capture_ = Value(std::move(printed));
  const Value value = Evaluate(statement.expressions.back(), inner);
  if (statement.kind == Statement::kSetBlock) {
    Assign(statement.expressions[0], value, scope);
  } else {
    out.Append(value.string());
  }
  return Flow::kNext;
}

Interpreter::Flow Interpreter::ExecuteWith(const Statement& statement, Scope& scope, String& out) {
  Scope inner{&scope};
  for (size_t index = 0; index < statement.expressions.size(); index += 2) {
    Assign(statement.expressions[index], Evaluate(statement.expressions[index + 1], scope), inner);
  }
  return Execute(statement.bodies[0], inner, out);
}

Value Interpreter::CallMacro(const Statement& macro, Scope& outer, const Arguments& arguments) {
  const auto parameters = std::span(macro.expressions).subspan(1);
  Budget::Charge(4 + parameters.size());
  std::vector<std::string_view> names;
  for (const Expression& parameter : parameters) {
    names.push_back(program_.names[parameter.variable].view());
  }
  std::vector<const Value*> given(names.size());
  arguments.Bind(names, 0, given);

  Scope scope{&outer};
  for (size_t index = 0; index < given.size(); ++index) {
    const int variable = parameters[index].variable;
    scope.Set(variable, given[index] ? *given[index] : Value::Undefined(program_.names[variable]));
  }
  for (size_t index = 0; index < given.size(); ++index) {
    if (given[index] != nullptr || parameters[index].children.empty()) continue;
    scope.Set(parameters[index].variable, Evaluate(parameters[index].children[0], scope));
  }
  String out;
  Execute(macro.bodies[0], scope, out);
  return Value(std::move(out));
}

void Interpreter::Assign(const Expression& target, const Value& value, Scope& scope) {
  if (target.kind == Expression::kVariable) return scope.Set(target.variable, value);
  if (target.kind == Expression::kAttribute) {
    const Value owner = Evaluate(target.children[0], scope);
    auto* space = owner.is(Kind::kObject) ? dynamic_cast<Namespace*>(&owner.object()) : nullptr;
    if (space == nullptr) Fail("only a namespace's attributes can be set");
    return space->attributes.Set(target.value, value);
  }
  const Value items = Iterate(value);
  if (items.items().size() != target.children.size()) {
    Fail("cannot unpack ", items.items().size(), " values into ", target.children.size(), " names");
  }
  for (size_t index = 0; index < target.children.size(); ++index) {
    Assign(target.children[index], items.items()[index], scope);
  }
}

}  // namespace nibble::jinja
