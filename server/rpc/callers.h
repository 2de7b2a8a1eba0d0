#pragma once

#include <grpcpp/security/server_credentials.h>
#include <grpcpp/server_context.h>

#include <memory>

#include "server/guard/guard.h"

namespace nibble {

// The port's credentials, which follow the guard's files.
std::shared_ptr<grpc::ServerCredentials> CredentialsOf(const Guard& guard);

// Fills in `caller`, and gives the guard's verdict.
absl::Status Identify(const Guard& guard, const grpc::CallbackServerContext& context,
                      Caller& caller);

}  // namespace nibble
