// The C++ client of nibble-server.
#pragma once

#include <functional>
#include <memory>
#include <stop_token>
#include <string>

#include "absl/status/status.h"
#include "absl/status/statusor.h"
#include "absl/time/time.h"
#include "nibble/v1/inference.pb.h"

namespace grpc {
class Channel;
}

namespace nibble {

struct CallOptions {
  // For the whole call. When it passes the server drops the request: DEADLINE_EXCEEDED.
  absl::Duration timeout = absl::InfiniteDuration();
  // Lets another thread end the call at any moment: CANCELLED.
  std::stop_token stop = {};
};

struct ConnectOptions {
  std::string api_key;  // Sent with each call, if it is not empty.
  bool tls = false;
  // PEM texts, for TLS. Without authorities it trusts the system's.
  std::string authorities;
  std::string certificate, private_key;  // For a server that asks for them.
};

// Calls block, and any number of threads may make them at once. A failure has the server's code
// and message, or UNAVAILABLE if there is no connection. Nothing is retried. Copies are cheap, and
// share the connection.
class Client {
 public:
  // Gets each delta in order, on the calling thread. Returning false cancels the call.
  using DeltaHandler = std::function<bool(const v1::GenerateResponse& delta)>;

  // A connection of its own to "host:port", opened by the first call, and never through a proxy.
  explicit Client(const std::string& address, const ConnectOptions& options = {});
  // Over the caller's channel, for credentials or channel arguments.
  explicit Client(std::shared_ptr<grpc::Channel> channel, std::string api_key = "");

  absl::StatusOr<v1::GenerateResponse> Generate(const v1::GenerateRequest& request,
                                                const CallOptions& options = {}) const;

  // CANCELLED if `on_delta` returned false. On any failure, earlier deltas have been delivered.
  absl::Status GenerateStream(const v1::GenerateRequest& request, const DeltaHandler& on_delta,
                              const CallOptions& options = {}) const;

  absl::StatusOr<v1::TokenizeResponse> Tokenize(const v1::TokenizeRequest& request,
                                                const CallOptions& options = {}) const;
  absl::StatusOr<v1::DetokenizeResponse> Detokenize(const v1::DetokenizeRequest& request,
                                                    const CallOptions& options = {}) const;
  absl::StatusOr<v1::ModelInfo> GetModelInfo(const CallOptions& options = {}) const;

  // OK if the server takes requests; UNAVAILABLE while it loads or stops.
  absl::Status CheckHealth(const CallOptions& options = {}) const;

 private:
  std::shared_ptr<grpc::Channel> channel_;
  std::string api_key_;
};

}  // namespace nibble
