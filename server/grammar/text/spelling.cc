#include "server/grammar/text/spelling.h"

#include <algorithm>
#include <bit>

#include "absl/container/inlined_vector.h"
#include "absl/strings/ascii.h"
#include "server/text/utf8.h"

namespace nibble::grammar {
namespace {

using Ranges = absl::InlinedVector<CharRange, 10>;

std::string_view CloserOf(Spelling spelling, TextCursor::Phase phase) {
  switch (spelling) {
    case Spelling::kGemma:
      return kGemmaQuote;
    case Spelling::kGemmaKey:
      return ":";
    case Spelling::kXml:
      return kXmlCloser.substr(phase == TextCursor::kShortCloser);
    case Spelling::kXmlKey:
      return ">";
    case Spelling::kAtem:
      return kAtemCloser.substr(1);
    case Spelling::kAtemKey:
      return "\">";
    default:
      return "";
  }
}

char32_t FromSurrogates(uint32_t high, uint32_t low) {
  return 0x10000 + ((high - 0xD800) << 10) + (low - 0xDC00);
}

Progress Append(char32_t character, const Dfa& dfa, TextCursor& cursor, std::string& text) {
  cursor = {dfa.Next(cursor.state, character), cursor.length + 1};
  if (cursor.state == Dfa::kDead) return Progress::kRefused;
  AppendCharacter(character, text);
  return Progress::kOpen;
}

// Takes the bytes that looked like the closer as text. No closer has its own start further inside.
bool Release(Spelling spelling, const Dfa& dfa, TextCursor& cursor, std::string& text) {
  return std::ranges::all_of(CloserOf(spelling, cursor.phase).substr(0, cursor.count), [&](char c) {
    return Append(c, dfa, cursor, text) == Progress::kOpen;
  });
}

// Where an automaton restricts a text, only the characters that JSON writers escape can be escaped.
// Otherwise a model that is denied "\n" could go on with the backslash, and end up with "\u0061".
void AddEscaped(CharRange range, const Dfa& dfa, Ranges& ranges) {
  if (dfa.is_any_text()) return ranges.push_back(range);
  constexpr CharRange kEscaped[] = {{0, 0x1F},    {'"', '"'}, {'&', '\''},
                                    {'+', '+'},   {'/', '/'}, {'<', '>'},
                                    {'\\', '\\'}, {'`', '`'}, {0x7F, kLastCodePoint}};
  for (const CharRange& other : kEscaped) {
    const CharRange both{std::max(range.first, other.first), std::min(range.last, other.last)};
    if (both.first <= both.last) ranges.push_back(both);
  }
}

// The characters that an unfinished one can become.
Ranges Candidates(const TextCursor& cursor, const Dfa& dfa) {
  Ranges ranges;
  if (cursor.in_utf8()) {
    constexpr char32_t kLeast[] = {0x80, 0x800, 0x10000};
    const char32_t first = std::max<char32_t>(cursor.bits << 6 * cursor.count,
                                              kLeast[cursor.phase - TextCursor::kUtf8Of2]);
    const char32_t last = ((cursor.bits + 1) << 6 * cursor.count) - 1;
    if (first <= last) ranges.push_back({first, last});
    return ranges;
  }
  if (cursor.phase == TextCursor::kBackslash) {
    AddEscaped({0, kLastCodePoint}, dfa, ranges);
    return ranges;
  }
  const uint32_t first = cursor.bits << 4 * cursor.count;
  const uint32_t last = first + (1 << 4 * cursor.count) - 1;
  if (cursor.phase == TextCursor::kHex) {
    AddEscaped({first, last}, dfa, ranges);
    if (first <= 0xDBFF && last >= 0xD800) {
      ranges.push_back({FromSurrogates(std::max(first, 0xD800u), 0xDC00),
                        FromSurrogates(std::min(last, 0xDBFFu), 0xDFFF)});
    }
  } else if (first % 0x10000 <= 0xDFFF && last % 0x10000 >= 0xDC00) {
    ranges.push_back({FromSurrogates(first >> 16, std::max(first % 0x10000, 0xDC00u)),
                      FromSurrogates(first >> 16, std::min(last % 0x10000, 0xDFFFu))});
  }
  return ranges;
}

Progress ReadEscape(uint8_t byte, const Dfa& dfa, TextCursor& cursor, std::string& text) {
  const auto expect = [&](char wanted, TextCursor::Phase next) {
    cursor.phase = next;
    cursor.count = 4;
    return byte == wanted ? Progress::kOpen : Progress::kRefused;
  };
  if (cursor.phase == TextCursor::kBackslash) {
    const size_t index = std::string_view("\"\\/bfnrt").find(byte);
    if (index == std::string_view::npos) return expect('u', TextCursor::kHex);
    return Append("\"\\/\b\f\n\r\t"[index], dfa, cursor, text);
  }
  if (cursor.phase == TextCursor::kLowBackslash) return expect('\\', TextCursor::kLowU);
  if (cursor.phase == TextCursor::kLowU) return expect('u', TextCursor::kLowHex);

  if (!absl::ascii_isxdigit(byte)) return Progress::kRefused;
  cursor.bits = cursor.bits * 16 + (byte <= '9' ? byte - '0' : (byte | 0x20) - 'a' + 10);
  if (--cursor.count > 0) return Progress::kOpen;
  if (cursor.phase == TextCursor::kHex && cursor.bits >= 0xD800 && cursor.bits <= 0xDBFF) {
    return expect(byte, TextCursor::kLowBackslash);
  }
  const Ranges only = Candidates(cursor, dfa);
  return only.empty() ? Progress::kRefused : Append(only[0].first, dfa, cursor, text);
}

// Reads a byte that follows a whole character, and that does not go on with a closer.
Progress ReadFirst(uint8_t byte, Spelling spelling, const Dfa& dfa, TextCursor& cursor,
                   std::string& text) {
  if (byte >= 0x80) {
    const int bytes = std::countl_one(byte);
    if (bytes < 2 || bytes > 4) return Progress::kRefused;
    cursor.phase = static_cast<TextCursor::Phase>(TextCursor::kUtf8Of2 + bytes - 2);
    cursor.bits = byte & 0x7F >> bytes;
    cursor.count = bytes - 1;
    return Progress::kOpen;
  }
  if (spelling == Spelling::kJson) {
    if (byte < ' ') return Progress::kRefused;
    if (byte == '"') return Progress::kClosed;
    if (byte != '\\') return Append(byte, dfa, cursor, text);
    cursor.phase = TextCursor::kBackslash;
    return Progress::kOpen;
  }
  for (const TextCursor::Phase phase : {TextCursor::kCloser, TextCursor::kShortCloser}) {
    const std::string_view closer = CloserOf(spelling, phase);
    if (!closer.starts_with(byte)) continue;
    cursor.phase = phase;
    cursor.count = 1;
    return closer.size() == 1 ? Progress::kClosed : Progress::kOpen;
  }
  return Append(byte, dfa, cursor, text);
}

}  // namespace

TextCursor TextCursor::Start(Spelling spelling) {
  return {.phase = spelling == Spelling::kXml || spelling == Spelling::kGemmaKey ? kStart : kWhole};
}

Progress TextCursor::Read(uint8_t byte, Spelling spelling, const Dfa& dfa, std::string& text) {
  if (spelling == Spelling::kBytes) {
    state = dfa.Next(state, byte);
    return state == Dfa::kDead ? Progress::kRefused : Progress::kOpen;
  }
  if (phase == kStart) {
    phase = kWhole;
    if (byte == (spelling == Spelling::kXml ? '\n' : ' ')) return Progress::kOpen;
  } else if (in_utf8()) {
    if ((byte & 0xC0) != 0x80) return Progress::kRefused;
    bits = bits << 6 | (byte & 0x3F);
    // An overlong form has no candidates before its last byte, so it never comes this far.
    return --count > 0 ? Progress::kOpen : Append(bits, dfa, *this, text);
  } else if (phase >= kCloser) {
    const std::string_view closer = CloserOf(spelling, phase);
    if (byte == closer[count])
      return ++count == closer.size() ? Progress::kClosed : Progress::kOpen;
    if (!Release(spelling, dfa, *this, text)) return Progress::kRefused;
  } else if (phase != kWhole) {
    return ReadEscape(byte, dfa, *this, text);
  }
  return ReadFirst(byte, spelling, dfa, *this, text);
}

bool TextCursor::CanFinish(Spelling spelling, const TextSet& set, const Excluded& excluded) const {
  if (phase <= kStart) return set.CanFinish(state, length, excluded);
  if (phase >= kCloser) {
    TextCursor released = *this;
    std::string text;
    return set.CanEnd(state, length, excluded) ||
           (Release(spelling, *set.dfa, released, text) &&
            released.CanFinish(spelling, set, excluded.After(text)));
  }
  return std::ranges::any_of(Candidates(*this, *set.dfa), [&](CharRange range) {
    return set.CanFinishWith(range, state, length, excluded);
  });
}

int TextCursor::LeastLength(Spelling spelling, const Dfa& dfa) const {
  if (phase <= kStart) return length + dfa.distance(state);
  if (phase >= kCloser) {
    if (dfa.accepts(state)) return length;
    TextCursor released = *this;
    std::string text;
    return Release(spelling, dfa, released, text) ? released.LeastLength(spelling, dfa)
                                                  : kUnlimited;
  }
  int least = kUnlimited;
  for (const CharRange& range : Candidates(*this, dfa)) {
    for (const Dfa::Edge& edge : dfa.edges(state, range)) {
      least = std::min(least, length + 1 + dfa.distance(edge.to));
    }
  }
  return least;
}

}  // namespace nibble::grammar
