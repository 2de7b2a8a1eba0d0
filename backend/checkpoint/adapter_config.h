// PEFT's adapter_config.json.
#pragma once

#include <filesystem>
#include <memory>
#include <span>
#include <string>

#include "base/json_file.h"

namespace nibble {

inline constexpr char kAdapterConfigFile[] = "adapter_config.json";
inline constexpr char kAdapterWeightsFile[] = "adapter_model.safetensors";
// The end of an error message that names an unsupported feature of an adapter.
inline constexpr char kMergeInstead[] =
    ", which is not supported; merge the adapter into a 16-bit copy of its base (PEFT's "
    "merge_and_unload), and serve that with --quantize";

// Whether a folder or a repository with these files has an adapter, and no whole model beside it.
bool HoldsOnlyAnAdapter(std::span<const std::string> files);
// Fails, with advice, unless an adapter's two files are among these.
absl::Status CheckAdapterFiles(std::span<const std::string> files);

class AdapterConfig {
 public:
  // Refuses by name whatever is not plain LoRA.
  static absl::StatusOr<AdapterConfig> Parse(std::string_view text, const std::string& source);
  static absl::StatusOr<AdapterConfig> Load(const std::filesystem::path& folder);

  // The base model that the adapter names: a folder, or a Hub id with its revision.
  absl::StatusOr<std::string> Base() const;

  struct Module {
    int rank;
    float scale;
  };
  // `name` is the module's path in the model that PEFT adapted.
  Module Of(const std::string& name) const;

 private:
  struct Patterns;

  JsonNode file_;
  std::shared_ptr<const Patterns> ranks_, alphas_;
  bool rank_stabilized_ = false;
};

}  // namespace nibble
