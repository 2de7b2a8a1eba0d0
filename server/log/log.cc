#include "server/log/log.h"

#include <spdlog/pattern_formatter.h>
#include <spdlog/spdlog.h>

#include <memory>
#include <nlohmann/json.hpp>

#include "absl/strings/escaping.h"
#include "absl/strings/str_format.h"
#include "server/log/log_queue.h"
#include "server/text/utf8.h"

namespace nibble {
namespace {

constexpr size_t kMaxTextBytes = 256;
constexpr char kReasonKey[] = "nibble/log-reason";
// LogEvent passes this as the source function of a message that is already a list of JSON members.
constexpr char kMembers[] = "members";

bool writes_json = false;
bool writes_error_messages = false;

// Whether a character beyond ASCII needs no escape: it is neither a control character nor one at
// which log readers break lines.
bool IsPlain(const Utf8Character& character) {
  return character.state == Utf8Character::kValid && character.code_point >= 0xA0 &&
         character.code_point != 0x2028 && character.code_point != 0x2029;
}

// The result is in ASCII, so that no reader finds a line break in it.
std::string JsonString(std::string_view text) {
  return nlohmann::json(text).dump(-1, ' ', /*ensure_ascii=*/true,
                                   nlohmann::json::error_handler_t::replace);
}

std::string AsValue(std::string_view text) {
  return writes_json ? JsonString(text.substr(0, kMaxTextBytes)) : Quoted(text);
}

class MembersFormatter final : public spdlog::custom_flag_formatter {
 public:
  void format(const spdlog::details::log_msg& message, const std::tm&,
              spdlog::memory_buf_t& line) override {
    const std::string_view text(message.payload.data(), message.payload.size());
    line.append(message.source.funcname == kMembers ? std::string(text)
                                                    : R"("message":)" + JsonString(text));
  }
  std::unique_ptr<custom_flag_formatter> clone() const override {
    return std::make_unique<MembersFormatter>();
  }
};

}  // namespace

void SetUpLogging(const LogOptions& options) {
  writes_json = options.format == "json";
  writes_error_messages = options.error_messages;
  StartLogQueue();
  auto formatter = std::make_unique<spdlog::pattern_formatter>(spdlog::pattern_time_type::utc);
  formatter->add_flag<MembersFormatter>('*').set_pattern(
      writes_json ? R"({"time":"%Y-%m-%dT%H:%M:%S.%eZ","level":"%l",%*})"
                  : "%Y-%m-%dT%H:%M:%S.%eZ %^%l%$ %v");
  spdlog::set_formatter(std::move(formatter));
  spdlog::set_level(spdlog::level::from_str(options.level));
}

std::string Quoted(std::string_view text) {
  const bool was_cut = text.size() > kMaxTextBytes;
  std::string quoted = "\"";
  for (std::string_view rest = text.substr(0, kMaxTextBytes); !rest.empty();) {
    const Utf8Character character = FirstCharacter(rest);
    if (was_cut && character.state == Utf8Character::kUnfinished) break;
    const absl::string_view bytes = Text(rest.substr(0, character.bytes));
    absl::StrAppend(&quoted, IsPlain(character) ? std::string(bytes) : absl::CEscape(bytes));
    rest.remove_prefix(character.bytes);
  }
  return quoted + (was_cut ? "\"..." : "\"");
}

absl::Status LoggableError(absl::StatusCode code, LiteralText reason, std::string_view detail) {
  absl::Status status(code, absl::StrCat(reason.text, Text(detail)));
  status.SetPayload(kReasonKey, absl::Cord(reason.text));
  return status;
}

std::string ForTheLog(const absl::Status& status) {
  const std::string reason =
      writes_error_messages ? std::string(status.message())
                            : std::string(status.GetPayload(kReasonKey).value_or(absl::Cord()));
  return absl::StrCat(absl::StatusCodeToString(status.code()), reason.empty() ? "" : ": ", reason);
}

LogEvent::LogEvent(std::string_view name)
    : line_(writes_json ? R"("message":)" + JsonString(name) : std::string(name)) {}

LogEvent& LogEvent::Word(std::string_view key, std::string_view ours) {
  return writes_json ? Add(key, JsonString(ours)) : Add(key, ours);
}

LogEvent& LogEvent::Quote(std::string_view key, std::string_view text) {
  if (text.empty()) return *this;
  return Add(key, AsValue(text));
}

LogEvent& LogEvent::QuoteEach(std::string_view key, const std::vector<std::string>& texts) {
  std::string items;
  for (const std::string& text : texts) items += (items.empty() ? "" : ",") + AsValue(text);
  return Add(key, "[" + items + "]");
}

LogEvent& LogEvent::Count(std::string_view key, int64_t count) {
  return Add(key, absl::StrCat(count));
}

LogEvent& LogEvent::Seconds(std::string_view key, double seconds) {
  return Add(key, absl::StrFormat("%.3f", seconds));
}

LogEvent& LogEvent::Add(std::string_view key, std::string_view value) {
  absl::StrAppend(&line_, writes_json ? ",\"" : " ", Text(key), writes_json ? "\":" : "=",
                  Text(value));
  return *this;
}

void LogEvent::Write(Level level) const {
  constexpr spdlog::level::level_enum kLevels[] = {spdlog::level::info, spdlog::level::warn,
                                                   spdlog::level::err};
  spdlog::default_logger_raw()->log(spdlog::source_loc("", 0, kMembers), kLevels[level],
                                    spdlog::string_view_t(line_));
}

}  // namespace nibble
