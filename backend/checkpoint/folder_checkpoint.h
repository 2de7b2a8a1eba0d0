#pragma once

#include <filesystem>
#include <string>
#include <utility>
#include <vector>

#include "backend/checkpoint/checkpoint.h"
#include "backend/checkpoint/quantization_config.h"

namespace nibble {

// An image processor's settings are under image_processor in the first, or else are all of the
// second.
inline constexpr char kProcessorFile[] = "processor_config.json";
inline constexpr char kImageProcessorFile[] = "preprocessor_config.json";

// A folder as transformers or mlx-lm saves it: JSON files beside safetensors files.
class FolderCheckpoint final : public Checkpoint {
 public:
  explicit FolderCheckpoint(std::filesystem::path folder, bool headers_only = false,
                            std::string config_overrides = "")
      : folder_(std::move(folder)),
        headers_only_(headers_only),
        config_overrides_(std::move(config_overrides)) {}

  std::string name() const override { return folder_.string(); }
  absl::StatusOr<JsonNode> Config() const override;
  absl::StatusOr<JsonNode> GenerationDefaults() const override;
  absl::Status CheckQuantization() const override;
  absl::StatusOr<std::unique_ptr<Weights>> OpenWeights(
      const ModelSpec& model, MatrixSource::Quantize quantize) const override;
  absl::StatusOr<std::unique_ptr<DrafterWeights>> OpenDrafterWeights(
      const DrafterSpec& drafter) const override;
  absl::StatusOr<TowerSource> OpenTower(const ModelSpec& model, const ImageOptions& options,
                                        bool random) const override;
  absl::StatusOr<TokenizerFiles> TokenizerDocuments() const override;
  absl::StatusOr<TemplateSources> Templates() const override;
  absl::StatusOr<std::map<std::string, std::string>> SpecialTokens() const override;

 private:
  absl::StatusOr<Conventions> LoadConventions() const;

  std::filesystem::path folder_;
  bool headers_only_;
  std::string config_overrides_;
};

// The names of the entries of `folder`, without dangling links.
absl::StatusOr<std::vector<std::string>> ListFolder(const std::filesystem::path& folder);

}  // namespace nibble
