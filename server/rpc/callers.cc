#include "server/rpc/callers.h"

#include <grpc/grpc_security_constants.h>
#include <grpcpp/security/auth_context.h>
#include <grpcpp/security/tls_certificate_provider.h>
#include <grpcpp/security/tls_credentials_options.h>

#include <string>

#include "absl/strings/str_replace.h"
#include "server/guard/digest.h"

namespace nibble {
namespace {

constexpr unsigned kRefreshSeconds = 1;

std::string Header(const grpc::CallbackServerContext& context, const char* name) {
  const auto found = context.client_metadata().find(name);
  if (found == context.client_metadata().end()) return "";
  return {found->second.data(), found->second.size()};
}

std::string Property(const grpc::AuthContext& security, const char* name) {
  const auto values = security.FindPropertyValues(name);
  return values.empty() ? "" : std::string(values[0].data(), values[0].size());
}

// Turns gRPC's name for a peer, such as ipv6:%5B::1%5D:80, into HOST:PORT.
std::string Address(const std::string& peer) {
  return absl::StrReplaceAll(peer.substr(peer.find(':') + 1), {{"%5B", "["}, {"%5D", "]"}});
}

}  // namespace

std::shared_ptr<grpc::ServerCredentials> CredentialsOf(const Guard& guard) {
  namespace tls = grpc::experimental;
  const Guard::TlsPaths paths = guard.tls_paths();
  if (paths.identity.empty()) return grpc::InsecureServerCredentials();
  tls::TlsServerCredentialsOptions options(std::make_shared<tls::FileWatcherCertificateProvider>(
      paths.identity, paths.identity, paths.client_authorities, kRefreshSeconds));
  options.watch_identity_key_cert_pairs();
  if (!paths.client_authorities.empty()) {
    options.watch_root_certs();
    options.set_cert_request_type(GRPC_SSL_REQUEST_AND_REQUIRE_CLIENT_CERTIFICATE_AND_VERIFY);
  }
  return tls::TlsServerCredentials(options);
}

absl::Status Authenticate(const Guard& guard, const grpc::CallbackServerContext& context,
                          Caller& caller) {
  caller = {.protocol = "grpc",
            .address = Address(context.peer()),
            .encrypted = guard.tls_context() != nullptr,
            .x_request_id = Header(context, "x-request-id"),
            .traceparent = Header(context, "traceparent")};
  if (const auto security = caller.encrypted ? context.auth_context() : nullptr) {
    const std::string pem = Property(*security, GRPC_X509_PEM_CERT_PROPERTY_NAME);
    if (!pem.empty()) {
      caller.certificate = {.common_name = Property(*security, GRPC_X509_CN_PROPERTY_NAME),
                            .digest = HexDigest(pem)};
    }
  }
  return guard.Check(caller, Header(context, "authorization"));
}

}  // namespace nibble
