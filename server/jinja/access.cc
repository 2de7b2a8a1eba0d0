#include "server/jinja/access.h"

#include <algorithm>

#include "server/jinja/builtins.h"
#include "server/jinja/compare.h"
#include "server/jinja/limits.h"
#include "server/text/utf8.h"

namespace nibble::jinja {
namespace {

Value Get(const Value& dict, const Arguments& arguments) {
  const auto [key, fallback] = arguments.Bind({"key", "default"}, 1);
  if (const Value* found = dict.dict().Find(*key)) return *found;
  return fallback ? *fallback : Value::None();
}

template <Value Dict::Entry::*kSide>
Value Column(const Value& dict) {
  std::vector<Value> column;
  for (const Dict::Entry& entry : dict.dict()) column.push_back(entry.*kSide);
  return Value(std::move(column), Kind::kView);
}

Value Items(const Value& dict) { return Value(Pairs(dict.dict()), Kind::kView); }
Value Copy(const Value& value) { return value; }

Value Count(const Value& list, const Arguments& arguments) {
  const Value& wanted = *arguments.Bind({"value"}, 1)[0];
  return Value::Int(std::count_if(list.begin(), list.end(),
                                  [&](const Value& item) { return Equal(item, wanted); }));
}

Value Index(const Value& list, const Arguments& arguments) {
  const Value& wanted = *arguments.Bind({"value"}, 1)[0];
  for (const Value& item : list) {
    if (Equal(item, wanted)) return Value::Int(&item - list.begin());
  }
  Fail("the value is not in the list");
}

constexpr NamedBuiltin kDictMethods[] = {
    {"copy", WithoutArguments<Copy>},
    {"get", Get},
    {"items", WithoutArguments<Items>},
    {"keys", WithoutArguments<Column<&Dict::Entry::first>>},
    {"values", WithoutArguments<Column<&Dict::Entry::second>>},
};
constexpr NamedBuiltin kListMethods[] = {{"count", Count}, {"index", Index}};

std::optional<Value> FindAttribute(const Value& value, std::string_view name) {
  if (value.is(Kind::kObject)) return value.object().Attribute(name);
  Builtin method = nullptr;
  if (value.is(Kind::kString)) method = FindStringMethod(name);
  if (value.has_indexed_items()) method = FindBuiltin(kListMethods, name);
  if (value.is(Kind::kDict)) {
    method = FindBuiltin(kDictMethods, name);
    // Methods that would change the dict are undefined, yet hide entries of their names.
    for (const std::string_view hidden : {"clear", "pop", "popitem", "setdefault", "update"}) {
      if (name == hidden) return Value::Undefined(Value(name));
    }
  }
  if (method == nullptr) return std::nullopt;
  return BindSubject(method, value);
}

std::optional<Value> FindItem(const Value& value, const Value& key) {
  if (value.is(Kind::kDict) && !key.is(Kind::kList) && !key.is(Kind::kDict)) {
    if (const Value* found = value.dict().Find(key)) return *found;
  }
  if (!key.is_integral() || !(value.is(Kind::kString) || value.has_indexed_items())) {
    return std::nullopt;
  }
  const int64_t length = Length(value);
  const int64_t index = key.integer() < 0 ? key.integer() + length : key.integer();
  if (index < 0 || index >= length) return std::nullopt;
  if (value.has_items()) return value.items()[index];
  const size_t at = value.string().OffsetOf(index);
  return Value(value.string().Substring(at, at + FirstCharacter(value.view().substr(at)).bytes));
}

}  // namespace

Value GetAttribute(const Value& value, const Value& name) {
  value.ExpectDefined();
  std::optional<Value> found = FindAttribute(value, name.view());
  if (!found) found = FindItem(value, name);
  return found ? *std::move(found) : Value::Undefined(name);
}

Value GetItem(const Value& value, const Value& key) {
  value.ExpectDefined();
  std::optional<Value> found = FindItem(value, key);
  if (!found && key.is(Kind::kString)) found = FindAttribute(value, key.view());
  return found ? *std::move(found) : Value::Undefined(key);
}

Value Slice(const Value& value, const Value& start, const Value& stop, const Value& step) {
  value.ExpectDefined();
  const bool is_text = value.is(Kind::kString);
  if (!is_text && !value.has_indexed_items()) Fail("cannot slice ", value.type_name());
  const int64_t length = Length(value);
  const int64_t stride =
      step.is(Kind::kNone) ? 1 : std::clamp(step.integer(), -length - 1, length + 1);
  if (stride == 0) Fail("a slice's step cannot be zero");
  const int64_t lowest = stride > 0 ? 0 : -1;
  const auto place = [&](const Value& bound, bool high_by_default) {
    if (bound.is(Kind::kNone)) return high_by_default ? lowest + length : lowest;
    const int64_t index = bound.integer();
    return std::clamp(index < 0 ? index + length : index, lowest, lowest + length);
  };
  const int64_t first = place(start, stride < 0);
  const int64_t end = place(stop, stride > 0);
  if (is_text && stride == 1) {
    const String& text = value.string();
    return Value(text.Substring(text.OffsetOf(first), text.OffsetOf(end)), value.is_markup());
  }

  const Value all = is_text ? Iterate(value) : value;
  std::vector<Value> items;
  for (int64_t index = first; stride > 0 ? index < end : index > end; index += stride) {
    items.push_back(all.items()[index]);
  }
  if (!is_text) return Value(std::move(items), value.kind());
  String text;
  for (const Value& character : items) text.Append(character.string());
  return Value(std::move(text), value.is_markup());
}

int64_t Length(const Value& value) {
  if (value.is(Kind::kUndefined)) return 0;
  if (value.is(Kind::kString)) return value.string().characters();
  if (value.is(Kind::kDict)) return value.dict().size();
  if (value.has_items() && !value.is(Kind::kGenerator)) return value.items().size();
  Fail(value.type_name(), " has no length");
}

bool IsIterable(const Value& value) {
  return value.has_items() || value.is(Kind::kUndefined) || value.is(Kind::kString) ||
         value.is(Kind::kDict);
}

Value Iterate(const Value& value) {
  if (!IsIterable(value)) Fail("cannot loop over ", value.type_name());
  if (value.is(Kind::kDict)) return Column<&Dict::Entry::first>(value);
  if (value.is(Kind::kGenerator)) return Value(value.Take(SIZE_MAX));
  if (value.has_items()) {
    Budget::Charge(value.items().size());
    return value;
  }
  std::vector<Value> characters;
  for (size_t at = 0; value.is(Kind::kString) && at < value.view().size();) {
    const size_t end = at + FirstCharacter(value.view().substr(at)).bytes;
    characters.emplace_back(value.string().Substring(std::exchange(at, end), end));
  }
  return Value(std::move(characters));
}

std::vector<Value> Pairs(const Dict& dict) {
  std::vector<Value> pairs;
  for (const auto& [key, value] : dict) pairs.push_back(Pair(key, value));
  return pairs;
}

}  // namespace nibble::jinja
