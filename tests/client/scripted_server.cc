#include "tests/client/scripted_server.h"

#include <grpcpp/health_check_service_interface.h>
#include <grpcpp/security/server_credentials.h>
#include <grpcpp/server.h>
#include <grpcpp/server_builder.h>

#include <mutex>

#include "absl/time/clock.h"
#include "base/check.h"
#include "nibble/v1/inference.grpc.pb.h"

namespace nibble::test {

class ScriptedServer::Service : public v1::Inference::Service {
 public:
  grpc::Status Generate(grpc::ServerContext* context, const v1::GenerateRequest* request,
                        v1::GenerateResponse* response) override {
    return Run(*request, [&](const v1::GenerateResponse& delta) {
      const std::string text = response->text() + delta.text();
      response->MergeFrom(delta);
      response->set_text(text);
      return !context->IsCancelled();
    });
  }

  grpc::Status GenerateStream(grpc::ServerContext*, const v1::GenerateRequest* request,
                              grpc::ServerWriter<v1::GenerateResponse>* writer) override {
    return Run(*request, [&](const v1::GenerateResponse& delta) { return writer->Write(delta); });
  }

  grpc::Status Tokenize(grpc::ServerContext*, const v1::TokenizeRequest* request,
                        v1::TokenizeResponse* response) override {
    *response->mutable_token_ids() = Delta(request->prompt()).token_ids();
    return grpc::Status::OK;
  }

  grpc::Status Detokenize(grpc::ServerContext*, const v1::DetokenizeRequest* request,
                          v1::DetokenizeResponse* response) override {
    response->set_text(std::string(request->token_ids().begin(), request->token_ids().end()));
    return grpc::Status::OK;
  }

  grpc::Status GetModelInfo(grpc::ServerContext*, const v1::GetModelInfoRequest*,
                            v1::ModelInfo* model) override {
    model->set_name("scripted");
    model->add_weight_formats("nf4");
    model->add_weight_formats("bf16");
    model->set_weight_bytes(5'000'000'000);
    model->set_vocabulary_size(256);
    model->set_max_context(1000);
    return grpc::Status::OK;
  }

  Script script;
  std::mutex mutex;
  std::vector<v1::GenerateRequest> requests;
  std::unique_ptr<grpc::Server> server;

 private:
  grpc::Status Run(const v1::GenerateRequest& request, const Send& send) {
    {
      const std::lock_guard lock(mutex);
      requests.push_back(request);
    }
    const absl::Status status = script(request, send);
    return {static_cast<grpc::StatusCode>(status.code()), std::string(status.message())};
  }
};

ScriptedServer::ScriptedServer(Script script) : service_(std::make_unique<Service>()) {
  service_->script = script ? std::move(script) : Says({});
  grpc::EnableDefaultHealthCheckService(true);
  int port = 0;
  service_->server = grpc::ServerBuilder()
                         .AddListeningPort("127.0.0.1:0", grpc::InsecureServerCredentials(), &port)
                         .RegisterService(service_.get())
                         .BuildAndStart();
  NIBBLE_CHECK(port != 0);
  address_ = "127.0.0.1:" + std::to_string(port);
}

ScriptedServer::~ScriptedServer() { service_->server->Shutdown(); }

std::vector<v1::GenerateRequest> ScriptedServer::requests() const {
  const std::lock_guard lock(service_->mutex);
  return service_->requests;
}

void ScriptedServer::SetServing(bool serving) {
  service_->server->GetHealthCheckService()->SetServingStatus(serving);
}

v1::GenerateResponse Delta(const std::string& text) {
  v1::GenerateResponse delta;
  delta.set_text(text);
  for (const unsigned char byte : text) delta.add_token_ids(byte);
  return delta;
}

ScriptedServer::Script Says(std::vector<std::string> texts, absl::Status status) {
  return [=](const v1::GenerateRequest&, const ScriptedServer::Send& send) {
    for (const std::string& text : texts) send(Delta(text));
    return status;
  };
}

absl::Status TalkForever(const v1::GenerateRequest&, const ScriptedServer::Send& send) {
  while (send(Delta("x"))) absl::SleepFor(absl::Milliseconds(1));
  return absl::CancelledError();
}

}  // namespace nibble::test
