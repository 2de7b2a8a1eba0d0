#include "backend/checkpoint/checkpoint.h"

#include "backend/checkpoint/drafter_weights.h"

namespace nibble {

absl::StatusOr<std::unique_ptr<DrafterWeights>> Checkpoint::OpenDrafterWeights(
    const DrafterSpec& /*drafter*/) const {
  return absl::NotFoundError(absl::StrCat(name(), " holds no drafter"));
}

absl::StatusOr<ModelSpec> LoadModelSpec(const Checkpoint& checkpoint) {
  ASSIGN_OR_RETURN(const JsonNode config, checkpoint.Config());
  return ReadModelSpec(config);
}

absl::StatusOr<std::unique_ptr<Weights>> ChooseWeights(const Checkpoint& checkpoint,
                                                       const ModelSpec& model, bool random,
                                                       MatrixSource::Quantize quantize) {
  if (!random) return checkpoint.OpenWeights(model, quantize);
  ASSIGN_OR_RETURN(const JsonNode config, checkpoint.Config());
  const JsonNode method = config["quantization_config"]["quant_method"];
  return RandomWeights(model, quantize, method.Get<std::string>().value_or("") == "mxfp4");
}

}  // namespace nibble
