#include "server/generation/request_log.h"

#include <spdlog/spdlog.h>

#include "absl/strings/escaping.h"
#include "absl/strings/str_format.h"
#include "server/generation/limits.h"
#include "server/text/utf8.h"

namespace nibble {
namespace {

// Beyond ASCII, and neither a control character nor one at which log readers break lines.
bool IsPlain(const Utf8Character& character) {
  return character.state == Utf8Character::kValid && character.code_point >= 0xA0 &&
         character.code_point != 0x2028 && character.code_point != 0x2029;
}

}  // namespace

std::string Quoted(std::string_view text) {
  const bool was_cut = text.size() > kMaxRequestIdBytes;
  std::string quoted = "\"";
  for (std::string_view rest = text.substr(0, kMaxRequestIdBytes); !rest.empty();) {
    const Utf8Character character = FirstCharacter(rest);
    if (was_cut && character.state == Utf8Character::kUnfinished) break;
    const absl::string_view bytes = Text(rest.substr(0, character.bytes));
    absl::StrAppend(&quoted, IsPlain(character) ? std::string(bytes) : absl::CEscape(bytes));
    rest.remove_prefix(character.bytes);
  }
  return quoted + (was_cut ? "\"..." : "\"");
}

void RecordEnd(Metrics& metrics, std::string_view request_id, Outcome outcome,
               const absl::Status& status, const Usage& usage, double seconds) {
  metrics.CountRequest(outcome);
  if (outcome == Outcome::kOk) metrics.ObserveDuration(seconds);

  const auto level = outcome == Outcome::kError ? spdlog::level::warn : spdlog::level::info;
  if (!spdlog::should_log(level)) return;
  std::string line = absl::StrFormat(
      "request id=%s outcome=%s prompt_tokens=%d cached_tokens=%d generated_tokens=%d seconds=%.3f",
      Quoted(request_id), OutcomeName(outcome), usage.prompt_tokens, usage.cached_tokens,
      usage.generated_tokens, seconds);
  if (!status.ok()) absl::StrAppend(&line, " status=", Quoted(status.ToString()));
  spdlog::default_logger_raw()->log(level, spdlog::string_view_t(line));
}

}  // namespace nibble
