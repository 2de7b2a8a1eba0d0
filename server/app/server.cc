#include "server/app/server.h"

#include <thread>
#include <utility>

#include "server/anthropic/routes.h"
#include "server/log/log_queue.h"
#include "server/net/descriptors.h"
#include "server/openai/routes.h"
#include "server/page/page.h"

namespace nibble {
namespace {

absl::Status CannotListen(const ListenAddress& address, const char* flag,
                          const absl::Status& cause) {
  return {cause.code(), absl::StrCat("cannot listen on ", address.ToString(), ": ", cause.message(),
                                     "; choose another address with ", flag)};
}

}  // namespace

absl::StatusOr<std::unique_ptr<Server>> Server::Open(const ServerOptions& options) {
  RaiseDescriptorLimit();
  ASSIGN_OR_RETURN(std::unique_ptr<Guard> guard, Guard::Open(options.guard));
  std::unique_ptr<Server> server(new Server(options, std::move(guard)));
  auto rpc = RpcServer::Start(options.grpc, server->generator_, *server->guard_, server->metrics_,
                              options.max_connection_age);
  if (!rpc.ok()) return CannotListen(options.grpc, "--grpc-listen", rpc.status());
  server->rpc_ = *std::move(rpc);
  auto http = HttpServer::Start(options.http.host, options.http.port, server->MakeHttpService());
  if (!http.ok()) return CannotListen(options.http, "--http-listen", http.status());
  server->http_ = *std::move(http);
  return server;
}

Server::Server(const ServerOptions& options, std::unique_ptr<Guard> guard)
    : options_(options),
      guard_(std::move(guard)),
      metrics_(options.model_name, NIBBLE_VERSION, options.vllm_metrics),
      generator_(options.generator, metrics_, [this](const absl::Status& failure) {
        rpc_->ReportStopped();
        options_.on_failure(failure);
      }) {}

Server::~Server() {
  if (rpc_) rpc_->ReportStopped();
  generator_.Stop();
}

void Server::Serve(ServedModel model) {
  generator_.Serve(std::move(model));
  rpc_->ReportServing();
}

bool Server::Drain() {
  draining_ = true;
  rpc_->ReportStopped();
  std::this_thread::sleep_for(options_.unready_time);
  rpc_->StartDraining();
  http_->StartDraining();
  return generator_.Drain(options_.drain_time);
}

HttpService Server::MakeHttpService() {
  HttpService service = openai::MakeService(generator_, *guard_, responses_);
  anthropic::AddRoutes(generator_, service);
  service.limits.max_age = options_.max_connection_age;
  if (guard_->tls_context()) service.tls_context = [this] { return guard_->tls_context(); };
  service.origins = options_.origins;
  if (options_.guard.needs_key()) service.origins.RelyOnKeys();
  service.on_unknown_route = [this] { metrics_.CountUnknownHttpPath(); };
  AddPageRoutes(service.routes);
  service.routes["/health"] = [this](std::string_view) -> HttpResponse {
    const absl::Status status = generator_.status();
    if (status.ok() && draining_) return {503, "the server is about to shut down\n"};
    if (status.ok()) return {200, "ready\n"};
    return {503, absl::StrCat(status.message(), "\n")};
  };
  service.routes["/live"] = [](std::string_view) { return HttpResponse{200, "live\n"}; };
  service.routes["/metrics"] = [this](std::string_view) {
    metrics_.RecordDroppedLogLines(DroppedLogLines());
    return HttpResponse{200, metrics_.Serialize(), Metrics::kContentType};
  };
  return service;
}

}  // namespace nibble
