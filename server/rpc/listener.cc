#include "server/rpc/listener.h"

#include <netdb.h>
#include <netinet/in.h>
#include <netinet/tcp.h>
#include <poll.h>
#include <spdlog/spdlog.h>
#include <sys/socket.h>
#include <unistd.h>

#include <cerrno>
#include <chrono>
#include <cstring>
#include <string>
#include <utility>

#include "server/net/descriptors.h"

namespace nibble {
namespace {

constexpr std::chrono::milliseconds kRetryPause(50);
constexpr std::chrono::minutes kWarningPause(1);
constexpr int kSilentConnectionSeconds = 60;
constexpr int kUnacknowledgedMilliseconds = 20'000;  // The same as gRPC's timeout for a ping.

void SetOption(int socket, int level, int name, int value) {
  setsockopt(socket, level, name, &value, sizeof value);
}

absl::Status LastError() { return absl::FailedPreconditionError(std::strerror(errno)); }

}  // namespace

absl::StatusOr<std::unique_ptr<RpcListener>> RpcListener::Bind(const ListenAddress& address) {
  // As in any gRPC server, 0.0.0.0 covers IPv6 too where the host has it.
  if (address.host == "0.0.0.0") {
    if (auto both = Bind({"::", address.port}); both.ok()) return both;
  }
  const addrinfo hints{.ai_flags = AI_NUMERICHOST, .ai_socktype = SOCK_STREAM};
  addrinfo* found = nullptr;
  const std::string port = std::to_string(address.port);
  if (const int error = getaddrinfo(address.host.c_str(), port.c_str(), &hints, &found)) {
    return Invalid(gai_strerror(error));
  }
  const std::unique_ptr<addrinfo, void (*)(addrinfo*)> owner(found, freeaddrinfo);
  const int socket = ::socket(found->ai_family, SOCK_STREAM | SOCK_CLOEXEC, 0);
  if (socket < 0) return LastError();
  std::unique_ptr<RpcListener> listener(new RpcListener(socket));

  // SO_REUSEADDR lets a restart bind at once. Unlike SO_REUSEPORT, it never shares a port in use.
  SetOption(socket, SOL_SOCKET, SO_REUSEADDR, 1);
  if (found->ai_family == AF_INET6) SetOption(socket, IPPROTO_IPV6, IPV6_V6ONLY, 0);
  // A gRPC client speaks first. Until it does, the kernel holds its connection without a
  // descriptor.
  SetOption(socket, IPPROTO_TCP, TCP_DEFER_ACCEPT, kSilentConnectionSeconds);
  // Connections inherit these two options.
  SetOption(socket, IPPROTO_TCP, TCP_NODELAY, 1);
  SetOption(socket, IPPROTO_TCP, TCP_USER_TIMEOUT, kUnacknowledgedMilliseconds);

  sockaddr_in6 bound{};  // An IPv4 address is shorter, and has its port at the same offset.
  socklen_t size = sizeof bound;
  if (bind(socket, found->ai_addr, found->ai_addrlen) != 0 || listen(socket, SOMAXCONN) != 0 ||
      getsockname(socket, reinterpret_cast<sockaddr*>(&bound), &size) != 0) {
    return LastError();
  }
  listener->port_ = ntohs(bound.sin6_port);
  return listener;
}

RpcListener::~RpcListener() {
  thread_.request_stop();
  shutdown(socket_, SHUT_RDWR);  // This makes the thread's poll return.
  if (thread_.joinable()) thread_.join();
  close(socket_);
}

void RpcListener::Start(Handler handler, Metrics& metrics) {
  thread_ = std::jthread([this, handler = std::move(handler),
                          &metrics](const std::stop_token& stop) { Run(stop, handler, metrics); });
}

void RpcListener::Run(const std::stop_token& stop, const Handler& handler, Metrics& metrics) const {
  std::chrono::steady_clock::time_point next_warning;
  while (!stop.stop_requested()) {
    // Wait in poll, because a blocking accept4 picks its descriptor before it waits, and that
    // number would be out of date when a connection came.
    pollfd waiting{.fd = socket_, .events = POLLIN};
    poll(&waiting, 1, -1);
    const int connection = accept4(socket_, nullptr, nullptr, SOCK_NONBLOCK | SOCK_CLOEXEC);
    if (connection < 0) {
      // The process or the host is short of descriptors or memory, so trying again at once would
      // spin.
      if (!stop.stop_requested()) std::this_thread::sleep_for(kRetryPause);
      continue;
    }
    if (IsWithinShare(connection, DescriptorUse::kGrpcConnection)) {
      handler(socket_, connection);
      continue;
    }
    metrics.CountRefusedConnection();
    close(connection);
    if (const auto now = std::chrono::steady_clock::now(); now >= next_warning) {
      next_warning = now + kWarningPause;
      spdlog::warn(
          "Refusing gRPC connections, since {} of {} file descriptors are in use; raise "
          "ulimit -Hn",
          connection, sysconf(_SC_OPEN_MAX));
    }
  }
}

}  // namespace nibble
