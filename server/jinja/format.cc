#include "server/jinja/format.h"

#include <charconv>

#include "server/jinja/builtins.h"
#include "server/jinja/limits.h"
#include "server/jinja/print.h"

namespace nibble::jinja {

String FormatWithPercent(const String& pattern, const Value& values) {
  const std::vector<Value> items = values.is(Kind::kTuple) ? values.items() : std::vector{values};
  const std::string_view text = pattern.view();
  Budget::Charge(items.size());
  String out;
  size_t used = 0;
  size_t copied = 0;
  for (size_t at; (at = Find(text, "%", copied)) != kNowhere; copied = at + 2) {
    const char letter = at + 1 < text.size() ? text[at + 1] : ' ';
    out.Append(pattern, copied, letter == '%' ? at + 1 : at);
    if (letter == '%') continue;
    if (letter != 's' && letter != 'r' && letter != 'd') {
      Fail("a format other than %s, %r and %d is not supported");
    }
    if (used == items.size()) Fail("too few values for the format");
    const Value& item = items[used++];
    if (letter == 'r') {
      PrintRepr(item, out);
    } else {
      Print(letter == 'd' ? Truncate(item) : item, out);
    }
  }
  // Python takes whatever has an index for a mapping, whose entries may go unused.
  const bool mapping = values.is(Kind::kDict) || values.is(Kind::kList) ||
                       values.is(Kind::kRange) || values.is(Kind::kUndefined);
  if (used < items.size() && !mapping) Fail("too many values for the format");
  out.Append(pattern, copied);
  return out;
}

String FormatWithBraces(const String& pattern, const Arguments& arguments) {
  const std::string_view text = pattern.view();
  Budget::ChargeScan(text.size());
  String out;
  size_t next_index = 0;
  size_t copied = 0;
  for (size_t at; (at = text.find_first_of("{}", copied)) != kNowhere;) {
    const bool doubled = at + 1 < text.size() && text[at + 1] == text[at];
    out.Append(pattern, copied, doubled ? at + 1 : at);
    const size_t close = doubled ? at + 1 : text.find('}', at);
    if (close == kNowhere || close == at) Fail("the format has a lone brace");
    copied = close + 1;
    if (doubled) continue;

    const std::string_view field = text.substr(at + 1, close - at - 1);
    if (field.find_first_of(":!.[") != kNowhere) {
      Fail("the format {", Shorten(field), "} is not supported");
    }
    size_t index = field.empty() ? next_index++ : kNowhere;
    const bool numbered = std::from_chars(field.begin(), field.end(), index).ptr == field.end();
    const Value* value = numbered ? nullptr : arguments.keywords.Find(field);
    if (numbered && index < arguments.positional.size()) value = &arguments.positional[index];
    if (value == nullptr) Fail("there is no value for {", Shorten(field), "} in the format");
    Print(*value, out);
  }
  out.Append(pattern, copied);
  return out;
}

}  // namespace nibble::jinja
