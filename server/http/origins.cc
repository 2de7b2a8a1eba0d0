#include "server/http/origins.h"

#include <arpa/inet.h>

#include <algorithm>
#include <array>

#include "absl/strings/ascii.h"
#include "absl/strings/match.h"
#include "absl/strings/strip.h"
#include "server/log/log.h"

namespace nibble {
namespace {

// Whether `text` is not empty, and has only letters, digits and the characters of `others`.
bool ConsistsOf(std::string_view text, std::string_view others) {
  return !text.empty() && std::ranges::all_of(text, [&](char c) {
    return absl::ascii_isalnum(static_cast<unsigned char>(c)) || others.find(c) != others.npos;
  });
}

// Whether the host of `authority` is one that the public DNS cannot answer for: an address, a name
// without a dot, or a name in a domain that is reserved for local use.
bool IsOutsidePublicDns(std::string_view authority) {
  if (authority.starts_with('[')) return true;
  const std::string host(authority.substr(0, authority.find(':')));
  constexpr std::array kLocalDomains = {".localhost", ".local", ".internal", ".home.arpa"};
  in_addr address{};
  return host.find('.') == host.npos || inet_pton(AF_INET, host.c_str(), &address) == 1 ||
         std::ranges::any_of(kLocalDomains, [&](const char* end) { return host.ends_with(end); });
}

// Whether the page came from this server. Equal Origin and Host headers do not prove that over
// plain HTTP: by DNS rebinding, any site can point its own name at this server once its page has
// loaded. Over HTTPS the certificate would not match that name.
bool IsOwnPage(const OriginHeaders& request) {
  const std::string host = absl::AsciiStrToLower(request.host);
  return request.origin == "https://" + host ||
         (request.origin == "http://" + host && IsOutsidePublicDns(host));
}

// Desktop applications and browser extensions have schemes of their own. Any site can have its
// origin sent as "null", from a sandboxed frame.
bool IsWebOrigin(const std::string& origin) {
  return absl::StartsWithIgnoreCase(origin, "http://") ||
         absl::StartsWithIgnoreCase(origin, "https://") || origin == "null";
}

}  // namespace

absl::Status OriginPolicy::Allow(std::string_view origin) {
  // Browsers send an origin in lower case, without a final slash or its scheme's default port.
  std::string text = absl::AsciiStrToLower(absl::StripSuffix(Text(origin), "/"));
  if (text.starts_with("http://")) text = std::string(absl::StripSuffix(text, ":80"));
  if (text.starts_with("https://")) text = std::string(absl::StripSuffix(text, ":443"));
  const size_t scheme_end = text.find("://");
  const bool well_formed = scheme_end != text.npos &&
                           ConsistsOf(text.substr(0, scheme_end), "+-.") &&
                           ConsistsOf(text.substr(scheme_end + 3), "-._:[]");
  if (!well_formed && text != "*" && text != "null") {
    return Invalid("must be SCHEME://HOST[:PORT] without a path, such as http://localhost:3000, ",
                   "or * alone for every origin, but is ", Quoted(origin));
  }
  allowed_.insert(text);
  return absl::OkStatus();
}

bool OriginPolicy::Refuses(const OriginHeaders& request) const {
  return !relies_on_keys_ && IsWebOrigin(request.origin) && !Allows(request.origin) &&
         !IsOwnPage(request);
}

bool OriginPolicy::Allows(const std::string& origin) const {
  return !origin.empty() && (allowed_.contains(origin) || allowed_.contains("*"));
}

OriginPolicy::Headers OriginPolicy::ResponseHeaders(const std::string& origin) const {
  if (allowed_.empty()) return {};
  if (!Allows(origin)) return {{"Vary", "Origin"}};
  return {{"Access-Control-Allow-Origin", allowed_.contains(origin) ? origin : "*"},
          {"Access-Control-Expose-Headers", "*"},
          {"Vary", "Origin"}};
}

OriginPolicy::Headers OriginPolicy::PreflightHeaders(const OriginHeaders& request) {
  Headers headers = {{"Access-Control-Allow-Methods", "*"}, {"Access-Control-Max-Age", "600"}};
  // Each SDK adds headers of its own, and a wildcard would not cover Authorization.
  if (ConsistsOf(request.request_headers, "-_., ")) {
    headers["Access-Control-Allow-Headers"] = request.request_headers;
  }
  return headers;
}

}  // namespace nibble
