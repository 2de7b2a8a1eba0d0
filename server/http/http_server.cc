#include "server/http/http_server.h"

#include <spdlog/spdlog.h>
#include <unistd.h>

#include <array>
#include <optional>
#include <sstream>
#include <thread>
#include <utility>

// After <utility>, which Asio 1.74 uses without including it.
#include <boost/asio/io_context.hpp>
#include <boost/asio/ip/tcp.hpp>
#include <boost/asio/ip/v6_only.hpp>
#include <boost/asio/post.hpp>
#include <boost/asio/ssl/stream.hpp>
#include <boost/asio/steady_timer.hpp>
#include <boost/asio/write.hpp>

#include "server/guard/tls_settings.h"
#include "server/http/session.h"
#include "server/net/descriptors.h"

namespace nibble {
namespace {

namespace asio = boost::asio;
using asio::ip::tcp;
using boost::system::error_code;

// Naming the executor spares the compiler Asio's polymorphic one, and many seconds.
using Executor = asio::io_context::executor_type;
using Socket = asio::basic_stream_socket<tcp, Executor>;
using Acceptor = asio::basic_socket_acceptor<tcp, Executor>;
using Clock = std::chrono::steady_clock;
using Timer = asio::basic_waitable_timer<Clock, asio::wait_traits<Clock>, Executor>;

// The first byte of a TLS handshake. No HTTP method starts with it.
constexpr char kTlsHandshake = 0x16;
constexpr auto kShutdownGrace = std::chrono::milliseconds(500);

// A Session over a TCP or TLS socket. Its pending read or write keeps it alive.
class Connection final : public Session, public std::enable_shared_from_this<Connection> {
 public:
  Connection(Socket socket, HttpServerState& server, HttpWorkers& workers)
      : Session(server, workers),
        socket_(std::move(socket)),
        timer_(socket_.get_executor()),
        service_(server.service) {}

  void Start() {
    AwaitHandshake();
    if (!service_.tls_context) return OnHandshake(Peer());
    socket_.async_receive(asio::buffer(input_, 1), Socket::message_peek,
                          [self = shared_from_this()](error_code error, size_t) {
                            if (error) return self->Close();
                            if (self->input_[0] != kTlsHandshake) {
                              return self->OnHandshake(self->Peer());
                            }
                            self->StartTlsHandshake();
                          });
  }

 private:
  void StartTlsHandshake() {
    const std::shared_ptr<SSL_CTX> shared = service_.tls_context();
    SSL_CTX_up_ref(shared.get());  // Asio's wrapper releases one reference when it is destroyed.
    asio::ssl::context wrapper(shared.get());
    tls_.emplace(socket_, wrapper);
    tls_->async_handshake(asio::ssl::stream_base::server,
                          [self = shared_from_this()](error_code error) {
                            if (!error) return self->OnHandshake(self->Peer());
                            spdlog::debug("A TLS handshake failed: {}", error.message());
                            self->Close();
                          });
  }

  Caller Peer() {
    error_code ignored;
    tcp::endpoint peer = socket_.remote_endpoint(ignored);
    // A socket of both families gives an IPv4 caller's address as ::ffff:a.b.c.d.
    if (peer.address().is_v6() && peer.address().to_v6().is_v4_mapped()) {
      peer.address(asio::ip::make_address_v4(asio::ip::v4_mapped, peer.address().to_v6()));
    }
    std::ostringstream address;
    address << peer;
    return {.protocol = "http",
            .address = address.str(),
            .encrypted = tls_.has_value(),
            .certificate = tls_ ? PeerCertificate(*tls_->native_handle()) : std::nullopt};
  }

  bool MayHoldCall() override {
    return IsWithinShare(socket_.native_handle(), DescriptorUse::kHttpCall);
  }

  void StartRead() override {
    auto done = [self = shared_from_this()](error_code error, size_t bytes) {
      if (error && error != asio::error::eof) return self->Close();
      self->OnRead({self->input_.data(), bytes});
    };
    if (tls_) return tls_->async_read_some(asio::buffer(input_), std::move(done));
    socket_.async_read_some(asio::buffer(input_), std::move(done));
  }

  void StartWrite(std::string bytes) override {
    output_ = std::move(bytes);
    auto done = [self = shared_from_this()](error_code error, size_t) {
      std::string().swap(self->output_);  // An idle connection holds no answer.
      error ? self->Close() : self->OnWritten();
    };
    if (tls_) return asio::async_write(*tls_, asio::buffer(output_), std::move(done));
    asio::async_write(socket_, asio::buffer(output_), std::move(done));
  }

  // A stream restarts and stops the timer for every event, so these calls only store a deadline.
  // The deadline never moves earlier, and the timer rearms itself if it fires before it.
  void RestartTimer() override {
    deadline_ = Clock::now() + service_.limits.timeout;
    if (!std::exchange(timer_set_, true)) AwaitDeadline();
  }

  void StopTimer() override { deadline_.reset(); }

  void AwaitDeadline() {
    timer_.expires_at(*deadline_);
    timer_.async_wait([weak = weak_from_this()](error_code) {
      const auto self = weak.lock();
      if (!self) return;
      self->timer_set_ = self->deadline_.has_value();
      if (self->deadline_) Clock::now() < *self->deadline_ ? self->AwaitDeadline() : self->Close();
    });
  }

  void EndOutput() override {
    error_code ignored;
    socket_.shutdown(Socket::shutdown_send, ignored);
  }

  void CloseSocket() override {
    error_code ignored;
    socket_.close(ignored);
  }

  CallRunner::Sink MakeSink() override {
    return [weak = weak_from_this(), executor = socket_.get_executor()](HttpResponse part) {
      asio::post(executor, [weak, part = std::move(part)] {
        if (const auto self = weak.lock()) self->OnPart(part);
      });
    };
  }

  Socket socket_;
  Timer timer_;
  const HttpService& service_;

  std::optional<asio::ssl::stream<Socket&>> tls_;
  std::optional<Clock::time_point> deadline_;
  bool timer_set_ = false;
  std::array<char, 8192> input_;
  std::string output_;
};

class AsioServer final : public HttpServer {
 public:
  explicit AsioServer(HttpService service) : state_{std::move(service)} {}

  ~AsioServer() override {
    io_.stop();
    if (thread_.joinable()) thread_.join();
    error_code ignored;
    acceptor_.close(ignored);

    io_.restart();
    const auto deadline = Clock::now() + kShutdownGrace;
    while (!state_.busy.empty() && io_.run_one_until(deadline) > 0) continue;
    while (!state_.busy.empty()) state_.busy.front()->Close();
    while (!state_.idle.empty()) state_.idle.front()->Close();
  }

  absl::Status Listen(const std::string& host, int port) {
    try {
      asio::ip::basic_resolver<tcp, Executor> resolver(io_.get_executor());
      const tcp::endpoint endpoint =
          resolver.resolve(host, std::to_string(port)).begin()->endpoint();
      acceptor_.open(endpoint.protocol());
      // Lets a restart bind at once. Unlike SO_REUSEPORT, it never shares a port that is in use.
      acceptor_.set_option(Acceptor::reuse_address(true));
      if (endpoint.address().is_v6()) acceptor_.set_option(asio::ip::v6_only(false));
      acceptor_.bind(endpoint);
      acceptor_.listen();
      port_ = acceptor_.local_endpoint().port();
    } catch (const boost::system::system_error& error) {
      return absl::FailedPreconditionError(error.code().message());
    }
    Accept();
    thread_ = std::thread([this] { io_.run(); });
    return absl::OkStatus();
  }

  int port() const override { return port_; }

  void StartDraining() override {
    asio::post(io_, [this] {
      state_.draining = true;
      for (Session* session : state_.busy) session->CloseWhenIdle();
      for (auto next = state_.idle.begin(); next != state_.idle.end();) (*next++)->CloseWhenIdle();
    });
  }

 private:
  void Accept() {
    acceptor_.async_accept([this](error_code error, Socket socket) {
      // Idle callers must not be able to lock out a health probe, so the quietest one makes room.
      const bool is_full =
          error ? error == asio::error::no_descriptors
                : !IsWithinShare(socket.native_handle(), DescriptorUse::kHttpConnection) ||
                      std::ssize(state_.idle) + std::ssize(state_.busy) >=
                          state_.service.limits.connections;
      if (is_full && !state_.idle.empty()) state_.idle.front()->Close();
      if (error) {  // Descriptors or memory are short, so trying again at once would spin.
        retry_.expires_after(std::chrono::milliseconds(100));
        retry_.async_wait([this](error_code) { Accept(); });
        return;
      }
      socket.set_option(tcp::no_delay(true), error);
      std::make_shared<Connection>(std::move(socket), state_, workers_)->Start();
      Accept();
    });
  }

  // Each member may use those above it.
  HttpServerState state_;
  asio::io_context io_;
  HttpWorkers workers_;
  Acceptor acceptor_{io_.get_executor()};
  Timer retry_{io_.get_executor()};
  int port_ = 0;
  std::thread thread_;
};

}  // namespace

absl::StatusOr<std::unique_ptr<HttpServer>> HttpServer::Start(const std::string& host, int port,
                                                              HttpService service) {
  // Idle HTTP connections must leave descriptors for gRPC.
  const int64_t descriptors = sysconf(_SC_OPEN_MAX) / 2;
  if (descriptors < service.limits.connections) service.limits.connections = descriptors;
  auto server = std::make_unique<AsioServer>(std::move(service));
  RETURN_IF_ERROR(server->Listen(host, port));
  return server;
}

}  // namespace nibble
