// `nibble batch`: sends a file's requests to the HTTP port, and writes their results to another.
#pragma once

#include <stop_token>
#include <vector>

#include "absl/time/time.h"
#include "base/status.h"
#include "client/command/batch_files.h"
#include "client/command/command.h"
#include "client/command/http_posts.h"

namespace nibble {

struct BatchOptions {
  int concurrency = 256;     // The most requests in flight.
  double wait_seconds = 10;  // How long to keep trying while no server is ready.
};

// Gives each request a result, which may be the server's refusal of it. A failure that is not the
// request's own, such as a wrong key or a server that is away, ends the run and leaves the
// remaining requests without results. So does `stop`, with CANCELLED.
absl::Status RunBatch(const std::vector<BatchRequest>& requests, const BatchOptions& options,
                      HttpPosts& server, BatchOutput& output, const Console& console,
                      const std::stop_token& stop);

}  // namespace nibble
