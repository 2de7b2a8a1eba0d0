#include "server/net/listen_address.h"

#include <netdb.h>
#include <sys/socket.h>

#include <memory>

#include "absl/strings/numbers.h"
#include "server/log/log.h"

namespace nibble {
namespace {

absl::StatusOr<std::string> NumericHost(const std::string& name) {
  addrinfo* found = nullptr;
  if (const int error = getaddrinfo(name.c_str(), nullptr, nullptr, &found)) {
    return Invalid("cannot resolve ", name, ": ", gai_strerror(error));
  }
  const std::unique_ptr<addrinfo, void (*)(addrinfo*)> owner(found, freeaddrinfo);
  const addrinfo* chosen = found;
  while (chosen != nullptr && chosen->ai_family != AF_INET) chosen = chosen->ai_next;
  if (chosen == nullptr) chosen = found;
  char host[NI_MAXHOST];
  if (const int error = getnameinfo(chosen->ai_addr, chosen->ai_addrlen, host, sizeof(host),
                                    nullptr, 0, NI_NUMERICHOST)) {
    return Invalid("cannot resolve ", name, ": ", gai_strerror(error));
  }
  return std::string(host);
}

}  // namespace

absl::StatusOr<ListenAddress> ListenAddress::Parse(std::string_view text) {
  const size_t colon = text.rfind(':');
  std::string_view host = text.substr(0, colon);
  const bool bracketed = host.starts_with('[') && host.ends_with(']');
  if (bracketed) host = host.substr(1, host.size() - 2);
  ListenAddress address;
  if (colon == std::string_view::npos || host.empty() ||
      (!bracketed && host.find(':') != std::string_view::npos) ||
      !absl::SimpleAtoi(Text(text.substr(colon + 1)), &address.port) || address.port < 0 ||
      address.port > 65535) {
    return Invalid(Quoted(text),
                   " is not HOST:PORT with a port from 0 to 65535, such as 127.0.0.1:8000, "
                   "0.0.0.0:8000 or [::1]:8000");
  }
  ASSIGN_OR_RETURN(address.host, NumericHost(std::string(host)));
  return address;
}

std::string ListenAddress::ToString() const {
  if (host.find(':') == std::string::npos) return absl::StrCat(host, ":", port);
  return absl::StrCat("[", host, "]:", port);
}

}  // namespace nibble
