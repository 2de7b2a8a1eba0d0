// The log, as lines of text or of JSON. Plain messages go through spdlog's own functions.
#pragma once

#include <cstdint>
#include <string>
#include <string_view>
#include <vector>

#include "base/status.h"

namespace nibble {

// Call once, before other threads start. `level` is one of spdlog's names.
void SetUpLogging(const std::string& level, bool json);

// A caller's text as it may appear in a log line or a status: in quotes, with quotes, control
// characters and what is not UTF-8 escaped, and cut short if it is long.
std::string Quoted(std::string_view text);

// An INVALID_ARGUMENT whose detail may hold a prompt's text, and so is for its caller alone.
absl::Status InvalidInPrivate(std::string_view summary, std::string_view detail);
// The code and the message, without such a detail.
std::string ForTheLog(const absl::Status& status);

// A line with fields: `name key=value...`, or an object whose "message" is the name.
//
//   LogEvent("listening").Word("grpc", address).Write(LogEvent::kInfo);
class LogEvent {
 public:
  enum Level { kInfo, kWarning, kError };

  explicit LogEvent(std::string_view name);

  LogEvent& Word(std::string_view key, std::string_view ours);   // Without spaces or quotes.
  LogEvent& Quote(std::string_view key, std::string_view text);  // Left out if it is empty.
  LogEvent& QuoteEach(std::string_view key, const std::vector<std::string>& texts);
  LogEvent& Count(std::string_view key, int64_t count);
  LogEvent& Seconds(std::string_view key, double seconds);
  void Write(Level level) const;

 private:
  LogEvent& Add(std::string_view key, std::string_view value);

  std::string line_;
};

}  // namespace nibble
