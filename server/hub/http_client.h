#pragma once

#include <chrono>
#include <cstdint>
#include <functional>
#include <map>
#include <memory>
#include <string>
#include <string_view>

#include "base/status.h"
#include "server/hub/settings.h"

namespace nibble {

struct HttpReply {
  bool successful() const { return code / 100 == 2; }
  // `name` is in lower case. Empty if there is no such header.
  std::string Header(const std::string& name) const;

  long code = 0;
  bool token_was_sent = false;  // With the request that got this reply.
  std::map<std::string, std::string> headers;
};

struct HttpRequest {
  std::string url;
  std::chrono::seconds timeout;  // The longest silence; the whole transfer has no limit.
  int64_t first_byte = 0;        // Asks for a range if positive.
  // Takes a successful reply's body, piece by piece; an error ends the transfer. Without it the
  // request is a HEAD.
  std::function<absl::Status(const HttpReply& reply, std::string_view bytes)> on_body;
  // Says which redirects are answers in themselves, and so are not followed.
  std::function<bool(const HttpReply& redirect)> is_answer;
  int64_t end_byte = 0;  // Where the range ends, if positive.
};

// A blocking HTTP client that reuses its connections. It sends the token only to the endpoint's own
// scheme, host and port. Not thread-safe.
class HttpClient {
 public:
  explicit HttpClient(const HubSettings& settings);

  // Follows redirects. Any status code is a reply; a network failure is UNAVAILABLE.
  absl::StatusOr<HttpReply> Send(const HttpRequest& request);

  // Later requests are anonymous.
  void ForgetToken() { token_.clear(); }

 private:
  absl::StatusOr<HttpReply> SendTo(const std::string& url, const HttpRequest& request);

  std::unique_ptr<void, void (*)(void*)> curl_;
  std::string origin_;  // Ends in a slash.
  std::string token_;
  std::string ca_file_;
};

// Percent-encodes a part of a URL's path, slashes included.
std::string EscapeForUrl(std::string_view text);

}  // namespace nibble
