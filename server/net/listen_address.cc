#include "server/net/listen_address.h"

#include <netdb.h>
#include <netinet/in.h>
#include <sys/socket.h>
#include <unistd.h>

#include <memory>

#include "absl/strings/numbers.h"
#include "server/log/log.h"

namespace nibble {
namespace {

// A kernel without IPv6 refuses the socket, and a sandbox may refuse the address.
bool CanBindIpv6() {
  const int probe = socket(AF_INET6, SOCK_STREAM | SOCK_CLOEXEC, 0);
  if (probe < 0) return false;
  const sockaddr_in6 any{.sin6_family = AF_INET6};
  const bool bound = bind(probe, reinterpret_cast<const sockaddr*>(&any), sizeof any) == 0;
  close(probe);
  return bound;
}

absl::StatusOr<std::string> NumericHost(const std::string& name) {
  if (name.empty()) return CanBindIpv6() ? "::" : "0.0.0.0";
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
  if (colon == std::string_view::npos ||
      (bracketed ? host.empty() : host.find(':') != std::string_view::npos) ||
      !absl::SimpleAtoi(Text(text.substr(colon + 1)), &address.port) || address.port < 0 ||
      address.port > 65535) {
    return Invalid(Quoted(text),
                   " is not HOST:PORT with a port from 0 to 65535, such as 127.0.0.1:8000, "
                   "[::1]:8000, or :8000 for every address");
  }
  ASSIGN_OR_RETURN(address.host, NumericHost(std::string(host)));
  return address;
}

std::string ListenAddress::ToString() const {
  if (host.find(':') == std::string::npos) return absl::StrCat(host, ":", port);
  return absl::StrCat("[", host, "]:", port);
}

}  // namespace nibble
