// The log, as lines of text or of JSON. Plain messages go through spdlog's own functions, and must
// not hold a caller's text or the message of a request's status.
#pragma once

#include <cstdint>
#include <string>
#include <string_view>
#include <vector>

#include "base/status.h"

namespace nibble {

struct LogOptions {
  std::string level = "info";   // One of spdlog's names.
  std::string format = "text";  // Or "json".
  bool error_messages = false;  // Whether ForTheLog gives whole messages.
};

// Starts the log's thread. Call it once, before any thread that logs has started.
void SetUpLogging(const LogOptions& options);

// A caller's text as it may appear in a log line or a status: in quotes, with quotes, control
// characters and what is not UTF-8 escaped, and cut short if it is long.
std::string Quoted(std::string_view text);

// Text that is known at compile time, and so cannot be a caller's.
struct LiteralText {
  consteval LiteralText(const char* literal) : text(literal) {}  // NOLINT(*-explicit-*)
  const char* text;
};

// An error whose message is `reason` followed by `detail`. The log gets the reason alone.
absl::Status LoggableError(absl::StatusCode code, LiteralText reason, std::string_view detail = "");

// What the log may say of a request's status: its code, and its reason if LoggableError made it.
// Any other message may quote a prompt, a schema or a tool, and so goes to the caller alone.
std::string ForTheLog(const absl::Status& status);

// A line with fields: `name key=value...`, or an object whose "message" is the name.
//
//   LogEvent("listening").Word("grpc", address).Write(LogEvent::kInfo);
class LogEvent {
 public:
  enum Level { kInfo, kWarning, kError };

  explicit LogEvent(std::string_view name);

  LogEvent& Word(std::string_view key, std::string_view ours);   // `ours` has no spaces or quotes.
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
