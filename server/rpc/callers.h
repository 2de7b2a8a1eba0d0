#pragma once

#include <grpcpp/security/server_credentials.h>
#include <grpcpp/server_context.h>

#include <memory>

#include "server/guard/guard.h"

namespace nibble {

// The gRPC port's credentials, which reload whenever the guard's TLS files change.
std::shared_ptr<grpc::ServerCredentials> CredentialsOf(const Guard& guard);

// Fills in `caller` from the call's metadata and TLS session, and returns Guard::Check's result.
absl::Status Authenticate(const Guard& guard, const grpc::CallbackServerContext& context,
                          Caller& caller);

}  // namespace nibble
