#include "backend/model/config.h"

#include <cmath>
#include <system_error>

namespace nibble {
namespace {

constexpr char kGiveFolder[] = "give the folder that holds config.json and the safetensors files";

}  // namespace

absl::StatusOr<JsonNode> ReadModelConfig(const std::filesystem::path& folder) {
  if (std::error_code ignored; std::filesystem::is_regular_file(folder, ignored)) {
    if (folder.extension() == ".gguf") return Invalid(folder.string(), " ", kGgufAdvice);
    return Invalid(folder.string(), " is a file; ", kGiveFolder);
  }
  absl::StatusOr<JsonNode> config = JsonNode::Read(folder / "config.json");
  if (!absl::IsNotFound(config.status())) return config;
  ASSIGN_OR_RETURN(const std::vector<std::string> names, ListFolder(folder));
  std::string advice = kGiveFolder;
  for (const std::string& name : names) {
    if (name.ends_with(".gguf")) {
      advice = name + " " + kGgufAdvice;
    } else if (name == "adapter_config.json") {
      advice = "it holds an adapter, which cannot be another adapter's base";
    }
  }
  return absl::NotFoundError(absl::StrCat(folder.string(), " has no config.json: ", advice));
}

absl::StatusOr<std::vector<std::string>> ListFolder(const std::filesystem::path& folder) {
  std::vector<std::string> names;
  std::error_code error, ignored;
  for (std::filesystem::directory_iterator entry(folder, error), end; !error && entry != end;
       entry.increment(error)) {
    if (entry->exists(ignored)) names.push_back(entry->path().filename());
  }
  if (error) return Invalid("cannot read the folder ", folder.string(), ": ", error.message());
  return names;
}

absl::StatusOr<int> ReadCount(const JsonNode& node, std::optional<int> fallback, int limit) {
  ASSIGN_OR_RETURN(const int count, fallback ? node.GetOr(*fallback) : node.Get<int>());
  if (count < 1 || count > limit)
    return node.Error("must be from 1 to ", limit, ", but is ", count);
  return count;
}

absl::StatusOr<double> ReadPositive(const JsonNode& node, std::optional<double> fallback) {
  ASSIGN_OR_RETURN(const double value, fallback ? node.GetOr(*fallback) : node.Get<double>());
  if (!std::isfinite(value) || value <= 0) {
    return node.Error("must be finite and above 0, but is ", value);
  }
  return value;
}

absl::StatusOr<float> ReadScale(const JsonNode& node, double fallback) {
  ASSIGN_OR_RETURN(const double value, node.GetOr(fallback));
  if (!(value >= 1e-9 && value <= 1e9)) {
    return node.Error("must be from 1e-9 to 1e9, but is ", value);
  }
  return static_cast<float>(value);
}

}  // namespace nibble
