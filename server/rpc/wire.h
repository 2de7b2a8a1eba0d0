// Converts between gRPC's byte buffers and messages, and from absl::Status to grpc::Status.
#pragma once

#include <google/protobuf/message.h>
#include <grpcpp/support/byte_buffer.h>
#include <grpcpp/support/status.h>

#include <cstdint>
#include <functional>

#include "base/status.h"

namespace nibble {

// A long message is cut, since it travels in a header.
grpc::Status ToGrpc(const absl::Status& status);

// Returns INVALID_ARGUMENT if the bytes are not such a message or a list is too long,
// RESOURCE_EXHAUSTED if it passes kMaxBytesBesideImages, and UNIMPLEMENTED if it has a field, at
// any depth, that this release does not know.
//
// Before it builds a message of many list items it passes their estimated memory to `reserve`, if
// that is set, and returns its error.
using ReserveMemory = std::function<absl::Status(int64_t bytes)>;
absl::Status Parse(const grpc::ByteBuffer& bytes, google::protobuf::Message& message,
                   const ReserveMemory& reserve = nullptr);
grpc::ByteBuffer Serialize(const google::protobuf::Message& message);

// Returns RESOURCE_EXHAUSTED, ending in `advice`, if an answer of this size cannot be sent whole.
absl::Status CheckAnswerSize(size_t bytes, const char* advice);

}  // namespace nibble
