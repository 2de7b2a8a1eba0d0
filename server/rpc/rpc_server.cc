#include "server/rpc/rpc_server.h"

#include <google/protobuf/message.h>
#include <grpc/grpc.h>
#include <grpcpp/ext/proto_server_reflection_plugin.h>
#include <grpcpp/resource_quota.h>
#include <grpcpp/security/server_credentials.h>
#include <grpcpp/server.h>
#include <grpcpp/server_builder.h>

#include <chrono>
#include <future>
#include <utility>

#include "server/rpc/callers.h"
#include "server/rpc/health_service.h"
#include "server/rpc/inference_service.h"
#include "server/rpc/listener.h"

namespace nibble {
namespace {

// These bound what arrives before admission sees it. They lie well above admission's own limits, so
// that an overloaded server refuses calls instead of holding them back or resetting them.
constexpr size_t kMemoryQuotaBytes = size_t{1} << 30;
constexpr int kMaxStreamsPerConnection = 4096;
constexpr int kMaxReflectionThreads = 32;  // Only reflection takes a thread for each call.

constexpr int kKeepaliveMilliseconds = 60'000;
constexpr auto kShutdownGrace = std::chrono::milliseconds(500);

void Configure(grpc::ServerBuilder& builder) {
  grpc::ResourceQuota quota;
  builder.SetResourceQuota(quota.Resize(kMemoryQuotaBytes).SetMaxThreads(kMaxReflectionThreads));
  builder.SetMaxReceiveMessageSize(kMaxRequestBytes);
  builder.AddChannelArgument(GRPC_ARG_MAX_CONCURRENT_STREAMS, kMaxStreamsPerConnection);
  // A call can be silent for minutes, and its client may ping as often as it likes meanwhile.
  builder.AddChannelArgument(GRPC_ARG_HTTP2_MAX_PING_STRIKES, 0);
  builder.AddChannelArgument(GRPC_ARG_KEEPALIVE_PERMIT_WITHOUT_CALLS, 1);
  // Our own pings find a caller that vanished without closing its connection.
  builder.AddChannelArgument(GRPC_ARG_KEEPALIVE_TIME_MS, kKeepaliveMilliseconds);
  builder.AddChannelArgument(GRPC_ARG_HTTP2_MAX_PINGS_WITHOUT_DATA, 0);
}

}  // namespace

struct RpcServer::Parts {
  std::unique_ptr<HealthService> health;
  std::unique_ptr<grpc::Service> inference;
  std::unique_ptr<grpc::Server> server;
  std::unique_ptr<grpc::experimental::ExternalConnectionAcceptor> acceptor;
  std::unique_ptr<RpcListener> listener;  // Null once callers have been sent away.
  int port = 0;
  std::future<void> shutdown;
};

absl::StatusOr<std::unique_ptr<RpcServer>> RpcServer::Start(
    const ListenAddress& address, Generator& generator, const Guard& guard, Metrics& metrics,
    std::chrono::seconds max_connection_age) {
  auto parts = std::make_unique<Parts>();
  ASSIGN_OR_RETURN(parts->listener, RpcListener::Bind(address));
  parts->port = parts->listener->port();
#if GOOGLE_PROTOBUF_VERSION < 4022000
  // Protocol Buffers would write to standard error for each request that is not UTF-8.
  google::protobuf::SetLogHandler(nullptr);
#endif
  grpc::reflection::InitProtoReflectionServerBuilderPlugin();
  grpc::ServerBuilder builder;
  Configure(builder);
  if (const std::chrono::milliseconds age = max_connection_age; age.count() > 0) {
    // No grace period is set, so the calls on an old connection may go on for as long as they take.
    builder.AddChannelArgument(GRPC_ARG_MAX_CONNECTION_AGE_MS, static_cast<int>(age.count()));
  }
  parts->health = HealthService::Make();
  parts->inference = MakeInferenceService(generator, guard);
  builder.RegisterService(&parts->health->service());
  builder.RegisterService(parts->inference.get());
  parts->acceptor = builder.experimental().AddExternalConnectionAcceptor(
      grpc::ServerBuilder::experimental_type::ExternalConnectionType::FROM_FD,
      CredentialsOf(guard));
  parts->server = builder.BuildAndStart();
  if (!parts->server) return absl::InternalError("gRPC could not start");
  parts->listener->Start(
      [&acceptor = *parts->acceptor](int listener, int connection) {
        grpc::experimental::ExternalConnectionAcceptor::NewConnectionParameters parameters{
            .listener_fd = listener, .fd = connection};
        acceptor.HandleNewConnection(&parameters);
      },
      metrics);
  return std::unique_ptr<RpcServer>(new RpcServer(std::move(parts)));
}

RpcServer::RpcServer(std::unique_ptr<Parts> parts) : parts_(std::move(parts)) {}

RpcServer::~RpcServer() {
  ReportStopped();
  SendCallersAway();
  if (parts_->shutdown.wait_for(kShutdownGrace) == std::future_status::timeout) {
    grpc_server_cancel_all_calls(parts_->server->c_server());
  }
  parts_->shutdown.wait();
}

void RpcServer::SendCallersAway() {
  if (parts_->shutdown.valid()) return;
  parts_->listener.reset();
  // Only Shutdown sends GOAWAY, and it returns when the last call has ended.
  parts_->shutdown = std::async(std::launch::async, [this] { parts_->server->Shutdown(); });
}

int RpcServer::port() const { return parts_->port; }
void RpcServer::ReportServing() { parts_->health->SetServing(); }
void RpcServer::ReportStopped() { parts_->health->Close(); }

}  // namespace nibble
