#include "server/http/http_server.h"

#include <list>
#include <optional>
#include <thread>
#include <utility>

// After <utility>, which Asio 1.74 uses without including it.
#include <boost/asio/io_context.hpp>
#include <boost/asio/ip/tcp.hpp>
#include <boost/asio/steady_timer.hpp>
#include <boost/beast/core/flat_buffer.hpp>
#include <boost/beast/http/parser.hpp>
#include <boost/beast/http/read.hpp>
#include <boost/beast/http/string_body.hpp>
#include <boost/beast/http/write.hpp>

namespace nibble {
namespace {

namespace asio = boost::asio;
namespace http = boost::beast::http;
using asio::ip::tcp;
using boost::system::error_code;

// Naming the executor spares the compiler Asio's polymorphic one, and many seconds.
using Executor = asio::io_context::executor_type;
using Socket = asio::basic_stream_socket<tcp, Executor>;
using Acceptor = asio::basic_socket_acceptor<tcp, Executor>;
using Clock = std::chrono::steady_clock;
using Timer = asio::basic_waitable_timer<Clock, asio::wait_traits<Clock>, Executor>;

class Connection;

// What the connections share. Only the server's thread touches it.
struct Site {
  HttpRoutes routes;
  HttpLimits limits;
  std::list<Connection*> connections;  // The one that has been quiet for longest comes first.
};

// Kept alive by its pending read or write.
class Connection : public std::enable_shared_from_this<Connection> {
 public:
  Connection(Socket socket, Site& site)
      : socket_(std::move(socket)),
        timer_(socket_.get_executor()),
        site_(site),
        entry_(site.connections.insert(site.connections.end(), this)) {}
  ~Connection() { Close(); }

  void Read() {
    parser_.emplace();
    parser_->header_limit(site_.limits.header_bytes);
    parser_->body_limit(site_.limits.body_bytes);
    RestartTimer();
    http::async_read(
        socket_, buffer_, *parser_,
        [self = shared_from_this()](error_code error, size_t) { self->OnRead(error); });
  }

  void Close() {
    if (!socket_.is_open()) return;
    error_code ignored;
    socket_.close(ignored);
    site_.connections.erase(entry_);
  }

 private:
  void RestartTimer() {
    timer_.expires_after(site_.limits.timeout);
    timer_.async_wait([weak = weak_from_this()](error_code error) {
      if (const auto self = weak.lock(); self && !error) self->Close();
    });
  }

  void OnRead(error_code error) {
    if (!socket_.is_open() || error == http::error::end_of_stream) return;
    site_.connections.splice(site_.connections.end(), site_.connections, entry_);
    HttpResponse answer = error ? Refusal(error) : Route();
    response_ = {};
    response_.result(answer.status);
    response_.set(http::field::content_type, answer.content_type);
    if (answer.status == 405) response_.set(http::field::allow, "GET, HEAD");
    if (!error) response_.version(parser_->get().version());
    response_.keep_alive(!error && parser_->get().keep_alive());
    response_.content_length(answer.body.size());
    if (parser_->get().method() != http::verb::head) response_.body() = std::move(answer.body);
    RestartTimer();
    http::async_write(socket_, response_, [self = shared_from_this()](error_code failure, size_t) {
      if (!failure) self->OnWritten();
    });
  }

  void OnWritten() {
    if (response_.keep_alive()) return Read();
    error_code ignored;
    socket_.shutdown(Socket::shutdown_send, ignored);
    DiscardInput();
  }

  // Closing a socket with input unread resets it, and the caller may then never see our answer.
  void DiscardInput() {
    buffer_.clear();
    socket_.async_read_some(buffer_.prepare(4096),
                            [self = shared_from_this()](error_code error, size_t) {
                              if (!error) self->DiscardInput();
                            });
  }

  HttpResponse Refusal(error_code error) const {
    if (error == http::error::header_limit) {
      return {431, absl::StrCat("headers are limited to ", site_.limits.header_bytes, " bytes\n")};
    }
    if (error == http::error::body_limit) {
      return {413, absl::StrCat("a body is limited to ", site_.limits.body_bytes, " bytes\n")};
    }
    return {400, absl::StrCat("not an HTTP/1.1 request (", error.message(),
                              "); gRPC has a port of its own\n")};
  }

  HttpResponse Route() const {
    const auto& request = parser_->get();
    const std::string target(request.target().data(), request.target().size());
    const auto route = site_.routes.find(target.substr(0, target.find('?')));
    if (route == site_.routes.end()) {
      std::string body = "not found; this port serves";
      for (const auto& [path, handler] : site_.routes) absl::StrAppend(&body, " ", path);
      return {404, body + "\n"};
    }
    if (request.method() != http::verb::get && request.method() != http::verb::head) {
      return {405, "use GET or HEAD\n"};
    }
    return route->second();
  }

  Socket socket_;
  Timer timer_;
  Site& site_;
  std::list<Connection*>::iterator entry_;  // Valid while the socket is open.
  boost::beast::flat_buffer buffer_;
  std::optional<http::request_parser<http::string_body>> parser_;
  http::response<http::string_body> response_;
};

class BeastServer final : public HttpServer {
 public:
  BeastServer(HttpRoutes routes, const HttpLimits& limits) : site_{std::move(routes), limits} {}

  ~BeastServer() override {
    io_.stop();
    if (thread_.joinable()) thread_.join();
  }

  absl::Status Listen(const std::string& host, int port) {
    try {
      asio::ip::basic_resolver<tcp, Executor> resolver(io_.get_executor());
      const tcp::endpoint endpoint =
          resolver.resolve(host, std::to_string(port)).begin()->endpoint();
      acceptor_.open(endpoint.protocol());
      // Lets a restart bind at once. Unlike SO_REUSEPORT, it never shares a port that is in use.
      acceptor_.set_option(Acceptor::reuse_address(true));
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

 private:
  void Accept() {
    acceptor_.async_accept([this](error_code error, Socket socket) {
      if (error) {  // Out of descriptors, most likely: trying again at once would spin.
        retry_.expires_after(std::chrono::milliseconds(100));
        retry_.async_wait([this](error_code) { Accept(); });
        return;
      }
      // Idle callers must not be able to lock out a health probe.
      if (site_.connections.size() >= site_.limits.connections) site_.connections.front()->Close();
      socket.set_option(tcp::no_delay(true), error);
      std::make_shared<Connection>(std::move(socket), site_)->Read();
      Accept();
    });
  }

  Site site_;  // Outlives io_, whose destructor destroys the connections.
  asio::io_context io_{1};
  Acceptor acceptor_{io_.get_executor()};
  Timer retry_{io_.get_executor()};
  int port_ = 0;
  std::thread thread_;
};

}  // namespace

absl::StatusOr<std::unique_ptr<HttpServer>> HttpServer::Start(const std::string& host, int port,
                                                              HttpRoutes routes,
                                                              const HttpLimits& limits) {
  auto server = std::make_unique<BeastServer>(std::move(routes), limits);
  RETURN_IF_ERROR(server->Listen(host, port));
  return server;
}

}  // namespace nibble
