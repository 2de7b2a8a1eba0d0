#pragma once

#include <openssl/types.h>

#include <atomic>
#include <memory>
#include <string>
#include <string_view>

#include "base/status.h"
#include "server/guard/caller.h"

namespace nibble {

struct GuardOptions {
  // The files of the flags of the same names. Each may be empty.
  std::string api_key_file;
  std::string tls_cert, tls_key, tls_client_ca;
  // The value of NIBBLE_API_KEY. It is accepted beside the keys of the file.
  std::string api_key;
  // Setting this flag has the guard read and apply its files within half a second, changed or not.
  std::shared_ptr<std::atomic<bool>> reload_request = std::make_shared<std::atomic<bool>>(false);

  bool needs_key() const { return !api_key_file.empty() || !api_key.empty(); }
  bool authenticates() const { return needs_key() || !tls_client_ca.empty(); }
};

// Decides who may call, for both ports. It follows changes to its files, and keeps the settings
// that it has when the new ones cannot be used. Thread-safe.
class Guard {
 public:
  // Files that always hold the TLS settings in force, for gRPC, which can only watch files.
  struct TlsPaths {
    std::string identity;            // The key and its certificates.
    std::string client_authorities;  // Empty if clients need no certificate.
  };

  static absl::StatusOr<std::unique_ptr<Guard>> Open(const GuardOptions& options);
  virtual ~Guard() = default;

  // Returns UNAUTHENTICATED unless the caller has every credential that the options ask for. It
  // sets `caller.key`.
  virtual absl::Status Check(Caller& caller, std::string_view authorization) const = 0;

  // Without TLS, the context is null and the paths are empty.
  virtual std::shared_ptr<SSL_CTX> tls_context() const = 0;
  virtual TlsPaths tls_paths() const = 0;
};

}  // namespace nibble
