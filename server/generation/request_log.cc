#include "server/generation/request_log.h"

#include <spdlog/spdlog.h>

#include "absl/strings/escaping.h"
#include "absl/strings/str_format.h"
#include "server/generation/limits.h"
#include "server/text/utf8.h"

namespace nibble {

std::string Quoted(std::string_view text) {
  const size_t size = ValidUtf8Bytes(text.substr(0, kMaxRequestIdBytes));
  return absl::StrCat("\"", absl::Utf8SafeCEscape(Text(text.substr(0, size))),
                      size < text.size() ? "\"..." : "\"");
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
