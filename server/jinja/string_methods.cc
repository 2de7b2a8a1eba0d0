#include "server/jinja/string_methods.h"

#include <algorithm>

#include "server/jinja/access.h"
#include "server/jinja/builtins.h"
#include "server/jinja/characters.h"
#include "server/jinja/format.h"
#include "server/jinja/limits.h"
#include "server/text/utf8.h"

namespace nibble::jinja {
namespace {

enum Side { kLeft = 1, kRight = 2, kBoth = 3 };

// `part` points into the text.
Value Part(const Value& text, std::string_view part) {
  if (part.size() == text.view().size()) return text;
  const size_t begin = part.data() - text.view().data();
  return Value(text.string().Substring(begin, begin + part.size()), text.is_markup());
}

// Removes characters from one side for as long as they match.
std::string_view DropWhile(std::string_view text, Side side, const auto& matches) {
  while (!text.empty()) {
    Budget::Charge(1);
    const Utf8Character character = side == kLeft ? FirstCharacter(text) : LastCharacter(text);
    const size_t kept = text.size() - character.bytes;
    if (!matches(character.code_point, text.substr(side == kLeft ? 0 : kept, character.bytes)))
      break;
    text = text.substr(side == kLeft ? character.bytes : 0, kept);
  }
  return text;
}

template <Side kSides>
Value StripSides(const Value& text, const Arguments& arguments) {
  const Value* characters = arguments.Bind({"chars"})[0];
  const bool spaces = !IsGiven(characters);
  const std::string_view set = spaces ? "" : characters->view();
  const auto matches = [&](char32_t character, std::string_view bytes) {
    return spaces ? IsSpace(character) : Find(set, bytes) != kNowhere;
  };
  std::string_view rest = text.view();
  if (kSides & kLeft) rest = DropWhile(rest, kLeft, matches);
  if (kSides & kRight) rest = DropWhile(rest, kRight, matches);
  return Part(text, rest);
}

std::string_view Separator(const Value& value) {
  if (value.view().empty()) Fail("the separator is empty");
  return value.view();
}

size_t FindFrom(Side side, std::string_view text, std::string_view part) {
  return side == kLeft ? Find(text, part) : FindLast(text, part);
}

// Moves the piece at one side out of `rest`, and drops the separator. Null if there is none.
std::optional<std::string_view> CutPiece(std::string_view& rest, Side side,
                                         std::string_view separator) {
  const size_t at = FindFrom(side, rest, separator);
  if (at == kNowhere) return std::nullopt;
  const std::string_view before = rest.substr(0, at);
  const std::string_view after = rest.substr(at + separator.size());
  rest = side == kLeft ? after : before;
  return side == kLeft ? before : after;
}

template <Side kFrom>
Value Split(const Value& text, const Arguments& arguments) {
  const auto [separator, max_splits] = arguments.Bind({"sep", "maxsplit"});
  const auto limit = static_cast<uint64_t>(max_splits ? max_splits->integer() : -1);
  std::vector<Value> pieces;
  std::string_view rest = text.view();
  if (IsGiven(separator)) {
    const std::string_view mark = Separator(*separator);
    while (pieces.size() < limit) {
      const std::optional<std::string_view> piece = CutPiece(rest, kFrom, mark);
      if (!piece) break;
      pieces.push_back(Part(text, *piece));
    }
    pieces.push_back(Part(text, rest));
  } else {
    const auto drop_space = kFrom == kLeft ? WithoutLeadingSpace : WithoutTrailingSpace;
    while (!(rest = drop_space(rest)).empty()) {
      const bool last = pieces.size() == limit;
      const std::string_view others = DropWhile(
          rest, kFrom, [&](char32_t character, auto) { return last || !IsSpace(character); });
      const size_t begin = kFrom == kLeft ? 0 : others.size();
      pieces.push_back(Part(text, rest.substr(begin, rest.size() - others.size())));
      rest = others;
    }
  }
  if (kFrom == kRight) std::reverse(pieces.begin(), pieces.end());
  return Value(std::move(pieces));
}

template <Side kFrom>
Value Partition(const Value& text, const Arguments& arguments) {
  const std::string_view separator = Separator(*arguments.Bind({"sep"}, 1)[0]);
  const std::string_view whole = text.view();
  const size_t found = FindFrom(kFrom, whole, separator);
  const size_t at = found != kNowhere ? found : kFrom == kLeft ? whole.size() : 0;
  const size_t bytes = found != kNowhere ? separator.size() : 0;
  return Value({Part(text, whole.substr(0, at)), Part(text, whole.substr(at, bytes)),
                Part(text, whole.substr(at + bytes))},
               Kind::kTuple);
}

bool HasAffix(std::string_view text, Side side, std::string_view affix) {
  Budget::ChargeBulk(affix.size());
  return side == kLeft ? text.starts_with(affix) : text.ends_with(affix);
}

// The arguments of find, count, startswith and their kin: what to seek, and between which places.
struct Search {
  Search(const Value& text, const Arguments& arguments) {
    const auto [what, start, stop] = arguments.Bind({"sub", "start", "end"}, 1);
    sought = what;
    const int64_t length = Length(text);
    const auto place = [&](const Value* bound, int64_t fallback) {
      const int64_t index = IsGiven(bound) ? bound->integer() : fallback;
      return index < 0 ? std::max<int64_t>(index + length, 0) : index;
    };
    first_index = place(start, 0);
    const int64_t end_index = std::min(place(stop, length), length);
    if (first_index > end_index) return;
    const String& whole = text.string();
    window = whole.view().substr(0, whole.OffsetOf(end_index)).substr(whole.OffsetOf(first_index));
  }

  const Value* sought;
  int64_t first_index;
  std::optional<std::string_view> window;  // Null if it ends before it starts.
};

template <Side kSide>
Value MatchesAffix(const Value& text, const Arguments& arguments) {
  const Search search(text, arguments);
  const auto matches = [&](const Value& affix) {
    return HasAffix(search.window.value_or(""), kSide, affix.view()) && search.window;
  };
  const Value& sought = *search.sought;
  return Value::Bool(sought.is(Kind::kTuple) ? std::any_of(sought.begin(), sought.end(), matches)
                                             : matches(sought));
}

template <Side kFrom, bool kMustFind>
Value Locate(const Value& text, const Arguments& arguments) {
  const Search search(text, arguments);
  const std::string_view part = search.sought->view();
  const size_t at = search.window ? FindFrom(kFrom, *search.window, part) : kNowhere;
  if (at == kNowhere && kMustFind) Fail("the text is not in the string");
  if (at == kNowhere) return Value::Int(-1);
  Budget::ChargeBulk(at);
  return Value::Int(search.first_index + CountCharacters(search.window->substr(0, at)));
}

Value Count(const Value& text, const Arguments& arguments) {
  Search search(text, arguments);
  const std::string_view part = search.sought->view();
  if (!search.window) return Value::Int(0);
  Budget::ChargeBulk(search.window->size());
  if (part.empty()) return Value::Int(CountCharacters(*search.window) + 1);
  int64_t count = 0;
  while (CutPiece(*search.window, kLeft, part)) ++count;
  return Value::Int(count);
}

template <Side kSide>
Value RemoveAffix(const Value& text, const Arguments& arguments) {
  const std::string_view affix = arguments.Bind({"affix"}, 1)[0]->view();
  const std::string_view whole = text.view();
  if (!HasAffix(whole, kSide, affix)) return text;
  return Part(text, whole.substr(kSide == kLeft ? affix.size() : 0, whole.size() - affix.size()));
}

Value ReplaceMethod(const Value& text, const Arguments& arguments) {
  const auto [old, replacement, count] = arguments.Bind({"old", "new", "count"}, 2);
  return Value(
      Replace(text.string(), old->view(), replacement->string(), count ? count->integer() : -1));
}

Value Join(const Value& separator, const Arguments& arguments) {
  const Value items = Iterate(*arguments.Bind({"iterable"}, 1)[0]);
  String text;
  for (const Value& item : items) {
    if (&item != items.begin()) text.Append(separator.string());
    text.Append(item.string());
  }
  return Value(std::move(text));
}

Value Lines(const Value& text, const Arguments& arguments) {
  std::vector<Value> lines = SplitLines(text.string(), IsTrue(arguments.Bind({"keepends"})[0]));
  for (Value& line : lines) line = Value(line.string(), text.is_markup());
  return Value(std::move(lines));
}

Value Format(const Value& pattern, const Arguments& arguments) {
  return Value(FormatWithBraces(pattern.string(), arguments));
}

template <String (*kChange)(const String&)>
Value Recased(const Value& text) {
  return Value(kChange(text.string()), text.is_markup());
}

template <bool (*kHolds)(std::string_view)>
Value OfText(const Value& text) {
  return Value::Bool(kHolds(text.view()));
}

template <bool (*... kClasses)(char32_t)>
Value AllIn(const Value& text) {
  const auto matches = [](char32_t character, auto) { return (kClasses(character) || ...); };
  return Value::Bool(text.truthy() && DropWhile(text.view(), kLeft, matches).empty());
}

constexpr NamedBuiltin kMethods[] = {
    {"capitalize", WithoutArguments<Recased<Capitalize>>},
    {"count", Count},
    {"endswith", MatchesAffix<kRight>},
    {"find", Locate<kLeft, false>},
    {"format", Format},
    {"index", Locate<kLeft, true>},
    {"isalnum", WithoutArguments<AllIn<IsLetter, IsDecimal>>},
    {"isalpha", WithoutArguments<AllIn<IsLetter>>},
    {"isdigit", WithoutArguments<AllIn<IsDecimal>>},
    {"islower", WithoutArguments<OfText<IsLower>>},
    {"isspace", WithoutArguments<AllIn<IsSpace>>},
    {"isupper", WithoutArguments<OfText<IsUpper>>},
    {"join", Join},
    {"lower", WithoutArguments<Recased<Lower>>},
    {"lstrip", StripSides<kLeft>},
    {"partition", Partition<kLeft>},
    {"removeprefix", RemoveAffix<kLeft>},
    {"removesuffix", RemoveAffix<kRight>},
    {"replace", ReplaceMethod},
    {"rfind", Locate<kRight, false>},
    {"rindex", Locate<kRight, true>},
    {"rpartition", Partition<kRight>},
    {"rsplit", Split<kRight>},
    {"rstrip", StripSides<kRight>},
    {"split", Split<kLeft>},
    {"splitlines", Lines},
    {"startswith", MatchesAffix<kLeft>},
    {"strip", Strip},
    {"title", WithoutArguments<Recased<TitleAsMethod>>},
    {"upper", WithoutArguments<Recased<Upper>>},
};

}  // namespace

Builtin FindStringMethod(std::string_view name) { return FindBuiltin(kMethods, name); }

Value Strip(const Value& text, const Arguments& arguments) {
  return StripSides<kBoth>(text, arguments);
}

String Replace(const String& text, std::string_view old, const String& replacement, int64_t count) {
  String out;
  size_t copied = 0;
  size_t from = 0;
  for (auto left = static_cast<uint64_t>(count); left > 0; --left) {
    const size_t at = Find(text.view(), old, from);
    if (at == kNowhere) break;
    out.Append(text, copied, at);
    out.Append(replacement);
    from = copied = at + old.size();
    // Empty text is found before every character, and at the end.
    if (old.empty()) from += at < text.size() ? FirstCharacter(text.view().substr(at)).bytes : 1;
  }
  out.Append(text, copied);
  return out;
}

std::vector<Value> SplitLines(const String& text, bool keep_ends) {
  Budget::ChargeScan(text.size());
  std::vector<Value> lines;
  size_t begin = 0;
  for (size_t at = 0, next = 0; at < text.size(); at = next) {
    const std::string_view rest = text.view().substr(at);
    const Utf8Character character = FirstCharacter(rest);
    next = at + (rest.starts_with("\r\n") ? 2 : character.bytes);
    if (!IsLineBreak(character.code_point)) continue;
    lines.emplace_back(text.Substring(std::exchange(begin, next), keep_ends ? next : at));
  }
  if (begin < text.size()) lines.emplace_back(text.Substring(begin));
  return lines;
}

}  // namespace nibble::jinja
