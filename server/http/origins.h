// Decides which web pages may call the HTTP port, and writes the CORS headers that tell a browser.
#pragma once

#include <map>
#include <set>
#include <string>
#include <string_view>

#include "base/status.h"

namespace nibble {

// The headers of a request that say where in a browser it comes from. Each may be empty.
struct OriginHeaders {
  std::string origin, host;
  std::string request_method, request_headers;  // A preflight's Access-Control-Request-*.
};

class OriginPolicy {
 public:
  using Headers = std::map<std::string, std::string>;

  // Lets pages of this origin call and read the answers. It is SCHEME://HOST[:PORT], "null", or "*"
  // for every origin.
  absl::Status Allow(std::string_view origin);
  // Lets every page's requests through to the check of their key. A browser never adds a key by
  // itself, as it does a client certificate.
  void RelyOnKeys() { relies_on_keys_ = true; }

  // Whether the request comes from a web page that must not reach a route. A browser sends a plain
  // POST without asking first, so leaving the CORS headers out would not keep it from running.
  bool Refuses(const OriginHeaders& request) const;
  bool Allows(const std::string& origin) const;

  // The headers for any response to a request from `origin`, errors included.
  Headers ResponseHeaders(const std::string& origin) const;
  // The further headers for the answer to an allowed origin's preflight.
  static Headers PreflightHeaders(const OriginHeaders& request);

 private:
  std::set<std::string> allowed_;
  bool relies_on_keys_ = false;
};

}  // namespace nibble
