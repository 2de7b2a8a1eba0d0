#include "server/hub/settings.h"

#include <algorithm>
#include <cmath>
#include <cstdlib>
#include <initializer_list>

#include "absl/strings/ascii.h"
#include "absl/strings/numbers.h"
#include "base/json_file.h"

namespace nibble {
namespace {

namespace fs = std::filesystem;

// The first of these variables that is set and not empty.
std::string Variable(std::initializer_list<const char*> names) {
  for (const char* name : names) {
    const char* value = std::getenv(name);
    if (value != nullptr && *value != '\0') return value;
  }
  return "";
}

bool IsOn(const char* name) {
  const std::string value = absl::AsciiStrToUpper(absl::StripAsciiWhitespace(Variable({name})));
  return value == "1" || value == "ON" || value == "YES" || value == "TRUE";
}

fs::path Under(const fs::path& folder, const fs::path& name) {
  return folder.empty() ? folder : folder / name;
}

// A leading ~ arrives unexpanded from Compose files and service units.
fs::path PathOr(std::initializer_list<const char*> names, const fs::path& fallback) {
  const std::string value = Variable(names);
  if (value.empty()) return fallback;
  return value.starts_with("~/") ? Under(Variable({"HOME"}), value.substr(2)) : fs::path(value);
}

std::chrono::seconds SecondsOr(const char* name, std::chrono::seconds fallback) {
  constexpr double kDay = 24 * 3600;  // libcurl refuses very large timeouts.
  double seconds = 0;
  if (!absl::SimpleAtod(Variable({name}), &seconds) || !(seconds > 0)) return fallback;
  return std::chrono::seconds(std::lround(std::clamp(seconds, 1.0, kDay)));
}

void ReadToken(const fs::path& home, HubSettings& settings) {
  if (IsOn("HF_HUB_DISABLE_IMPLICIT_TOKEN")) return;
  for (const char* name : {"HF_TOKEN", "HUGGING_FACE_HUB_TOKEN"}) {
    if (!settings.token.empty()) break;
    settings.token = Variable({name});
    settings.token_source = name;
  }
  if (settings.token.empty()) {
    const fs::path file = PathOr({"HF_TOKEN_PATH"}, Under(home, "token"));
    settings.token = ReadWholeFile(file).value_or("");
    settings.token_source = "the file " + file.string();
  }
  // A token is printable ASCII. Line ends and byte-order marks come from how it was saved.
  std::erase_if(settings.token, [](char byte) { return !absl::ascii_isgraph(byte); });
}

}  // namespace

HubSettings HubSettings::FromEnvironment() {
  const fs::path caches = PathOr({"XDG_CACHE_HOME"}, Under(Variable({"HOME"}), ".cache"));
  const fs::path home = PathOr({"HF_HOME"}, Under(caches, "huggingface"));

  HubSettings settings;
  settings.cache = PathOr({"HF_HUB_CACHE", "HUGGINGFACE_HUB_CACHE"}, Under(home, "hub"));
  std::string endpoint = Variable({"HF_ENDPOINT"});
  while (endpoint.ends_with('/')) endpoint.pop_back();
  if (!endpoint.empty()) settings.endpoint = endpoint;
  ReadToken(home, settings);
  settings.offline = IsOn("HF_HUB_OFFLINE") || IsOn("TRANSFORMERS_OFFLINE");
  settings.ca_file = Variable({"SSL_CERT_FILE", "REQUESTS_CA_BUNDLE", "CURL_CA_BUNDLE"});
  settings.metadata_timeout = SecondsOr("HF_HUB_ETAG_TIMEOUT", settings.metadata_timeout);
  settings.download_timeout = SecondsOr("HF_HUB_DOWNLOAD_TIMEOUT", settings.download_timeout);
  return settings;
}

}  // namespace nibble
