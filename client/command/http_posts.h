#pragma once

#include <memory>
#include <string>
#include <vector>

#include "absl/time/time.h"
#include "base/status.h"
#include "client/command/connection.h"

namespace nibble {

// POSTs JSON to one server, many requests at a time, from one thread and never through a proxy.
// Destroying it closes the connections, which cancels the requests in flight.
class HttpPosts {
 public:
  struct Reply {
    size_t tag = 0;
    // UNAVAILABLE if the connection failed or broke, and DEADLINE_EXCEEDED after the timeout. The
    // fields below are set only if it is OK.
    absl::Status transfer;
    int status = 0;
    std::string request_id;  // The x-request-id header, if there is one.
    std::string body;
  };

  // `files` gives the files for TLS, and `timeout` is for each request.
  HttpPosts(std::string url, const std::string& api_key, ConnectionFlags files,
            absl::Duration timeout);
  ~HttpPosts();

  // `body` must last until the reply, which has the same `tag`.
  void Start(size_t tag, const std::string& path, const std::string& body);
  size_t in_flight() const;

  // Moves the transfers on for at most `longest`, and returns those that have ended.
  std::vector<Reply> Wait(absl::Duration longest);

 private:
  struct State;

  const std::unique_ptr<State> state_;
};

}  // namespace nibble
