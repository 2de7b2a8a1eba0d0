#pragma once

#include <atomic>
#include <chrono>
#include <functional>
#include <memory>
#include <string>

#include "base/status.h"
#include "server/generation/generator.h"
#include "server/guard/guard.h"
#include "server/http/http_server.h"
#include "server/metrics/metrics.h"
#include "server/net/listen_address.h"
#include "server/openai/response_store.h"
#include "server/rpc/rpc_server.h"

namespace nibble {

struct ServerOptions {
  ListenAddress grpc;
  ListenAddress http;
  std::string model_name;  // The metrics' label.
  GeneratorOptions generator;
  openai::StoreLimits response_store;
  GuardOptions guard;
  OriginPolicy origins;
  bool vllm_metrics = false;
  std::chrono::seconds max_connection_age{0};  // 0 for no limit.
  // How long Drain goes on taking calls, and how long it then waits for those in flight.
  std::chrono::seconds unready_time{0};
  std::chrono::seconds drain_time{30};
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

  // Turns readiness off, and goes on taking calls for a while. It then refuses new ones, and waits
  // for the others. Returns false if they took too long.
  bool Drain();

  // These have the ports that were bound, where port 0 was asked for.
  ListenAddress grpc_address() const { return {options_.grpc.host, rpc_->port()}; }
  ListenAddress http_address() const { return {options_.http.host, http_->port()}; }

 private:
  Server(const ServerOptions& options, std::unique_ptr<Guard> guard);
  HttpService MakeHttpService();

  const ServerOptions options_;
  const std::unique_ptr<Guard> guard_;
  std::atomic<bool> draining_ = false;
  Metrics metrics_;
  Generator generator_;
  openai::ResponseStore responses_{options_.response_store};
  std::unique_ptr<HttpServer> http_;
  std::unique_ptr<RpcServer> rpc_;
};

}  // namespace nibble
