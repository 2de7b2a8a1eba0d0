// What a template computes with: Python's values, and Jinja's undefined. They are immutable, apart
// from generators and objects, which never leave the rendering that made them.
#pragma once

#include <cstdint>
#include <map>
#include <memory>
#include <optional>
#include <string_view>
#include <utility>
#include <vector>

#include "server/jinja/marked_string.h"

namespace nibble::jinja {

class Dict;
class Object;
struct Arguments;

enum class Kind : uint8_t {
  kUndefined,
  kNone,
  kBool,
  kInt,
  kLongInt,  // From JSON, beyond 64 bits. It can be printed, but not computed with.
  kFloat,
  kString,
  kList,
  kTuple,
  kRange,
  kView,       // A dict's keys, values or items: they have a length, but no index.
  kGenerator,  // From `map`, `select` and the like: always true, without a length, and read once.
  kDict,
  kObject,
};

class Value {
 public:
  Value() = default;  // Undefined, without a name.
  explicit Value(String text, bool markup = false);
  explicit Value(std::string_view text) : Value(String(text)) {}
  explicit Value(std::vector<Value> items, Kind kind = Kind::kList);
  explicit Value(Dict dict);
  // `depth` is that of the deepest value that the object holds.
  Value(std::shared_ptr<Object> object, int depth);

  // What looking for `name` gave.
  static Value Undefined(const Value& name);
  static Value None() { return {Kind::kNone, 0}; }
  static Value Bool(bool truth) { return {Kind::kBool, truth}; }
  static Value Int(int64_t number) { return {Kind::kInt, number}; }
  static Value LongInt(std::string_view digits);
  static Value Float(double number);

  Kind kind() const { return kind_; }
  bool is(Kind kind) const { return kind_ == kind; }
  bool is_integral() const { return is(Kind::kBool) || is(Kind::kInt); }
  bool is_number() const { return is_integral() || is(Kind::kFloat); }
  bool has_items() const { return kind_ >= Kind::kList && kind_ <= Kind::kGenerator; }
  bool has_indexed_items() const { return kind_ >= Kind::kList && kind_ <= Kind::kRange; }
  // A string that went through `safe` or `escape`. Adding another to it escapes the other.
  bool is_markup() const { return markup_; }
  int depth() const { return depth_; }
  bool truthy() const;
  bool IsSameAs(const Value& other) const;
  std::string_view type_name() const;

  // Each fails, naming both types, if the value is of another.
  int64_t integer() const;
  double number() const;
  const String& string() const;
  std::string_view view() const { return string().view(); }
  std::string_view digits() const;  // Of a long integer.
  const std::vector<Value>& items() const;
  const Dict& dict() const;
  Object& object() const;

  const Value* begin() const { return items().data(); }
  const Value* end() const { return items().data() + items().size(); }

  // Removes up to `count` items from the front of a generator.
  std::vector<Value> Take(size_t count) const;

  // Fails with this value's name if it is undefined.
  void ExpectDefined() const;

 private:
  Value(Kind kind, int64_t bits) : kind_(kind), bits_(bits) {}

  void Nest(int depth_inside);
  void Expect(bool right_kind, std::string_view wanted) const;

  Kind kind_ = Kind::kUndefined;
  bool markup_ = false;
  int depth_ = 0;  // Bounded, since comparing, printing and freeing recurse.
  int64_t bits_ = 0;
  std::shared_ptr<void> shared_;
};

// Keeps its keys in the order in which they came.
class Dict {
 public:
  using Entry = std::pair<Value, Value>;

  const Value* Find(const Value& key) const;
  const Value* Find(std::string_view key) const;
  void Set(Value key, Value value);
  void Set(std::string_view key, Value value) { Set(Value(key), std::move(value)); }

  size_t size() const { return entries_.size(); }
  auto begin() const { return entries_.begin(); }
  auto end() const { return entries_.end(); }

 private:
  static constexpr size_t kMaxUnindexed = 8;

  std::vector<Entry> entries_;
  std::map<std::string_view, size_t> index_of_string_;  // Empty while the dict is small.
};

// A function, a namespace or a loop.
class Object {
 public:
  virtual ~Object() = default;

  virtual std::string_view type_name() const = 0;
  virtual std::optional<Value> Attribute(std::string_view /*name*/) { return std::nullopt; }
  virtual bool callable() const { return false; }
  virtual Value Call(const Arguments& arguments);
};

inline Value Pair(Value first, Value second) {
  return Value({std::move(first), std::move(second)}, Kind::kTuple);
}

}  // namespace nibble::jinja
