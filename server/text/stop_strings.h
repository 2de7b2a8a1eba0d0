#pragma once

#include <cstddef>
#include <cstdint>
#include <string>
#include <string_view>
#include <vector>

namespace nibble {

// Cuts a stream of text at a stop string. Text that might begin one is held back until it is known
// not to, and is then released once. Given valid UTF-8, every result is valid UTF-8.
//
// Each stop string costs time linear in the text. Not thread-safe.
class StopStrings {
 public:
  // Empty strings are ignored.
  explicit StopStrings(std::vector<std::string> stops);

  // Takes one token's text, and returns the text that is now safe to send. If stop strings end
  // within `text`, the one that starts first wins: the result ends just before it, stopped()
  // becomes true, and nothing more is ever returned.
  std::string Push(std::string_view text);

  bool stopped() const { return stopped_; }
  // The stop string that won, or nothing.
  std::string_view match() const { return stopped_ ? matchers_[winner_].stop : std::string_view(); }

  // Call when the text ends for another reason. Returns what was held back.
  std::string Flush();

 private:
  // One stop string's Knuth-Morris-Pratt automaton.
  struct Matcher {
    explicit Matcher(std::string stop_string);
    void Advance(char byte);

    std::string stop;
    std::vector<uint32_t> fallback;  // For each prefix length, its longest proper border.
    size_t matched_bytes = 0;
  };

  std::string_view Held() const;

  std::vector<Matcher> matchers_;
  // The text held back is always a prefix of one stop string, so it is not stored.
  size_t held_matcher_ = 0;
  size_t held_bytes_ = 0;
  bool stopped_ = false;
  size_t winner_ = 0;
};

}  // namespace nibble
