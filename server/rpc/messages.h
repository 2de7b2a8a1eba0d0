// Between the wire's messages and the protocol-neutral types.
#pragma once

#include <grpcpp/support/byte_buffer.h>
#include <grpcpp/support/status.h>

#include "base/status.h"
#include "nibble/v1/inference.pb.h"
#include "server/generation/answer.h"
#include "server/generation/request.h"
#include "server/generation/served_model.h"

namespace nibble {

grpc::Status ToGrpc(const absl::Status& status);

// INVALID_ARGUMENT if the bytes are no such message, and UNIMPLEMENTED if it has a field, at any
// depth, that this release does not know.
absl::Status Parse(const grpc::ByteBuffer& bytes, google::protobuf::Message& message);
grpc::ByteBuffer Serialize(const google::protobuf::Message& message);

// UNIMPLEMENTED, for a request that holds a conversation.
absl::Status ChatIsNotBuilt();
// RESOURCE_EXHAUSTED, ending in `advice`, if an answer of this size cannot be sent whole.
absl::Status CheckAnswerSize(size_t bytes, const char* advice);

absl::StatusOr<GenerationRequest> FromMessage(const v1::GenerateRequest& message);
v1::GenerateResponse ToMessage(const Delta& delta, const ServedModel& model);
v1::ModelInfo Describe(const ServedModel& model);

}  // namespace nibble
