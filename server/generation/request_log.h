#pragma once

#include <string>
#include <string_view>

#include "base/status.h"
#include "server/generation/answer.h"
#include "server/metrics/metrics.h"

namespace nibble {

// A caller's text as it may appear in a log line or a status: in quotes, with quotes, control
// characters and what is not UTF-8 escaped, and cut short if it is long.
std::string Quoted(std::string_view text);

// Counts a request and writes its one log line, which holds neither prompt nor output.
void RecordEnd(Metrics& metrics, std::string_view request_id, Outcome outcome,
               const absl::Status& status, const Usage& usage = {}, double seconds = 0);

}  // namespace nibble
