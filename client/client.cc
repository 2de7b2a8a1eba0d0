#include "client/client.h"

#include <google/protobuf/empty.pb.h>
#include <google/protobuf/wrappers.pb.h>
#include <grpcpp/create_channel.h>
#include <grpcpp/generic/generic_stub.h>
#include <grpcpp/security/credentials.h>

#include <utility>

#include "absl/time/clock.h"
#include "base/status.h"
#include "nibble/v1/inference.grpc.pb.h"

namespace nibble {
namespace {

using Stub = v1::Inference::Stub;

std::shared_ptr<grpc::Channel> OpenChannel(const std::string& address,
                                           const ConnectOptions& options) {
  grpc::ChannelArguments arguments;
  // How large an answer may be is for the server to say.
  arguments.SetMaxReceiveMessageSize(-1);
  // Otherwise every channel to one address shares a connection, and its reconnection back-off.
  arguments.SetInt(GRPC_ARG_USE_LOCAL_SUBCHANNEL_POOL, 1);
  // A proxy that is set for downloads cannot reach a server on this host or this network.
  arguments.SetInt(GRPC_ARG_ENABLE_HTTP_PROXY, 0);
  const grpc::SslCredentialsOptions tls{options.authorities, options.private_key,
                                        options.certificate};
  return grpc::CreateCustomChannel(
      address, options.tls ? grpc::SslCredentials(tls) : grpc::InsecureChannelCredentials(),
      arguments);
}

// A call's context, with its options applied.
class CallContext : public grpc::ClientContext {
 public:
  CallContext(const CallOptions& options, const std::string& api_key)
      : on_stop_(options.stop, [this] { TryCancel(); }) {
    set_deadline(absl::ToChronoTime(absl::Now() + options.timeout));
    if (!api_key.empty()) AddMetadata("authorization", "Bearer " + api_key);
  }

 private:
  std::stop_callback<std::function<void()>> on_stop_;
};

absl::Status FromGrpc(const grpc::Status& status) {
  return {static_cast<absl::StatusCode>(status.error_code()), status.error_message()};
}

template <class Request, class Response>
absl::StatusOr<Response> Call(const std::shared_ptr<grpc::Channel>& channel,
                              const std::string& api_key,
                              grpc::Status (Stub::*method)(grpc::ClientContext*, const Request&,
                                                           Response*),
                              const Request& request, const CallOptions& options) {
  CallContext context(options, api_key);
  Stub stub(channel);
  Response response;
  RETURN_IF_ERROR(FromGrpc((stub.*method)(&context, request, &response)));
  return response;
}

}  // namespace

Client::Client(const std::string& address, const ConnectOptions& options)
    : Client(OpenChannel(address, options), options.api_key) {}

Client::Client(std::shared_ptr<grpc::Channel> channel, std::string api_key)
    : channel_(std::move(channel)), api_key_(std::move(api_key)) {}

absl::StatusOr<v1::GenerateResponse> Client::Generate(const v1::GenerateRequest& request,
                                                      const CallOptions& options) const {
  return Call(channel_, api_key_, &Stub::Generate, request, options);
}

absl::Status Client::GenerateStream(const v1::GenerateRequest& request,
                                    const DeltaHandler& on_delta,
                                    const CallOptions& options) const {
  CallContext context(options, api_key_);
  Stub stub(channel_);
  const auto stream = stub.GenerateStream(&context, request);
  bool cancelled = false;
  // gRPC gives the status only once the stream is read to its end, after a cancellation too.
  for (v1::GenerateResponse delta; stream->Read(&delta);) {
    if (!cancelled && !on_delta(delta)) {
      cancelled = true;
      context.TryCancel();
    }
  }
  const absl::Status status = FromGrpc(stream->Finish());
  return cancelled ? absl::CancelledError("the caller stopped reading") : status;
}

absl::StatusOr<v1::TokenizeResponse> Client::Tokenize(const v1::TokenizeRequest& request,
                                                      const CallOptions& options) const {
  return Call(channel_, api_key_, &Stub::Tokenize, request, options);
}

absl::StatusOr<v1::DetokenizeResponse> Client::Detokenize(const v1::DetokenizeRequest& request,
                                                          const CallOptions& options) const {
  return Call(channel_, api_key_, &Stub::Detokenize, request, options);
}

absl::StatusOr<v1::ModelInfo> Client::GetModelInfo(const CallOptions& options) const {
  return Call(channel_, api_key_, &Stub::GetModelInfo, v1::GetModelInfoRequest(), options);
}

absl::Status Client::CheckHealth(const CallOptions& options) const {
  // These two have the wire form of grpc.health.v1's messages. Compiling that .proto in would
  // clash with programs that link a copy of their own.
  using Request = google::protobuf::Empty;
  using Response = google::protobuf::Int32Value;
  constexpr int kServing = 1;

  CallContext context(options, api_key_);
  grpc::CompletionQueue queue;
  grpc::TemplatedGenericStub<Request, Response> stub(channel_);
  const auto call =
      stub.PrepareUnaryCall(&context, "/grpc.health.v1.Health/Check", Request(), &queue);
  Response response;
  grpc::Status status;
  call->StartCall();
  call->Finish(&response, &status, &status);
  void* tag = nullptr;
  bool ok = false;
  queue.Next(&tag, &ok);

  RETURN_IF_ERROR(FromGrpc(status));
  if (response.value() == kServing) return absl::OkStatus();
  return absl::UnavailableError("the server is up but not serving: it is loading or stopping");
}

}  // namespace nibble
