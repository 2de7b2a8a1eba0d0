#include "server/app/variables.h"

#include <unistd.h>

#include <map>
#include <string_view>
#include <utility>

#include "absl/strings/ascii.h"
#include "absl/strings/match.h"
#include "absl/strings/str_split.h"
#include "server/log/log.h"

namespace nibble {
namespace {

constexpr char kApiKey[] = "NIBBLE_API_KEY";
constexpr char kClientAddress[] = "NIBBLE_ADDRESS";

std::map<std::string, std::string> NibbleVariables() {
  std::map<std::string, std::string> variables;
  for (char** entry = environ; *entry != nullptr; ++entry) {
    if (!absl::StartsWith(*entry, "NIBBLE_")) continue;
    std::pair<std::string, std::string> variable = absl::StrSplit(*entry, absl::MaxSplits('=', 1));
    variables.insert(std::move(variable));
  }
  return variables;
}

// Whether Kubernetes set the variable for a Service whose name starts with "nibble". It sets
// NAME_SERVICE_HOST, NAME_SERVICE_PORT[_*], NAME_PORT=tcp://... and NAME_PORT_8000_TCP[_*].
bool IsServiceLink(std::string_view name, std::string_view value) {
  const size_t port = name.rfind("_PORT_");
  const bool numbered = port != name.npos && port + 6 < name.size() &&
                        absl::ascii_isdigit(static_cast<unsigned char>(name[port + 6]));
  return numbered || name.ends_with("_SERVICE_HOST") || name.find("_SERVICE_PORT") != name.npos ||
         (name.ends_with("_PORT") && value.find("://") != value.npos);
}

// Whether the variable stands for a protection that the server does not have from elsewhere. Keys
// and client certificates do not stand in for each other, since a caller needs both if both are
// set.
bool NamesMissingProtection(std::string_view name, const GuardOptions& guard) {
  if (name == kApiKey || name == "NIBBLE_API_KEY_FILE") return !guard.needs_key();
  if (name == "NIBBLE_TLS_CLIENT_CA") return guard.tls_client_ca.empty();
  return (name == "NIBBLE_TLS_CERT" || name == "NIBBLE_TLS_KEY") && guard.tls_cert.empty();
}

}  // namespace

absl::StatusOr<std::vector<std::string>> ReadVariables(const std::set<std::string>& flag_variables,
                                                       ServerOptions& options) {
  const std::map<std::string, std::string> variables = NibbleVariables();
  if (variables.contains(kApiKey)) options.guard.api_key = variables.at(kApiKey);

  std::vector<std::string> warnings;
  for (const auto& [name, value] : variables) {
    if (value.empty() && NamesMissingProtection(name, options.guard)) {
      if (!options.grpc.IsLoopback() || !options.http.IsLoopback()) {
        return Invalid(name, " is empty, and a port listens beyond loopback; give the variable a ",
                       "value, or unset it to serve without");
      }
      warnings.push_back(name + " is empty, and so counts as unset");
    }
    if (!flag_variables.contains(name) && name != kApiKey && name != kClientAddress &&
        !IsServiceLink(name, value)) {
      warnings.push_back("Ignoring the unknown variable " + Quoted(name) + "; see --help");
    }
  }
  return warnings;
}

}  // namespace nibble
