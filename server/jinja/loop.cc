#include "server/jinja/loop.h"

#include "server/jinja/arguments.h"
#include "server/jinja/error.h"

namespace nibble::jinja {
namespace {

Value Cycle(const Value& index, const Arguments& arguments) {
  if (arguments.positional.empty()) Fail("there is nothing to cycle through");
  return arguments.positional[index.integer() % arguments.positional.size()];
}

}  // namespace

const Value* Loop::Find(size_t index) {
  const std::vector<Value>& all = items_.items();
  if (!keeps_) return index < all.size() ? &all[index] : nullptr;
  while (index >= kept_.size() && judged_ < all.size()) {
    const Value& item = all[judged_++];
    if (keeps_(item)) kept_.push_back(&item);
  }
  return index < kept_.size() ? kept_[index] : nullptr;
}

int64_t Loop::Count() {
  Find(SIZE_MAX);
  return keeps_ ? kept_.size() : items_.items().size();
}

std::optional<Value> Loop::Attribute(std::string_view name) {
  const int64_t index = static_cast<int64_t>(visited_) - 1;
  if (name == "index0") return Value::Int(index);
  if (name == "index") return Value::Int(index + 1);
  if (name == "first") return Value::Bool(index == 0);
  if (name == "last") return Value::Bool(Find(index + 1) == nullptr);
  if (name == "length") return Value::Int(Count());
  if (name == "revindex") return Value::Int(Count() - index);
  if (name == "revindex0") return Value::Int(Count() - index - 1);
  if (name == "depth") return Value::Int(1);
  if (name == "depth0") return Value::Int(0);
  if (name == "cycle") return BindSubject(Cycle, Value::Int(index));
  const Value* neighbour = nullptr;
  if (name == "previtem" && index > 0) neighbour = Find(index - 1);
  if (name == "nextitem") neighbour = Find(index + 1);
  return neighbour ? std::optional(*neighbour) : std::nullopt;
}

}  // namespace nibble::jinja
