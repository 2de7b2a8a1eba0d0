#include "server/rpc/rpc_server.h"

#include <google/protobuf/message.h>
#include <grpc/grpc.h>
#include <grpcpp/resource_quota.h>
#include <grpcpp/security/server_credentials.h>
#include <grpcpp/server.h>
#include <grpcpp/server_builder.h>

#include <chrono>
#include <future>
#include <utility>
#include <vector>

#include "server/rpc/callers.h"
#include "server/rpc/health_service.h"
#include "server/rpc/inference_service.h"
#include "server/rpc/listener.h"
#include "server/rpc/reflection_service.h"
#include "server/rpc/unknown_methods.h"

namespace nibble {
namespace {

// These limits bound what arrives before the InFlightLimiter sees it. They lie well above its
// limits, so that an overloaded server refuses calls instead of holding them back or resetting
// them.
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
  // The server's keepalive pings find a caller that vanished without closing its connection.
  builder.AddChannelArgument(GRPC_ARG_KEEPALIVE_TIME_MS, kKeepaliveMilliseconds);
  builder.AddChannelArgument(GRPC_ARG_HTTP2_MAX_PINGS_WITHOUT_DATA, 0);
}

}  // namespace

struct RpcServer::Impl {
  std::unique_ptr<HealthService> health;
  std::unique_ptr<grpc::Service> inference;
  std::vector<std::unique_ptr<grpc::Service>> reflection;
  std::unique_ptr<UnknownMethods> unknown_methods;
  std::unique_ptr<grpc::Server> server;
  std::unique_ptr<grpc::experimental::ExternalConnectionAcceptor> acceptor;
  std::unique_ptr<RpcListener> listener;  // Null after StartDraining.
  int port = 0;
  std::future<void> shutdown;
};

absl::StatusOr<std::unique_ptr<RpcServer>> RpcServer::Start(
    const ListenAddress& address, Generator& generator, const Guard& guard, Metrics& metrics,
    std::chrono::seconds max_connection_age) {
  auto impl = std::make_unique<Impl>();
  ASSIGN_OR_RETURN(impl->listener, RpcListener::Bind(address));
  impl->port = impl->listener->port();
#if GOOGLE_PROTOBUF_VERSION < 4022000
  // Protocol Buffers would write to standard error for each request that is not UTF-8.
  google::protobuf::SetLogHandler(nullptr);
#endif
  grpc::ServerBuilder builder;
  Configure(builder);
  if (const std::chrono::milliseconds age = max_connection_age; age.count() > 0) {
    // No grace period is set, so the calls on an old connection may go on for as long as they take.
    builder.AddChannelArgument(GRPC_ARG_MAX_CONNECTION_AGE_MS, static_cast<int>(age.count()));
  }
  impl->health = HealthService::Make();
  impl->inference = MakeInferenceService(generator, guard);
  impl->reflection = MakeReflectionServices({kInferenceServiceName, "grpc.health.v1.Health"});
  impl->unknown_methods = std::make_unique<UnknownMethods>(metrics);
  builder.RegisterService(&impl->health->service());
  builder.RegisterService(impl->inference.get());
  for (const auto& version : impl->reflection) builder.RegisterService(version.get());
  builder.RegisterCallbackGenericService(impl->unknown_methods.get());
  impl->acceptor = builder.experimental().AddExternalConnectionAcceptor(
      grpc::ServerBuilder::experimental_type::ExternalConnectionType::FROM_FD,
      CredentialsOf(guard));
  impl->server = builder.BuildAndStart();
  if (!impl->server) return absl::InternalError("gRPC could not start");
  impl->listener->Start(
      [&acceptor = *impl->acceptor](int listener, int connection) {
        grpc::experimental::ExternalConnectionAcceptor::NewConnectionParameters parameters{
            .listener_fd = listener, .fd = connection};
        acceptor.HandleNewConnection(&parameters);
      },
      metrics);
  return std::unique_ptr<RpcServer>(new RpcServer(std::move(impl)));
}

RpcServer::RpcServer(std::unique_ptr<Impl> impl) : impl_(std::move(impl)) {}

RpcServer::~RpcServer() {
  ReportStopped();
  StartDraining();
  if (impl_->shutdown.wait_for(kShutdownGrace) == std::future_status::timeout) {
    grpc_server_cancel_all_calls(impl_->server->c_server());
  }
  impl_->shutdown.wait();
}

void RpcServer::StartDraining() {
  if (impl_->shutdown.valid()) return;
  impl_->listener.reset();
  // Only Shutdown sends GOAWAY, and it returns when the last call has ended.
  impl_->shutdown = std::async(std::launch::async, [this] { impl_->server->Shutdown(); });
}

int RpcServer::port() const { return impl_->port; }
void RpcServer::ReportServing() { impl_->health->SetServing(); }
void RpcServer::ReportStopped() { impl_->health->Close(); }

}  // namespace nibble
