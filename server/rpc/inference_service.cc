#include "server/rpc/inference_service.h"

#include <optional>
#include <utility>

#include "nibble/v1/inference.grpc.pb.h"
#include "server/rpc/callers.h"
#include "server/rpc/generate_call.h"
#include "server/rpc/messages.h"
#include "server/rpc/read_deadline.h"
#include "server/rpc/wire.h"

namespace nibble {
namespace {

using grpc::ByteBuffer;
using grpc::CallbackServerContext;
using grpc::ServerUnaryReactor;

absl::StatusOr<ByteBuffer> SerializeIfItFits(const google::protobuf::Message& answer) {
  RETURN_IF_ERROR(CheckAnswerSize(answer.ByteSizeLong(), "send the request in parts"));
  return Serialize(answer);
}

absl::StatusOr<std::vector<TokenId>> TokensOf(const v1::TokenizeRequest& request,
                                              const ServedModel& model) {
  if (!request.has_chat()) return model.Tokenize(request.prompt());
  if (!request.prompt().empty()) {
    return Invalid("exactly one of prompt and chat must be given, but both are");
  }
  ASSIGN_OR_RETURN(const Conversation chat, FromMessage(request.chat()));
  return model.Tokenize(chat);
}

absl::StatusOr<ByteBuffer> HandleTokenize(const ByteBuffer& bytes, const ServedModel& model) {
  v1::TokenizeRequest request;
  RETURN_IF_ERROR(Parse(bytes, request));
  ASSIGN_OR_RETURN(const auto named, model.Find(request.model()));
  ASSIGN_OR_RETURN(const std::vector<TokenId> tokens, TokensOf(request, *named));
  v1::TokenizeResponse response;
  response.mutable_token_ids()->Add(tokens.begin(), tokens.end());
  return SerializeIfItFits(response);
}

absl::StatusOr<ByteBuffer> HandleDetokenize(const ByteBuffer& bytes, const ServedModel& model) {
  v1::DetokenizeRequest request;
  RETURN_IF_ERROR(Parse(bytes, request));
  v1::DetokenizeResponse response;
  const std::span tokens(request.token_ids().data(), request.token_ids().size());
  ASSIGN_OR_RETURN(const auto named, model.Find(request.model()));
  ASSIGN_OR_RETURN(*response.mutable_text(), named->Detokenize(tokens));
  return SerializeIfItFits(response);
}

absl::StatusOr<ByteBuffer> HandleModelInfo(const ByteBuffer& bytes, const ServedModel& model) {
  v1::GetModelInfoRequest request;
  RETURN_IF_ERROR(Parse(bytes, request));
  return Serialize(Describe(model));
}

using Handler = absl::StatusOr<ByteBuffer> (*)(const ByteBuffer&, const ServedModel&);

absl::Status Respond(Handler handler, const absl::StatusOr<const ServedModel*>& model,
                     const ByteBuffer& request, ByteBuffer& response) {
  RETURN_IF_ERROR(model.status());
  ASSIGN_OR_RETURN(response, handler(request, **model));
  return absl::OkStatus();
}

// A call of Tokenize or Detokenize, whose answer counts against the budget until it has been sent.
// It frees itself.
class TextCall final : public ServerUnaryReactor {
 public:
  TextCall(Generator& generator, CallbackServerContext& context, ByteBuffer& response)
      : context_(context),
        response_(response),
        read_timeout_(generator.limits().stall_timeout),
        charge_(generator.answer_budget()) {}

  void Run(Handler handler, const absl::StatusOr<const ServedModel*>& model,
           const ByteBuffer& request) {
    if (context_.IsCancelled()) return Finish(grpc::Status::CANCELLED);
    absl::Status status = Respond(handler, model, request, response_);
    if (status.ok()) status = charge_.TrySet(static_cast<int64_t>(response_.Length()));
    if (status.ok()) {
      read_deadline_.emplace(context_, read_timeout_);
    } else {
      response_.Clear();
    }
    Finish(ToGrpc(status));
  }

  void OnDone() override { delete this; }

 private:
  CallbackServerContext& context_;
  ByteBuffer& response_;
  const std::chrono::milliseconds read_timeout_;
  AnswerBudget::Charge charge_;
  std::optional<ReadDeadline> read_deadline_;
};

// The methods take bytes. gRPC's own parsing answers a malformed message, or a string that is not
// UTF-8, with an UNIMPLEMENTED that gives no reason and that we could not count.
using RawService = v1::Inference::WithRawCallbackMethod_Generate<
    v1::Inference::WithRawCallbackMethod_GenerateStream<
        v1::Inference::WithRawCallbackMethod_Tokenize<
            v1::Inference::WithRawCallbackMethod_Detokenize<
                v1::Inference::WithRawCallbackMethod_GetModelInfo<v1::Inference::Service>>>>>;

class InferenceService final : public RawService {
 public:
  InferenceService(Generator& generator, const Guard& guard)
      : generator_(generator), guard_(guard) {}

  ServerUnaryReactor* Generate(CallbackServerContext* context, const ByteBuffer* request,
                               ByteBuffer* response) override {
    return StartGenerate(generator_, guard_, *context, *request, *response);
  }

  grpc::ServerWriteReactor<ByteBuffer>* GenerateStream(CallbackServerContext* context,
                                                       const ByteBuffer* request) override {
    return StartGenerateStream(generator_, guard_, *context, *request);
  }

  ServerUnaryReactor* Tokenize(CallbackServerContext* context, const ByteBuffer* request,
                               ByteBuffer* response) override {
    return RespondFromPool(HandleTokenize, context, request, response);
  }

  ServerUnaryReactor* Detokenize(CallbackServerContext* context, const ByteBuffer* request,
                                 ByteBuffer* response) override {
    return RespondFromPool(HandleDetokenize, context, request, response);
  }

  ServerUnaryReactor* GetModelInfo(CallbackServerContext* context, const ByteBuffer* request,
                                   ByteBuffer* response) override {
    ServerUnaryReactor* reactor = context->DefaultReactor();
    if (FinishIfUnauthenticated(*context, *reactor)) return reactor;
    reactor->Finish(ToGrpc(Respond(HandleModelInfo, generator_.model(), *request, *response)));
    return reactor;
  }

 private:
  bool FinishIfUnauthenticated(const CallbackServerContext& context,
                               ServerUnaryReactor& reactor) const {
    Caller caller;
    const absl::Status verdict = Authenticate(guard_, context, caller);
    if (!verdict.ok()) reactor.Finish(ToGrpc(verdict));
    return !verdict.ok();
  }

  ServerUnaryReactor* RespondFromPool(Handler handler, CallbackServerContext* context,
                                      const ByteBuffer* request, ByteBuffer* response) {
    auto* reactor = new TextCall(generator_, *context, *response);
    if (FinishIfUnauthenticated(*context, *reactor)) return reactor;
    const absl::Status queued =
        generator_.PostTextTask(static_cast<int64_t>(request->Length()),
                                [=](const absl::StatusOr<const ServedModel*>& model) {
                                  reactor->Run(handler, model, *request);
                                });
    if (!queued.ok()) reactor->Finish(ToGrpc(queued));
    return reactor;
  }

  Generator& generator_;
  const Guard& guard_;
};

}  // namespace

std::unique_ptr<grpc::Service> MakeInferenceService(Generator& generator, const Guard& guard) {
  return std::make_unique<InferenceService>(generator, guard);
}

}  // namespace nibble
