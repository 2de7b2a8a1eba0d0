#pragma once

#include <cstddef>
#include <functional>
#include <optional>
#include <string_view>
#include <vector>

#include "server/jinja/value.h"

namespace nibble::jinja {

// The variable `loop`, and the progress of its `for`.
class Loop : public Object {
 public:
  // `keeps`, unless null, is the loop's condition. As in Jinja it sees an item only when the loop
  // must know, so what the body has set by then counts.
  Loop(Value items, std::function<bool(const Value&)> keeps)
      : items_(std::move(items)), keeps_(std::move(keeps)) {}

  // Moves to the next item. Null at the end.
  const Value* Advance() { return Find(visited_++); }

  // Asks the condition no more, since its scope is about to go. A namespace may keep the loop.
  void Finish() { judged_ = items_.items().size(); }

  std::string_view type_name() const override { return "loop"; }
  std::optional<Value> Attribute(std::string_view name) override;

 private:
  // Among the items that are kept. Null if there are too few.
  const Value* Find(size_t index);
  int64_t Count();

  const Value items_;
  std::function<bool(const Value&)> keeps_;
  std::vector<const Value*> kept_;
  size_t judged_ = 0;
  size_t visited_ = 0;
};

}  // namespace nibble::jinja
