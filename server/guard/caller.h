#pragma once

#include <optional>
#include <string>

namespace nibble {

struct ClientCertificate {
  std::string common_name;
  std::string digest;  // Of its PEM text.
};

struct AcceptedKey {
  int line = 0;  // Its line in --api-key-file, from 1, or 0 for a key of NIBBLE_API_KEY.
  std::string digest;
};

// Who sent a request, as far as its transport can tell. All but the digests may be logged.
struct Caller {
  // A name for the caller's key and certificate together. It is the same on both ports and across
  // reloads of the keys, and holds no newline.
  std::string Identity() const {
    return (key ? key->digest : "") + "/" + (certificate ? certificate->digest : "");
  }

  const char* protocol = "none";
  std::string address;
  bool encrypted = false;
  std::optional<ClientCertificate> certificate;  // Set only if it was verified.
  std::optional<AcceptedKey> key;
  std::string x_request_id;
  std::string traceparent;
};

}  // namespace nibble
