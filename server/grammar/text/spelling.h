// Decodes the bytes of a text as they are written, and runs its characters through an automaton.
#pragma once

#include <cstdint>
#include <string>
#include <string_view>

#include "server/grammar/text/text_set.h"

namespace nibble::grammar {

inline constexpr std::string_view kGemmaQuote = "<|\"|>";
inline constexpr std::string_view kXmlOpener = "<parameter=";
inline constexpr std::string_view kXmlCloser = "\n</parameter>";  // Its line break is optional.
inline constexpr std::string_view kAtemOpener = "<atem:parameter name=\"";
inline constexpr std::string_view kAtemCloser = "\n</atem:parameter>";  // So is this one's.

// How a text is written, and how it ends. The opening quote is not part of a spelling.
enum class Spelling : uint8_t {
  kJson,      // It has JSON's escapes, and ends with a quote.
  kGemma,     // It ends with kGemmaQuote.
  kGemmaKey,  // It may follow a space, and ends with a colon.
  kXml,       // It may follow a line break, and ends with kXmlCloser.
  kXmlKey,    // It ends with '>'.
  kAtem,      // It ends with kAtemCloser, whose line break is part of the text.
  kAtemKey,   // It ends with a quote and '>'.
  kBare,      // It is UTF-8 with no closer, and may end wherever the automaton accepts.
  kBytes,     // As kBare, but the automaton reads bytes.
};

inline bool HasCloser(Spelling spelling) { return spelling < Spelling::kBare; }

enum class Progress : uint8_t { kRefused, kOpen, kClosed };

// A position in a text that is being written.
struct TextCursor {
  enum Phase : uint8_t {
    kWhole,  // The cursor is between characters.
    kStart,  // The same, where the white space that a spelling may follow can still come.
    kUtf8Of2,
    kUtf8Of3,
    kUtf8Of4,
    kBackslash,
    kHex,           // The digits of \uXXXX are being read.
    kLowBackslash,  // These three read the escape that follows a high surrogate.
    kLowU,
    kLowHex,
    kCloser,       // The last `count` bytes begin the closer, and are text only if it breaks off.
    kShortCloser,  // The same, for kXmlCloser without its line break.
  };

  static TextCursor Start(Spelling spelling);

  // Reads a byte, and appends the characters that it completes to `text`. The automaton may refuse
  // the byte, but whether the text can then be finished is for the next two functions to say.
  Progress Read(uint8_t byte, Spelling spelling, const Dfa& dfa, std::string& text);

  bool CanFinish(Spelling spelling, const TextSet& set, const Excluded& excluded) const;
  // The least length with which the automaton can accept the text, or kUnlimited if it cannot.
  int LeastLength(Spelling spelling, const Dfa& dfa) const;

  // This tells apart any two cursors that differ in more than their length.
  uint64_t Fingerprint() const {
    return (uint64_t{bits} << 32) + (uint64_t{count} << 28) + (uint64_t{phase} << 24) + state;
  }
  bool in_utf8() const { return phase >= kUtf8Of2 && phase <= kUtf8Of4; }

  int32_t state = 0;
  int32_t length = 0;  // This counts whole characters.
  uint32_t bits = 0;   // These are the bits so far of an unfinished character.
  Phase phase = kWhole;
  uint8_t count = 0;  // This counts the bytes or digits that the character still lacks.
};

}  // namespace nibble::grammar
