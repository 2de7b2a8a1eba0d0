#include "backend/model/model_spec.h"

#include <array>

#include "backend/model/config.h"
#include "backend/model/families.h"
#include "base/json_file.h"

namespace nibble {
namespace {

struct Family {
  const char* model_type;
  absl::StatusOr<ModelSpec> (*read)(const JsonNode& config);
};

constexpr Family kFamilies[] = {
    {"llama", ReadLlama}, {"ministral", ReadMistral}, {"mistral", ReadMistral},
    {"qwen2", ReadQwen2}, {"qwen3", ReadQwen3},
};

std::array<const ProjectionSpec*, 7> Projections(const LayerSpec& layer) {
  const auto& [attention, feed_forward] = layer;
  return {&attention.query,   &attention.key,   &attention.value,  &attention.output,
          &feed_forward.gate, &feed_forward.up, &feed_forward.down};
}

}  // namespace

std::vector<MatrixSpec> ModelSpec::Matrices() const {
  std::vector<MatrixSpec> matrices = {embedding};
  for (const LayerSpec& layer : layers) {
    for (const ProjectionSpec* projection : Projections(layer)) {
      matrices.push_back(projection->weight);
    }
  }
  matrices.push_back(head);
  return matrices;
}

std::vector<VectorSpec> ModelSpec::Vectors() const {
  std::vector<VectorSpec> vectors;
  for (const LayerSpec& layer : layers) {
    vectors.push_back(layer.attention.norm.weight);
    if (layer.attention.query_norm) vectors.push_back(layer.attention.query_norm->weight);
    if (layer.attention.key_norm) vectors.push_back(layer.attention.key_norm->weight);
    vectors.push_back(layer.feed_forward.norm.weight);
    for (const ProjectionSpec* projection : Projections(layer)) {
      if (projection->bias) vectors.push_back(*projection->bias);
    }
  }
  vectors.push_back(final_norm.weight);
  return vectors;
}

absl::StatusOr<ModelSpec> LoadModelSpec(const std::filesystem::path& folder) {
  ASSIGN_OR_RETURN(const JsonNode config, ReadModelConfig(folder));
  ASSIGN_OR_RETURN(const std::string type, config["model_type"].Get<std::string>());
  std::string supported;
  for (const Family& family : kFamilies) {
    if (type == family.model_type) {
      ASSIGN_OR_RETURN(ModelSpec model, family.read(config));
      model.architecture = type;
      return model;
    }
    absl::StrAppend(&supported, supported.empty() ? "" : ", ", family.model_type);
  }
  return config["model_type"].Error(
      "is \"", type, "\", which is not supported; use a model of one of these types: ", supported);
}

}  // namespace nibble
