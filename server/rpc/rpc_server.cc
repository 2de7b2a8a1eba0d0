#include "server/rpc/rpc_server.h"

#include <google/protobuf/message.h>
#include <grpc/grpc.h>
#include <grpcpp/ext/proto_server_reflection_plugin.h>
#include <grpcpp/resource_quota.h>
#include <grpcpp/security/server_credentials.h>
#include <grpcpp/server.h>
#include <grpcpp/server_builder.h>
#include <sys/resource.h>

#include <chrono>
#include <future>
#include <utility>

#include "server/rpc/callers.h"
#include "server/rpc/health_service.h"
#include "server/rpc/inference_service.h"

namespace nibble {
namespace {

// These bound what arrives before admission sees it. They lie well above admission's own limits, so
// that an overloaded server refuses calls instead of holding them back or resetting them.
constexpr size_t kMemoryQuotaBytes = size_t{1} << 30;
constexpr int kMaxStreamsPerConnection = 4096;
constexpr int kMaxReflectionThreads = 32;  // Only reflection takes a thread for each call.

constexpr int kKeepaliveMilliseconds = 60'000;
constexpr auto kShutdownGrace = std::chrono::milliseconds(500);

// The usual soft limit, 1,024, is below the callers that admission takes. Once gRPC 1.51 has failed
// to accept a connection for want of a descriptor, it never accepts another.
void AllowMostOpenFiles() {
  rlimit limit{};
  if (getrlimit(RLIMIT_NOFILE, &limit) != 0) return;
  limit.rlim_cur = limit.rlim_max;
  setrlimit(RLIMIT_NOFILE, &limit);
}

void Configure(grpc::ServerBuilder& builder) {
  grpc::ResourceQuota quota;
  builder.SetResourceQuota(quota.Resize(kMemoryQuotaBytes).SetMaxThreads(kMaxReflectionThreads));
  builder.SetMaxReceiveMessageSize(kMaxRequestBytes);
  builder.AddChannelArgument(GRPC_ARG_MAX_CONCURRENT_STREAMS, kMaxStreamsPerConnection);
  // Otherwise a second server would start on a port in use, and take some of its calls.
  builder.AddChannelArgument(GRPC_ARG_ALLOW_REUSEPORT, 0);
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
  int port = 0;
  std::future<void> shutdown;
};

absl::StatusOr<std::unique_ptr<RpcServer>> RpcServer::Start(
    const std::string& address, Generator& generator, const Guard& guard,
    std::chrono::seconds max_connection_age) {
  AllowMostOpenFiles();
#if GOOGLE_PROTOBUF_VERSION < 4022000
  // It would write a line of its own form for each request that is not UTF-8.
  google::protobuf::SetLogHandler(nullptr);
#endif
  grpc::reflection::InitProtoReflectionServerBuilderPlugin();
  grpc::ServerBuilder builder;
  Configure(builder);
  if (const std::chrono::milliseconds age = max_connection_age; age.count() > 0) {
    // Its calls may go on for as long as they take.
    builder.AddChannelArgument(GRPC_ARG_MAX_CONNECTION_AGE_MS, static_cast<int>(age.count()));
  }
  auto parts = std::make_unique<Parts>();
  parts->health = HealthService::Make();
  parts->inference = MakeInferenceService(generator, guard);
  builder.RegisterService(&parts->health->service());
  builder.RegisterService(parts->inference.get());
  builder.AddListeningPort(address, CredentialsOf(guard), &parts->port);
  parts->server = builder.BuildAndStart();
  if (!parts->server) {
    return absl::FailedPreconditionError(
        "the port is in use or not permitted, or the address is not this host's");
  }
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
  // Only Shutdown sends GOAWAY, and it returns when the last call has ended.
  parts_->shutdown = std::async(std::launch::async, [this] { parts_->server->Shutdown(); });
}

int RpcServer::port() const { return parts_->port; }
void RpcServer::ReportServing() { parts_->health->SetServing(); }
void RpcServer::ReportStopped() { parts_->health->Close(); }

}  // namespace nibble
