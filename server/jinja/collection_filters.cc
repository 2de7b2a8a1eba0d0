// The filters that take lists and dicts.

#include <algorithm>
#include <charconv>

#include "server/jinja/access.h"
#include "server/jinja/arithmetic.h"
#include "server/jinja/builtins.h"
#include "server/jinja/characters.h"
#include "server/jinja/compare.h"
#include "server/jinja/limits.h"
#include "server/jinja/print.h"

namespace nibble::jinja {
namespace {

// Follows an `attribute` argument, such as "function.name" or "content.0", if there is one.
Value Follow(Value item, const Value* path, const Value* fallback = nullptr) {
  if (!IsGiven(path)) return item;
  if (!path->is(Kind::kString)) return GetItem(item, *path);
  for (size_t begin = 0, end = 0; end != kNowhere; begin = end + 1) {
    end = Find(path->view(), ".", begin);
    const std::string_view part = path->view().substr(0, end).substr(begin);
    uint32_t index = 0;
    const auto [stop, error] = std::from_chars(part.begin(), part.end(), index);
    const bool numbered = error == std::errc() && stop == part.end();
    item = GetItem(item, numbered ? Value::Int(index) : Value(part));
    if (item.is(Kind::kUndefined) && IsGiven(fallback)) item = *fallback;
  }
  return item;
}

Value SortKey(const Value& item, const Value* case_sensitive, const Value* path = nullptr) {
  const Value key = Follow(item, path);
  return key.is(Kind::kString) && !IsTrue(case_sensitive) ? Value(Lower(key.string())) : key;
}

Value Sorted(std::vector<Dict::Entry> keyed, bool reverse) {
  SortByKey(keyed, reverse);
  std::vector<Value> items;
  for (Dict::Entry& entry : keyed) items.push_back(std::move(entry.second));
  return Value(std::move(items));
}

Value Sort(const Value& value, const Arguments& arguments) {
  const auto [reverse, case_sensitive, path] =
      arguments.Bind({"reverse", "case_sensitive", "attribute"});
  if (path && path->is(Kind::kString) && Find(path->view(), ",") != kNowhere) {
    Fail("sorting by several attributes is not supported");
  }
  std::vector<Dict::Entry> keyed;
  for (const Value& item : Iterate(value)) {
    // In a list, as in Jinja, so that equal keys need no order.
    keyed.emplace_back(Value(std::vector{SortKey(item, case_sensitive, path)}), item);
  }
  return Sorted(std::move(keyed), IsTrue(reverse));
}

Value DictSort(const Value& value, const Arguments& arguments) {
  const auto [case_sensitive, by, reverse] = arguments.Bind({"case_sensitive", "by", "reverse"});
  const bool by_value = by && by->view() == "value";
  if (by && !by_value && by->view() != "key") Fail("'by' must be 'key' or 'value'");
  std::vector<Dict::Entry> keyed;
  for (const auto& [key, item] : value.dict()) {
    keyed.emplace_back(SortKey(by_value ? item : key, case_sensitive), Pair(key, item));
  }
  return Sorted(std::move(keyed), IsTrue(reverse));
}

Value Unique(const Value& value, const Arguments& arguments) {
  const auto [case_sensitive, path] = arguments.Bind({"case_sensitive", "attribute"});
  Dict seen;
  std::vector<Value> items;
  for (const Value& item : Iterate(value)) {
    seen.Set(SortKey(item, case_sensitive, path), Value());
    if (seen.size() > items.size()) items.push_back(item);
  }
  return Value(std::move(items), Kind::kGenerator);
}

template <bool kLargest>
Value Extreme(const Value& value, const Arguments& arguments) {
  const auto [case_sensitive, path] = arguments.Bind({"case_sensitive", "attribute"});
  std::optional<Dict::Entry> best;
  for (const Value& item : Iterate(value)) {
    const Value key = SortKey(item, case_sensitive, path);
    if (!best || (kLargest ? Compare(best->first, key) : Compare(key, best->first)) < 0) {
      best.emplace(key, item);
    }
  }
  return best ? best->second : Value();
}

Value Sum(const Value& value, const Arguments& arguments) {
  const auto [path, start] = arguments.Bind({"attribute", "start"});
  Value sum = start ? *start : Value::Int(0);
  for (const Value& item : Iterate(value)) sum = Add(sum, Follow(item, path));
  return sum;
}

Value Join(const Value& value, const Arguments& arguments) {
  const auto [separator, path] = arguments.Bind({"d", "attribute"});
  const Value items = Iterate(value);
  String text;
  for (const Value& item : items) {
    if (separator && &item != items.begin()) Print(*separator, text);
    Print(Follow(item, path), text);
  }
  return Value(std::move(text));
}

Value Count(const Value& value) { return Value::Int(Length(value)); }
Value List(const Value& value) { return Value(Iterate(value).items()); }

Value Items(const Value& value) {
  return Value(value.is(Kind::kUndefined) ? std::vector<Value>() : Pairs(value.dict()),
               Kind::kGenerator);
}

template <int kIndex>
Value ItemAt(const Value& value) {
  if (value.is(Kind::kGenerator) && kIndex != 0) Fail("a generator has no last item");
  if (value.is(Kind::kGenerator)) return ItemAt<kIndex>(Value(value.Take(1)));
  const bool indexed = value.is(Kind::kString) || value.has_indexed_items();
  return GetItem(indexed ? value : List(value), Value::Int(kIndex));
}

Value Reverse(const Value& value) {
  if (value.is(Kind::kString)) return Slice(value, Value::None(), Value::None(), Value::Int(-1));
  std::vector<Value> items = Iterate(value).items();
  std::reverse(items.begin(), items.end());
  return Value(std::move(items), value.is(Kind::kGenerator) ? Kind::kList : Kind::kGenerator);
}

// The filter or test that is named at `index` among the arguments, which gets those after it.
class Delegate {
 public:
  Delegate(Builtin (*find)(std::string_view), const Arguments& arguments, size_t index) {
    if (index >= arguments.positional.size()) Fail("the name of a filter is missing");
    const std::string_view name = arguments.positional[index].view();
    function_ = find(name);
    if (function_ == nullptr) Fail("the filter or test '", Shorten(name), "' is not supported");
    Budget::Charge(arguments.positional.size() + arguments.keywords.size());
    rest_ = {{arguments.positional.begin() + index + 1, arguments.positional.end()},
             arguments.keywords};
  }

  Value operator()(const Value& item) const { return function_(item, rest_); }

 private:
  Builtin function_;
  Arguments rest_;
};

Value Map(const Value& value, const Arguments& arguments) {
  std::vector<Value> items;
  if (!value.truthy()) return Value(items, Kind::kGenerator);
  if (arguments.positional.empty()) {
    const auto [path, fallback] = arguments.Bind({"attribute", "default"}, 1);
    for (const Value& item : Iterate(value)) items.push_back(Follow(item, path, fallback));
  } else {
    // A character is a string of itself, so nothing else bounds how deep map('map', ...) goes.
    if (arguments.positional.size() > kMaxValueDepth) Fail("too many arguments for 'map'");
    const Delegate filter(FindFilter, arguments, 0);
    for (const Value& item : Iterate(value)) items.push_back(filter(item));
  }
  return Value(std::move(items), Kind::kGenerator);
}

template <bool kWanted, bool kByAttribute>
Value Select(const Value& value, const Arguments& arguments) {
  std::vector<Value> items;
  if (!value.truthy()) return Value(items, Kind::kGenerator);
  if (kByAttribute && arguments.positional.empty()) Fail("the name of an attribute is missing");
  const Value* path = kByAttribute ? arguments.positional.data() : nullptr;
  std::optional<Delegate> test;
  if (arguments.positional.size() > kByAttribute) test.emplace(FindTest, arguments, kByAttribute);
  for (const Value& item : Iterate(value)) {
    const Value subject = Follow(item, path);
    if ((test ? (*test)(subject) : subject).truthy() == kWanted) items.push_back(item);
  }
  return Value(std::move(items), Kind::kGenerator);
}

constexpr NamedBuiltin kFilters[] = {
    {"count", WithoutArguments<Count>},
    {"dictsort", DictSort},
    {"first", WithoutArguments<ItemAt<0>>},
    {"items", WithoutArguments<Items>},
    {"join", Join},
    {"last", WithoutArguments<ItemAt<-1>>},
    {"length", WithoutArguments<Count>},
    {"list", WithoutArguments<List>},
    {"map", Map},
    {"max", Extreme<true>},
    {"min", Extreme<false>},
    {"reject", Select<false, false>},
    {"rejectattr", Select<false, true>},
    {"reverse", WithoutArguments<Reverse>},
    {"select", Select<true, false>},
    {"selectattr", Select<true, true>},
    {"sort", Sort},
    {"sum", Sum},
    {"unique", Unique},
};

}  // namespace

Builtin FindCollectionFilter(std::string_view name) { return FindBuiltin(kFilters, name); }

}  // namespace nibble::jinja
