#pragma once

#include <utility>

#include "backend/checkpoint/checkpoint.h"

namespace nibble {

// A GGUF file, or any shard of a split one. Only an mmproj file is read beside it.
class GgufCheckpoint final : public Checkpoint {
 public:
  explicit GgufCheckpoint(CheckpointSource source, bool headers_only = false)
      : source_(std::move(source)), headers_only_(headers_only) {}

  std::string name() const override { return source_.path.string(); }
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
  CheckpointSource source_;
  bool headers_only_;
};

}  // namespace nibble
