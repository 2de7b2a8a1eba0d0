#include "backend/checkpoint/checkpoint.h"

namespace nibble {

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
