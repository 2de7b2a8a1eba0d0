// Jinja's global functions, and the two that transformers adds.

#include <ctime>

#include "server/jinja/access.h"
#include "server/jinja/builtins.h"
#include "server/jinja/limits.h"
#include "server/jinja/print.h"
#include "server/text/utf8.h"

namespace nibble::jinja {
namespace {

constexpr size_t kMaxRefusalBytes = 1000;  // It travels in a header.

Value Range(const Value&, const Arguments& arguments) {
  const auto [first, second, third] = arguments.Bind({"start", "stop", "step"}, 1);
  const int64_t stop = (second ? second : first)->integer();
  const int64_t step = third ? third->integer() : 1;
  if (step == 0) Fail("a range's step cannot be zero");
  std::vector<Value> numbers;
  for (int64_t at = second ? first->integer() : 0; step > 0 ? at < stop : at > stop;) {
    if (numbers.size() == kMaxRangeItems) {
      Throw(Error::kLimit, 0, "a range passes the limit of ", kMaxRangeItems, " items");
    }
    numbers.push_back(Value::Int(at));
    if (__builtin_add_overflow(at, step, &at)) break;
  }
  return Value(std::move(numbers), Kind::kRange);
}

Value DictFunction(const Value&, const Arguments& arguments) { return Value(MakeDict(arguments)); }

Value RaiseException(const Value&, const Arguments& arguments) {
  const Value message = ToString(*arguments.Bind({"message"}, 1)[0]);
  Throw(Error::kRefusal, 0, Shorten(message.view(), kMaxRefusalBytes));
}

Value StrftimeNow(const Value&, const Arguments& arguments) {
  const String& format = arguments.Bind({"format"}, 1)[0]->string();
  const std::time_t now = std::time(nullptr);
  std::tm local;
  localtime_r(&now, &local);
  // One field at a time, so that the text between them keeps its marks.
  std::string field;
  return Value(format.Rewrite([&](char32_t character, size_t, std::string& out) {
    if (field.empty() && character != '%') return AppendCharacter(character, out);
    AppendCharacter(character, field);
    if (field == "%" || field == "%-") return;
    Budget::Charge(16);
    char text[128];
    // Python's `now` has no time zone.
    if (character != 'z' && character != 'Z') {
      out.append(text, std::strftime(text, sizeof text, field.c_str(), &local));
    }
    field.clear();
  }));
}

constexpr NamedBuiltin kGlobals[] = {
    {"dict", DictFunction},
    {"raise_exception", RaiseException},
    {"range", Range},
    {"strftime_now", StrftimeNow},
};

}  // namespace

Builtin FindGlobal(std::string_view name) { return FindBuiltin(kGlobals, name); }

Dict MakeDict(const Arguments& arguments) {
  if (arguments.positional.size() > 1) Fail("too many arguments: give one dict, and named values");
  Dict dict;
  for (const Value& source : arguments.positional) {
    source.ExpectDefined();
    for (const Value& item :
         Iterate(source.is(Kind::kDict) ? Value(Pairs(source.dict())) : source)) {
      const Value pair = Iterate(item);
      if (pair.items().size() != 2) Fail("a dict is made of pairs");
      dict.Set(pair.items()[0], pair.items()[1]);
    }
  }
  for (const auto& [name, value] : arguments.keywords) dict.Set(name, value);
  return dict;
}

}  // namespace nibble::jinja
