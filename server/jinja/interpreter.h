#pragma once

#include <memory>
#include <utility>
#include <vector>

#include "server/jinja/arguments.h"
#include "server/jinja/syntax.h"
#include "server/jinja/value.h"

namespace nibble::jinja {

// One rendering of a program. Its statements are in interpreter.cc, and expressions in evaluate.cc.
class Interpreter {
 public:
  explicit Interpreter(const Program& program) : program_(program) {}
  ~Interpreter();

  String Run(const Dict& variables);

  // After an Error, where it happened.
  int line() const { return line_; }

 private:
  enum class Flow { kNext, kBreak, kContinue };

  // The template has one, and so has each pass of a loop, each call of a macro and each block.
  struct Scope {
    Scope* outer = nullptr;
    std::vector<std::pair<int, Value>> variables;
    // Macros that were defined here watch this, to learn when the scope has gone.
    std::shared_ptr<Scope*> alive;

    Value* Find(int variable);
    void Set(int variable, Value value);
  };

  // Counts a step and a level of depth, and holds the line, for a statement or an expression.
  class Step {
   public:
    Step(Interpreter& interpreter, int line);
    ~Step() { --interpreter_.depth_; }

    // Not in the destructor, so that an Error leaves its line behind.
    template <class Result>
    Result Done(Result result) const {
      interpreter_.line_ = outer_line_;
      return result;
    }

   private:
    Interpreter& interpreter_;
    int outer_line_;
  };

  class Macro;
  class Namespace;
  class NamespaceMaker;

  Flow Execute(const Statement::Body& body, Scope& scope, String& out);
  Flow Execute(const Statement& statement, Scope& scope, String& out);
  Flow ExecuteFor(const Statement& statement, Scope& scope, String& out);
  Flow ExecuteBlock(const Statement& statement, Scope& scope, String& out);
  Flow ExecuteWith(const Statement& statement, Scope& scope, String& out);
  Value CallMacro(const Statement& macro, Scope& outer, const Arguments& arguments);
  void Assign(const Expression& target, const Value& value, Scope& scope);

  Value Evaluate(const Expression& expression, Scope& scope);
  Value Compute(const Expression& expression, Scope& scope);
  std::vector<Value> EvaluateChildren(const Expression& expression, Scope& scope);
  Value EvaluateDict(const Expression& expression, Scope& scope);
  Value EvaluateCall(const Expression& call, Scope& scope);
  Value EvaluateComparison(const Expression& chain, Scope& scope);

  const Program& program_;
  std::vector<Value> globals_;  // By variable.
  // They can hold each other, in rings and in long chains, so all are emptied at the end.
  std::vector<std::shared_ptr<Namespace>> namespaces_;
  Value capture_;
  int line_ = 1;
  int depth_ = 0;
};

}  // namespace nibble::jinja
