#include "server/jinja/arguments.h"

#include <algorithm>

#include "server/jinja/limits.h"

namespace nibble::jinja {
namespace {

class BoundBuiltin : public Object {
 public:
  BoundBuiltin(Builtin builtin, Value subject) : builtin_(builtin), subject_(std::move(subject)) {}

  std::string_view type_name() const override { return "function"; }
  bool callable() const override { return true; }
  Value Call(const Arguments& arguments) override { return builtin_(subject_, arguments); }

 private:
  Builtin builtin_;
  Value subject_;
};

}  // namespace

void Arguments::Bind(std::span<const std::string_view> names, size_t required,
                     std::span<const Value*> bound) const {
  if (positional.size() > names.size()) {
    Fail("too many arguments: ", positional.size(), ", where the most is ", names.size());
  }
  for (size_t index = 0; index < positional.size(); ++index) bound[index] = &positional[index];
  for (const auto& [name, value] : keywords) {
    Budget::Charge(names.size());
    const size_t index = std::find(names.begin(), names.end(), name.view()) - names.begin();
    if (index == names.size()) Fail("there is no parameter '", Shorten(name.view()), "'");
    if (bound[index] != nullptr) Fail("the argument '", names[index], "' is given twice");
    bound[index] = &value;
  }
  for (size_t index = 0; index < required; ++index) {
    if (bound[index] == nullptr) Fail("the argument '", names[index], "' is missing");
  }
}

Builtin FindBuiltin(std::span<const NamedBuiltin> table, std::string_view name) {
  for (const NamedBuiltin& entry : table) {
    if (entry.name == name) return entry.function;
  }
  return nullptr;
}

Value BindSubject(Builtin builtin, Value subject) {
  const int depth = subject.depth();
  return {std::make_shared<BoundBuiltin>(builtin, std::move(subject)), depth};
}

}  // namespace nibble::jinja
