#pragma once

#include <array>
#include <cstddef>
#include <span>
#include <string_view>
#include <vector>

#include "server/jinja/value.h"

namespace nibble::jinja {

// Of a call. A filter's, test's or method's subject is not among them.
struct Arguments {
  std::vector<Value> positional;
  Dict keywords;

  // Matches the arguments to parameters, as Python does. One that was not given is null.
  //
  //   const auto [old, replacement, count] = arguments.Bind({"old", "new", "count"}, 2);
  template <size_t N>
  std::array<const Value*, N> Bind(const std::string_view (&names)[N], size_t required = 0) const {
    std::array<const Value*, N> bound{};
    Bind(names, required, bound);
    return bound;
  }
  void Bind(std::span<const std::string_view> names, size_t required,
            std::span<const Value*> bound) const;
  void ExpectNone() const { Bind({}, 0, {}); }
};

inline bool IsTrue(const Value* argument) { return argument != nullptr && argument->truthy(); }
// For a parameter whose default is none.
inline bool IsGiven(const Value* argument) {
  return argument != nullptr && !argument->is(Kind::kNone);
}

// A filter, a test or a method.
using Builtin = Value (*)(const Value& subject, const Arguments& arguments);

struct NamedBuiltin {
  std::string_view name;
  Builtin function;
};

// Null if there is none.
Builtin FindBuiltin(std::span<const NamedBuiltin> table, std::string_view name);

template <Value (*kFunction)(const Value&)>
Value WithoutArguments(const Value& subject, const Arguments& arguments) {
  arguments.ExpectNone();
  return kFunction(subject);
}

// A function that calls `builtin` on `subject`.
Value BindSubject(Builtin builtin, Value subject);

}  // namespace nibble::jinja
