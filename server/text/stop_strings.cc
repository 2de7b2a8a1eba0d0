#include "server/text/stop_strings.h"

#include <algorithm>
#include <utility>

namespace nibble {

StopStrings::Matcher::Matcher(std::string stop_string)
    : stop(std::move(stop_string)), fallback(stop.size() + 1) {
  // Matching the string against itself, from its second byte on, needs only earlier entries.
  for (size_t length = 2; length <= stop.size(); ++length) {
    Advance(stop[length - 1]);
    fallback[length] = matched_bytes;
  }
  matched_bytes = 0;
}

void StopStrings::Matcher::Advance(char byte) {
  while (matched_bytes > 0 && stop[matched_bytes] != byte) matched_bytes = fallback[matched_bytes];
  if (stop[matched_bytes] == byte) ++matched_bytes;
}

StopStrings::StopStrings(std::vector<std::string> stops) {
  for (std::string& stop : stops) {
    if (!stop.empty()) matchers_.emplace_back(std::move(stop));
  }
}

std::string StopStrings::Push(std::string_view text) {
  if (stopped_) return "";
  if (matchers_.empty()) return std::string(text);

  // Offsets count from the start of the held text, which `text` follows.
  const std::string_view held = Held();
  size_t stop_offset = std::string::npos;
  held_bytes_ = 0;
  for (size_t index = 0; index < matchers_.size(); ++index) {
    Matcher& matcher = matchers_[index];
    for (size_t at = 0; at < text.size(); ++at) {
      matcher.Advance(text[at]);
      if (matcher.matched_bytes == matcher.stop.size()) {
        const size_t offset = held.size() + at + 1 - matcher.stop.size();
        if (offset < stop_offset) winner_ = index;
        stop_offset = std::min(stop_offset, offset);
        stopped_ = true;
        break;
      }
    }
    if (matcher.matched_bytes > held_bytes_) {
      held_matcher_ = index;
      held_bytes_ = matcher.matched_bytes;
    }
  }

  const size_t safe_bytes = stopped_ ? stop_offset : held.size() + text.size() - held_bytes_;
  std::string safe(held.substr(0, safe_bytes));
  safe += text.substr(0, safe_bytes - safe.size());
  return safe;
}

std::string StopStrings::Flush() {
  if (stopped_ || matchers_.empty()) return "";
  std::string held(Held());
  held_bytes_ = 0;
  for (Matcher& matcher : matchers_) matcher.matched_bytes = 0;
  return held;
}

std::string_view StopStrings::Held() const {
  return std::string_view(matchers_[held_matcher_].stop).substr(0, held_bytes_);
}

}  // namespace nibble
