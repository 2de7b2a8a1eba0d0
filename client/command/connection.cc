#include "client/command/connection.h"

#include <algorithm>
#include <cstdlib>
#include <filesystem>
#include <fstream>

#include "absl/strings/ascii.h"
#include "absl/strings/str_split.h"
#include "client/command/user_text.h"

namespace nibble {
namespace {

absl::StatusOr<std::string> Read(const char* option, const std::string& path) {
  if (path.empty()) return "";
  std::ifstream file(path);
  std::error_code ignored;
  if (!file || std::filesystem::is_directory(path, ignored)) {
    return Invalid(option, ": cannot read ", path);
  }
  return ReadPrompt(file);
}

absl::StatusOr<std::string> ReadKey(const std::string& path) {
  const char* variable = std::getenv("NIBBLE_API_KEY");
  std::string text = variable != nullptr ? variable : "";
  if (!path.empty()) {
    ASSIGN_OR_RETURN(text, Read("--api-key-file", path));
  }
  for (absl::string_view key : absl::StrSplit(text, '\n')) {
    key = absl::StripAsciiWhitespace(key);
    if (key.empty() || key.front() == '#') continue;
    if (std::ranges::all_of(key, absl::ascii_isgraph)) return std::string(key);
    return Invalid("the API key must be ASCII, without spaces");
  }
  if (path.empty()) return "";
  return Invalid("--api-key-file holds no key");
}

}  // namespace

absl::StatusOr<ConnectOptions> ReadConnectOptions(const ConnectionFlags& flags) {
  if (flags.tls_cert.empty() != flags.tls_key.empty()) {
    return Invalid("--tls-cert and --tls-key need each other");
  }
  ConnectOptions options{.tls = flags.uses_tls()};
  ASSIGN_OR_RETURN(options.api_key, ReadKey(flags.api_key_file));
  ASSIGN_OR_RETURN(options.authorities, Read("--tls-ca", flags.tls_ca));
  ASSIGN_OR_RETURN(options.certificate, Read("--tls-cert", flags.tls_cert));
  ASSIGN_OR_RETURN(options.private_key, Read("--tls-key", flags.tls_key));
  return options;
}

}  // namespace nibble
