#include "server/rpc/messages.h"

#include <google/protobuf/descriptor.h>
#include <google/protobuf/message.h>
#include <google/protobuf/unknown_field_set.h>
#include <grpcpp/support/proto_buffer_reader.h>
#include <grpcpp/support/slice.h>

#include <string>
#include <vector>

#include "server/generation/limits.h"

namespace nibble {
namespace {

using google::protobuf::FieldDescriptor;
using google::protobuf::Message;

std::string TypeName(const Message& message) {
  return std::string(message.GetDescriptor()->full_name());
}

absl::Status CheckFieldsAreKnown(const Message& message) {
  const google::protobuf::Reflection& reflection = *message.GetReflection();
  if (const auto& unknown = reflection.GetUnknownFields(message); !unknown.empty()) {
    return absl::UnimplementedError(
        absl::StrCat("field number ", unknown.field(0).number(), " of ", TypeName(message),
                     " is unknown to this release; leave it unset, or upgrade the server"));
  }
  std::vector<const FieldDescriptor*> fields;
  reflection.ListFields(message, &fields);
  for (const FieldDescriptor* field : fields) {
    if (field->cpp_type() != FieldDescriptor::CPPTYPE_MESSAGE || field->is_map()) continue;
    if (!field->is_repeated()) {
      RETURN_IF_ERROR(CheckFieldsAreKnown(reflection.GetMessage(message, field)));
      continue;
    }
    for (int i = 0; i < reflection.FieldSize(message, field); ++i) {
      RETURN_IF_ERROR(CheckFieldsAreKnown(reflection.GetRepeatedMessage(message, field, i)));
    }
  }
  return absl::OkStatus();
}

void SetScore(TokenId token, float logprob, const ServedModel& model, v1::TokenLogprob& out) {
  out.set_token_id(token);
  out.set_logprob(logprob);
  out.set_piece(std::string(model.Piece(token)));
}

void AddScores(const std::vector<ScoredToken>& scores, const ServedModel& model,
               google::protobuf::RepeatedPtrField<v1::TokenLogprob>& out) {
  for (const ScoredToken& score : scores) {
    v1::TokenLogprob& entry = *out.Add();
    SetScore(score.token, score.logprob, model, entry);
    for (const TokenScore& other : score.top) {
      SetScore(other.token, other.logprob, model, *entry.add_top());
    }
  }
}

v1::FinishReason ToMessage(Completion::Reason reason) {
  if (reason == Completion::Reason::kEos) return v1::FINISH_REASON_EOS;
  return reason == Completion::Reason::kStop ? v1::FINISH_REASON_STOP : v1::FINISH_REASON_LENGTH;
}

void SetCompletion(const Completion& completion, v1::GenerateResponse& out) {
  out.set_finish_reason(ToMessage(completion.reason));
  out.set_seed(completion.seed);
  v1::Usage& usage = *out.mutable_usage();
  usage.set_prompt_tokens(completion.usage.prompt_tokens);
  usage.set_cached_tokens(completion.usage.cached_tokens);
  usage.set_generated_tokens(completion.usage.generated_tokens);
  v1::Timings& timings = *out.mutable_timings();
  timings.set_queue_seconds(completion.timings.queue_seconds);
  timings.set_first_token_seconds(completion.timings.first_token_seconds);
  timings.set_total_seconds(completion.timings.total_seconds);
}

}  // namespace

grpc::Status ToGrpc(const absl::Status& status) {
  return {static_cast<grpc::StatusCode>(status.code()), std::string(status.message())};
}

absl::Status Parse(const grpc::ByteBuffer& bytes, Message& message) {
  if (!bytes.Valid()) return Invalid("the call has no ", TypeName(message));
  grpc::ByteBuffer readable = bytes;  // Shares the bytes.
  grpc::ProtoBufferReader reader(&readable);
  if (!reader.status().ok() || !message.ParseFromZeroCopyStream(&reader)) {
    return Invalid("the request is not a ", TypeName(message),
                   ", or one of its strings is not UTF-8");
  }
  return CheckFieldsAreKnown(message);
}

grpc::ByteBuffer Serialize(const Message& message) {
  const grpc::Slice slice(message.SerializeAsString());
  return {&slice, 1};
}

absl::Status ChatIsNotBuilt() {
  return absl::UnimplementedError(
      "chat is not built in this release; apply the model's template yourself and send prompt, "
      "without the BOS token if the tokenizer adds one");
}

absl::Status CheckAnswerSize(size_t bytes, const char* advice) {
  if (bytes <= kMaxAnswerBytes) return absl::OkStatus();
  return absl::ResourceExhaustedError(absl::StrCat("an answer may have at most ", kMaxAnswerBytes,
                                                   " bytes, but this one reached ", bytes, "; ",
                                                   advice));
}

absl::StatusOr<GenerationRequest> FromMessage(const v1::GenerateRequest& message) {
  if (message.has_chat()) return ChatIsNotBuilt();
  GenerationRequest request;
  request.request_id = message.request_id();
  request.model = message.model();
  request.prompt = message.prompt();
  request.token_ids.assign(message.token_ids().begin(), message.token_ids().end());

  if (message.has_temperature()) request.temperature = message.temperature();
  if (message.has_top_k()) request.top_k = message.top_k();
  if (message.has_top_p()) request.top_p = message.top_p();
  if (message.has_min_p()) request.min_p = message.min_p();
  if (message.has_repetition_penalty()) request.repetition_penalty = message.repetition_penalty();
  if (message.has_presence_penalty()) request.presence_penalty = message.presence_penalty();
  if (message.has_frequency_penalty()) request.frequency_penalty = message.frequency_penalty();
  for (const auto& entry : message.logit_bias()) request.logit_bias[entry.first] = entry.second;
  if (message.has_seed()) request.seed = message.seed();

  if (message.has_max_tokens()) request.max_tokens = message.max_tokens();
  request.min_tokens = message.min_tokens();
  request.stop.assign(message.stop().begin(), message.stop().end());
  request.stop_token_ids.assign(message.stop_token_ids().begin(), message.stop_token_ids().end());
  request.ignore_eos = message.ignore_eos();

  request.logprobs = message.logprobs();
  request.prompt_logprobs = message.prompt_logprobs();
  request.top_logprobs = message.top_logprobs();
  request.cache_salt = message.cache_salt();
  request.priority = message.priority();
  return request;
}

v1::GenerateResponse ToMessage(const Delta& delta, const ServedModel& model) {
  v1::GenerateResponse message;
  message.set_text(delta.text);
  message.mutable_token_ids()->Add(delta.token_ids.begin(), delta.token_ids.end());
  AddScores(delta.logprobs, model, *message.mutable_logprobs());
  AddScores(delta.prompt_logprobs, model, *message.mutable_prompt_logprobs());
  if (delta.completion) SetCompletion(*delta.completion, message);
  return message;
}

v1::ModelInfo Describe(const ServedModel& model) {
  const BackendInfo& info = model.backend->info();
  const Capacity& capacity = model.backend->capacity();
  v1::ModelInfo message;
  message.set_name(model.names.front());
  message.set_architecture(info.architecture);
  message.set_device(info.device);
  for (const std::string& format : info.weight_formats) message.add_weight_formats(format);
  message.set_max_context(capacity.max_context);
  message.set_vocabulary_size(info.vocabulary_size);
  for (const TokenId token : model.EosTokens()) message.add_eos_token_ids(token);
  message.set_weight_bytes(info.weight_bytes);
  message.set_kv_cache_tokens(capacity.CacheTokens());
  return message;
}

}  // namespace nibble
