#include "server/jinja/print.h"

#include <charconv>
#include <cmath>
#include <cstdlib>

#include "server/jinja/characters.h"
#include "server/jinja/compare.h"
#include "server/jinja/limits.h"
#include "server/text/utf8.h"

namespace nibble::jinja {
namespace {

// The fewest digits that read back as the same number.
std::string FloatText(double number) {
  if (std::isnan(number)) return "nan";
  Budget::Charge(4);
  const double size = std::fabs(number);
  const bool fixed = size == 0 || (size >= 1e-4 && size < 1e16);
  char buffer[32];
  const auto format = fixed ? std::chars_format::fixed : std::chars_format::scientific;
  const std::string text(buffer, std::to_chars(buffer, std::end(buffer), number, format).ptr);
  return fixed && text.find('.') == kNowhere ? text + ".0" : text;
}

void AppendHex(std::string_view prefix, char32_t number, int digits, std::string& out) {
  out += prefix;
  while (digits-- > 0) out += "0123456789abcdef"[number >> (4 * digits) & 15];
}

// If the character is in `plain`, appends a backslash and its counterpart in `letters`.
bool AppendShortEscape(char32_t character, std::u32string_view plain, std::string_view letters,
                       std::string& out) {
  const size_t index = plain.find(character);
  if (index != kNowhere) out += {'\\', letters[index]};
  return index != kNowhere;
}

void PrintQuoted(const String& text, String& out) {
  const bool doubled = text.view().find('\'') != kNowhere && text.view().find('"') == kNowhere;
  out.Append(doubled ? "\"" : "'");
  out.Append(text.Rewrite([&](char32_t character, size_t, std::string& escaped) {
    if (AppendShortEscape(character, doubled ? U"\\\n\r\t" : U"\\\n\r\t'", "\\nrt'", escaped))
      return;
    if (IsPrintable(character)) return AppendCharacter(character, escaped);
    if (character <= 0xFF) return AppendHex("\\x", character, 2, escaped);
    if (character <= 0xFFFF) return AppendHex("\\u", character, 4, escaped);
    AppendHex("\\U", character, 8, escaped);
  }));
  out.Append(doubled ? "\"" : "'");
}

class JsonPrinter {
 public:
  JsonPrinter(const JsonStyle& style, String& out) : style_(style), out_(out) {}

  void Write(const Value& value, int level) {
    switch (value.kind()) {
      case Kind::kNone:
        return out_.Append("null");
      case Kind::kBool:
        return out_.Append(value.truthy() ? "true" : "false");
      case Kind::kFloat:
        if (std::isnan(value.number())) return out_.Append("NaN");
        if (std::isinf(value.number())) {
          return out_.Append(value.number() < 0 ? "-Infinity" : "Infinity");
        }
        [[fallthrough]];
      case Kind::kInt:
      case Kind::kLongInt:
        return Print(value, out_);
      case Kind::kString:
        return WriteString(value.string());
      case Kind::kList:
      case Kind::kTuple:
        return WriteEach("[", value.items(), "]", level,
                         [&](const Value& item) { Write(item, level + 1); });
      case Kind::kDict:
        return WriteDict(value.dict(), level);
      default:
        value.ExpectDefined();
        Fail("a ", value.type_name(), " cannot be written as JSON");
    }
  }

 private:
  void WriteString(const String& text) {
    out_.Append("\"");
    out_.Append(text.Rewrite([&](char32_t character, size_t, std::string& escaped) {
      if (AppendShortEscape(character, U"\"\\\n\r\t\b\f", "\"\\nrtbf", escaped)) return;
      if (character >= ' ' && (character <= '~' || !style_.ensure_ascii)) {
        return AppendCharacter(character, escaped);
      }
      if (character <= 0xFFFF) return AppendHex("\\u", character, 4, escaped);
      AppendHex("\\u", 0xD800 + ((character - 0x10000) >> 10), 4, escaped);
      AppendHex("\\u", 0xDC00 + (character & 0x3FF), 4, escaped);
    }));
    out_.Append("\"");
  }

  void WriteDict(const Dict& dict, int level) {
    std::vector<Dict::Entry> entries(dict.begin(), dict.end());
    if (style_.sort_keys) SortByKey(entries);
    WriteEach("{", entries, "}", level, [&](const Dict::Entry& entry) {
      const auto& [key, value] = entry;
      if (key.has_items()) Fail("a ", key.type_name(), " cannot be a key in JSON");
      const std::string_view quote = key.is(Kind::kString) ? "" : "\"";
      out_.Append(quote);
      Write(key, level + 1);
      out_.Append(quote);
      out_.Append(style_.after_key);
      Write(value, level + 1);
    });
  }

  void WriteEach(std::string_view open, const auto& items, std::string_view close, int level,
                 const auto& write) {
    out_.Append(open);
    for (const auto& item : items) {
      if (&item != items.data()) out_.Append(style_.after_item);
      BreakLine(level + 1);
      write(item);
    }
    if (!items.empty()) BreakLine(level);
    out_.Append(close);
  }

  void BreakLine(int level) {
    if (!style_.indent) return;
    out_.Append("\n");
    for (; level > 0 && style_.indent->size() > 0; --level) out_.Append(*style_.indent);
  }

  const JsonStyle& style_;
  String& out_;
};

}  // namespace

void Print(const Value& value, String& out) {
  if (value.is(Kind::kString)) return out.Append(value.string());
  if (!value.is(Kind::kUndefined)) PrintRepr(value, out);
}

void PrintRepr(const Value& value, String& out) {
  std::string_view separator;
  switch (value.kind()) {
    case Kind::kUndefined:
      return out.Append("Undefined");
    case Kind::kNone:
      return out.Append("None");
    case Kind::kBool:
      return out.Append(value.truthy() ? "True" : "False");
    case Kind::kInt:
      return out.Append(std::to_string(value.integer()));
    case Kind::kLongInt:
      return out.Append(value.digits());
    case Kind::kFloat:
      return out.Append(FloatText(value.number()));
    case Kind::kString:
      if (!value.is_markup()) return PrintQuoted(value.string(), out);
      out.Append("Markup(");
      PrintQuoted(value.string(), out);
      return out.Append(")");
    case Kind::kList:
    case Kind::kTuple:
      out.Append(value.is(Kind::kList) ? "[" : "(");
      for (const Value& item : value) {
        out.Append(std::exchange(separator, ", "));
        PrintRepr(item, out);
      }
      return out.Append(value.is(Kind::kList) ? "]" : value.items().size() == 1 ? ",)" : ")");
    case Kind::kDict:
      out.Append("{");
      for (const auto& [key, item] : value.dict()) {
        out.Append(std::exchange(separator, ", "));
        PrintRepr(key, out);
        out.Append(": ");
        PrintRepr(item, out);
      }
      return out.Append("}");
    default:
      Fail("printing a ", value.type_name(), " is not supported");
  }
}

Value ToString(const Value& value) {
  if (value.is(Kind::kString)) return value;
  String text;
  Print(value, text);
  return Value(std::move(text));
}

Value EscapeHtml(const Value& value) {
  if (value.is_markup()) return value;
  const auto escape = [](char32_t character, size_t, std::string& out) {
    static constexpr std::string_view kEntities[] = {"&amp;", "&lt;", "&gt;", "&#39;", "&#34;"};
    const size_t index = std::u32string_view(U"&<>'\"").find(character);
    if (index == kNowhere) return AppendCharacter(character, out);
    out += kEntities[index];
  };
  return Value(ToString(value).string().Rewrite(escape), /*markup=*/true);
}

String ToJson(const Value& value, const JsonStyle& style) {
  String json;
  JsonPrinter(style, json).Write(value, 0);
  return json;
}

}  // namespace nibble::jinja
