#include "server/guard/api_keys.h"

#include <openssl/crypto.h>
#include <openssl/sha.h>

#include <algorithm>

#include "absl/strings/ascii.h"
#include "absl/strings/match.h"
#include "absl/strings/str_split.h"

namespace nibble {
namespace {

std::array<unsigned char, SHA256_DIGEST_LENGTH> Digest(absl::string_view key) {
  std::array<unsigned char, SHA256_DIGEST_LENGTH> digest;
  SHA256(reinterpret_cast<const unsigned char*>(key.data()), key.size(), digest.data());
  return digest;
}

}  // namespace

absl::StatusOr<ApiKeys> ApiKeys::Parse(std::string_view text) {
  ApiKeys keys;
  int line = 0;
  for (absl::string_view key : absl::StrSplit(Text(text), '\n')) {
    ++line;
    key = absl::StripAsciiWhitespace(key);
    if (key.empty() || key.front() == '#') continue;
    if (!std::ranges::all_of(key, absl::ascii_isgraph)) {
      return Invalid("line ", line, " must be one key, in ASCII and without spaces");
    }
    keys.keys_.push_back({Digest(key), line});
  }
  return keys;
}

absl::StatusOr<int> ApiKeys::Find(std::string_view authorization) const {
  constexpr std::string_view kScheme = "Bearer ";
  if (!absl::StartsWithIgnoreCase(Text(authorization), Text(kScheme))) {
    return absl::UnauthenticatedError(
        "this server needs an API key: send the header 'authorization: Bearer KEY'");
  }
  const auto digest =
      Digest(absl::StripAsciiWhitespace(Text(authorization.substr(kScheme.size()))));
  int line = 0;
  for (const Key& key : keys_) {
    const int matches = CRYPTO_memcmp(key.digest.data(), digest.data(), digest.size()) == 0;
    line = std::max(line, matches * key.line);
  }
  if (line > 0) return line;
  return absl::UnauthenticatedError("the API key is not one of this server's");
}

}  // namespace nibble
