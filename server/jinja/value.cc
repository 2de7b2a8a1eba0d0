#include "server/jinja/value.h"

#include <algorithm>
#include <bit>

#include "server/jinja/compare.h"
#include "server/jinja/limits.h"

namespace nibble::jinja {
namespace {

constexpr size_t kStepsToAllocate = 4;

void ExpectHashable(const Value& key) {
  Budget::Charge(1);
  if (key.is(Kind::kList) || key.is(Kind::kDict)) Fail("a ", key.type_name(), " cannot be a key");
  if (!key.is(Kind::kTuple)) return;
  for (const Value& item : key) ExpectHashable(item);
}

}  // namespace

Value::Value(String text, bool markup)
    : kind_(Kind::kString), markup_(markup), shared_(std::make_shared<String>(std::move(text))) {
  Budget::Charge(kStepsToAllocate);
}

Value::Value(std::vector<Value> items, Kind kind) : kind_(kind) {
  Budget::Charge(kStepsToAllocate + items.size());
  int deepest = 0;
  for (const Value& item : items) deepest = std::max(deepest, item.depth_);
  Nest(deepest);
  // A generator is read from its back, where taking an item is cheap.
  if (kind == Kind::kGenerator) std::reverse(items.begin(), items.end());
  shared_ = std::make_shared<std::vector<Value>>(std::move(items));
}

Value::Value(Dict dict) : kind_(Kind::kDict) {
  Budget::Charge(kStepsToAllocate);
  int deepest = 0;
  for (const auto& [key, value] : dict) deepest = std::max({deepest, key.depth_, value.depth_});
  Nest(deepest);
  shared_ = std::make_shared<Dict>(std::move(dict));
}

Value::Value(std::shared_ptr<Object> object, int depth)
    : kind_(Kind::kObject), shared_(std::move(object)) {
  Budget::Charge(kStepsToAllocate);
  Nest(depth);
}

void Value::Nest(int depth_inside) {
  depth_ = depth_inside + 1;
  if (depth_ > kMaxValueDepth) {
    Throw(Error::kLimit, 0, "a value is nested more than ", kMaxValueDepth, " deep");
  }
}

Value Value::Undefined(const Value& name) {
  Value undefined;
  if (name.is(Kind::kString)) undefined.shared_ = name.shared_;
  return undefined;
}

Value Value::LongInt(std::string_view digits) {
  Value number(digits);
  number.kind_ = Kind::kLongInt;
  return number;
}

Value Value::Float(double number) { return {Kind::kFloat, std::bit_cast<int64_t>(number)}; }

bool Value::truthy() const {
  if (is(Kind::kUndefined) || is(Kind::kNone)) return false;
  if (is_number()) return number() != 0;
  if (is(Kind::kString)) return string().size() > 0;
  if (is(Kind::kDict)) return dict().size() > 0;
  return !has_items() || is(Kind::kGenerator) || !items().empty();
}

bool Value::IsSameAs(const Value& other) const {
  return !is(Kind::kUndefined) && kind_ == other.kind_ && bits_ == other.bits_ &&
         shared_ == other.shared_;
}

std::string_view Value::type_name() const {
  static constexpr std::string_view kNames[] = {
      "undefined", "none",      "boolean", "integer", "integer beyond 64 bits",
      "float",     "string",    "list",    "tuple",   "range",
      "dict view", "generator", "dict"};
  return is(Kind::kObject) ? object().type_name() : kNames[static_cast<int>(kind_)];
}

void Value::ExpectDefined() const {
  if (!is(Kind::kUndefined)) return;
  if (shared_ == nullptr) Fail("a value is undefined");
  Fail("'", Shorten(static_cast<const String*>(shared_.get())->view()), "' is undefined");
}

void Value::Expect(bool right_kind, std::string_view wanted) const {
  if (right_kind) return;
  ExpectDefined();
  Fail("expected ", wanted, ", but got ", type_name());
}

int64_t Value::integer() const {
  Expect(is_integral(), "an integer");
  return bits_;
}

double Value::number() const {
  Expect(is_number(), "a number");
  return is(Kind::kFloat) ? std::bit_cast<double>(bits_) : static_cast<double>(bits_);
}

const String& Value::string() const {
  Expect(is(Kind::kString), "a string");
  return *static_cast<const String*>(shared_.get());
}

std::string_view Value::digits() const {
  Expect(is(Kind::kLongInt), "a long integer");
  return static_cast<const String*>(shared_.get())->view();
}

const std::vector<Value>& Value::items() const {
  Expect(has_items() && !is(Kind::kGenerator), "a list");
  return *static_cast<const std::vector<Value>*>(shared_.get());
}

const Dict& Value::dict() const {
  Expect(is(Kind::kDict), "a dict");
  return *static_cast<const Dict*>(shared_.get());
}

Object& Value::object() const {
  Expect(is(Kind::kObject), "a function or a namespace");
  return *static_cast<Object*>(shared_.get());
}

std::vector<Value> Value::Take(size_t count) const {
  Expect(is(Kind::kGenerator), "a generator");
  auto& left = *static_cast<std::vector<Value>*>(shared_.get());
  std::vector<Value> taken(left.rbegin(), left.rbegin() + std::min(count, left.size()));
  left.resize(left.size() - taken.size());
  return taken;
}

const Value* Dict::Find(std::string_view key) const {
  Budget::ChargeBulk(key.size());
  if (entries_.size() > kMaxUnindexed) {
    Budget::Charge(std::bit_width(entries_.size()));
    const auto found = index_of_string_.find(key);
    return found == index_of_string_.end() ? nullptr : &entries_[found->second].second;
  }
  for (const auto& [name, value] : entries_) {
    if (name.is(Kind::kString) && name.view() == key) return &value;
  }
  return nullptr;
}

const Value* Dict::Find(const Value& key) const {
  if (key.is(Kind::kString)) return Find(key.view());
  ExpectHashable(key);
  for (const auto& [other, value] : entries_) {
    if (Equal(key, other)) return &value;
  }
  return nullptr;
}

void Dict::Set(Value key, Value value) {
  if (const Value* old = Find(key)) {
    *const_cast<Value*>(old) = std::move(value);
    return;
  }
  Budget::Charge(kStepsToAllocate);
  entries_.emplace_back(std::move(key), std::move(value));
  if (entries_.size() <= kMaxUnindexed) return;
  const size_t first_new = entries_.size() == kMaxUnindexed + 1 ? 0 : entries_.size() - 1;
  for (size_t index = first_new; index < entries_.size(); ++index) {
    const Value& name = entries_[index].first;
    if (name.is(Kind::kString)) index_of_string_.emplace(name.view(), index);
  }
}

Value Object::Call(const Arguments&) { Fail("a ", type_name(), " cannot be called"); }

}  // namespace nibble::jinja
