// The calls Generate and GenerateStream. The arguments are gRPC's, and live until the call is done.
// Each reactor frees itself.
#pragma once

#include <grpcpp/server_context.h>
#include <grpcpp/support/byte_buffer.h>
#include <grpcpp/support/server_callback.h>

#include "server/generation/generator.h"
#include "server/guard/guard.h"

namespace nibble {

grpc::ServerUnaryReactor* StartGenerate(Generator& generator, const Guard& guard,
                                        grpc::CallbackServerContext& context,
                                        const grpc::ByteBuffer& request,
                                        grpc::ByteBuffer& response);

grpc::ServerWriteReactor<grpc::ByteBuffer>* StartGenerateStream(
    Generator& generator, const Guard& guard, grpc::CallbackServerContext& context,
    const grpc::ByteBuffer& request);

}  // namespace nibble
