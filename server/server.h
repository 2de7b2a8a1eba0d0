#pragma once

#include <functional>
#include <memory>
#include <string>

#include "base/status.h"
#include "server/generation/generator.h"
#include "server/http/http_server.h"
#include "server/listen_address.h"
#include "server/metrics/metrics.h"
#include "server/rpc/rpc_server.h"

namespace nibble {

struct ServerOptions {
  ListenAddress grpc;
  ListenAddress http;
  std::string model_name;  // The metrics' label.
  GeneratorOptions generator;
  // Runs on another thread if the device fails. The server then answers UNAVAILABLE.
  std::function<void(const absl::Status&)> on_failure = [](const absl::Status&) {};
};

// Both ports, and the generator behind them.
class Server {
 public:
  // Opens the ports. Until Serve they say that the model is loading.
  static absl::StatusOr<std::unique_ptr<Server>> Open(const ServerOptions& options);
  // Ends the calls in flight with UNAVAILABLE, and closes the ports.
  ~Server();

  // Call at most once.
  void Serve(ServedModel model);

  // With the ports that were bound.
  ListenAddress grpc_address() const { return {options_.grpc.host, rpc_->port()}; }
  ListenAddress http_address() const { return {options_.http.host, http_->port()}; }

 private:
  explicit Server(const ServerOptions& options);
  HttpSite Site();

  const ServerOptions options_;
  Metrics metrics_;
  Generator generator_;
  std::unique_ptr<HttpServer> http_;
  std::unique_ptr<RpcServer> rpc_;
};

}  // namespace nibble
