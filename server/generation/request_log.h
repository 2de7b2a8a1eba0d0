#pragma once

#include <string_view>

#include "base/status.h"
#include "server/generation/answer.h"
#include "server/guard/caller.h"
#include "server/metrics/metrics.h"

namespace nibble {

struct RequestRecord {
  std::string_view request_id;
  const Caller& caller;
  absl::Status status;
  bool accepted = false;
  Usage usage;
  Timings timings;
  std::string_view model;  // Empty unless the request was accepted, and its model exists.
};

// Counts a request and writes its one log line, which holds neither prompt nor output.
Outcome RecordEnd(Metrics& metrics, const RequestRecord& record);

}  // namespace nibble
