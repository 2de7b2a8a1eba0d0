#include "server/guard/api_keys.h"

#include <openssl/crypto.h>

#include <algorithm>
#include <map>
#include <string>
#include <utility>

#include "absl/strings/ascii.h"
#include "absl/strings/match.h"
#include "absl/strings/str_split.h"
#include "server/guard/digest.h"
#include "server/log/log.h"

namespace nibble {
namespace {

std::string Digest(absl::string_view key) { return HexDigest({key.data(), key.size()}); }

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
    keys.keys_.push_back({line, Digest(key)});
  }
  return keys;
}

ApiKeys ApiKeys::WithVariable(const ApiKeys& variable) const {
  ApiKeys all = *this;
  for (const AcceptedKey& key : variable.keys_) all.keys_.push_back({0, key.digest});
  return all;
}

ApiKeys ApiKeys::StillIn(std::string_view text) const {
  std::map<std::string, int> line_of_word;
  int line = 0;
  for (const absl::string_view words : absl::StrSplit(Text(text), '\n')) {
    ++line;
    for (const absl::string_view word :
         absl::StrSplit(words, absl::ByAnyChar(" \t\r"), absl::SkipEmpty())) {
      if (word.front() == '#') break;
      line_of_word[Digest(word)] = line;
    }
  }
  ApiKeys kept;
  for (const AcceptedKey& key : keys_) {
    const auto found = line_of_word.find(key.digest);
    if (found != line_of_word.end()) kept.keys_.push_back({found->second, key.digest});
  }
  return kept;
}

absl::StatusOr<AcceptedKey> ApiKeys::Find(std::string_view authorization) const {
  constexpr std::string_view kScheme = "Bearer ";
  if (!absl::StartsWithIgnoreCase(Text(authorization), Text(kScheme))) {
    return LoggableError(absl::StatusCode::kUnauthenticated, "this server needs an API key",
                         ": send the header 'authorization: Bearer KEY'");
  }
  std::string digest =
      Digest(absl::StripAsciiWhitespace(Text(authorization.substr(kScheme.size()))));
  int line = -1;
  for (const AcceptedKey& key : keys_) {
    const int matches = CRYPTO_memcmp(key.digest.data(), digest.data(), digest.size()) == 0;
    line = std::max(line, matches * (key.line + 1) - 1);
  }
  if (line >= 0) return AcceptedKey{line, std::move(digest)};
  return LoggableError(absl::StatusCode::kUnauthenticated,
                       "the API key is not one of this server's");
}

}  // namespace nibble
