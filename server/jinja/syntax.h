// A parsed template.
#pragma once

#include <string>
#include <vector>

#include "server/jinja/arguments.h"
#include "server/jinja/value.h"

namespace nibble::jinja {

struct Expression {
  // In brackets: the children.
  enum Kind {
    kConstant,        // `value`.
    kVariable,        // `variable`.
    kList,            // [items...]
    kTuple,           // [items...]
    kDict,            // [key, value, key, value...]
    kAttribute,       // [object], and the name in `value`.
    kItem,            // [object, key]
    kSlice,           // [object, start, stop, step]
    kCall,            // [function, arguments...]
    kBuiltin,         // [subject, arguments...] for `builtin`. If that is null, `value` says why.
    kKeyword,         // [argument], and the name in `value`.
    kSpread,          // [list], as in f(*list).
    kSpreadKeywords,  // [dict], as in f(**dict).
    kArithmetic,      // [left, right] for `arithmetic`.
    kSign,            // [number], to be multiplied by `value`.
    kComparison,      // [first, links...]. A link is a kBuiltin with only the right operand.
    kNot,             // [operand]
    kAnd,             // [left, right]
    kOr,              // [left, right]
    kConditional,     // [if true, condition, if false]
    kCapture,         // What the body of the enclosing statement printed.
  };

  Kind kind = kConstant;
  int line = 0;
  int height = 0;
  int variable = 0;  // An index into Program::names.
  Value value;
  Builtin builtin = nullptr;
  Value (*arithmetic)(const Value&, const Value&) = nullptr;
  std::vector<Expression> children;
};

struct Statement {
  // In brackets: the expressions. A target is a variable, a tuple of targets, or a namespace's
  // attribute.
  enum Kind {
    kPrint,     // [value]
    kIf,        // [conditions...], with a body for each, and perhaps one more for `else`.
    kFor,       // [target, items, perhaps a condition], with a body, and perhaps one for `else`.
    kSet,       // [target, value]
    kSetBlock,  // [target, filters around a kCapture], with a body.
    kFilter,    // [filters around a kCapture], with a body.
    kWith,      // [target, value, target, value...], with a body.
    kMacro,     // [name, parameters...], with a body. A parameter's child is its default.
    kBreak,
    kContinue,
  };
  using Body = std::vector<Statement>;

  Kind kind;
  int line;
  std::vector<Expression> expressions;
  std::vector<Body> bodies;
};

struct Program {
  static constexpr int kLoopVariable = 0;

  Statement::Body body;
  std::vector<Value> names = {Value("loop")};  // Of every variable that it mentions.
  std::string literals;  // Its text and its strings, each followed by a zero byte.
};

}  // namespace nibble::jinja
