#pragma once

#include <filesystem>
#include <map>
#include <memory>
#include <string>

#include "backend/checkpoint/template_files.h"
#include "backend/checkpoint/tokenizer_files.h"
#include "backend/checkpoint/weights.h"
#include "backend/checkpoint_source.h"
#include "backend/model/model_spec.h"
#include "base/json_file.h"

namespace nibble {

struct DrafterSpec;
class DrafterWeights;
struct ImageOptions;
struct TowerSource;

// A saved model, whatever its container. Its readers get documents with transformers' keys and
// tensors under transformers' names, so a container with other conventions, such as GGUF,
// translates its metadata here, and the model families and the tokenizer need not know.
//
// Each part is read when it is asked for, since a download fetches the small files before the
// weights. Every method is thread-safe, errors name the file, and results outlive the checkpoint.
//
// A LoRA adapter's folder is a checkpoint too, which has at most the parts that concern text.
class Checkpoint {
 public:
  virtual ~Checkpoint() = default;

  // The path that it was opened from, for messages.
  virtual std::string name() const = 0;

  // The architecture, as config.json has it. NOT_FOUND says what the checkpoint holds instead.
  virtual absl::StatusOr<JsonNode> Config() const = 0;
  // The sampling defaults, as generation_config.json has them. The node is absent if there are
  // none.
  virtual absl::StatusOr<JsonNode> GenerationDefaults() const = 0;

  // Refuses a quantization that is not supported, as far as that can be told without the weights.
  virtual absl::Status CheckQuantization() const = 0;
  // Checks the name, type and shape of every tensor against `model`, so that a faulty checkpoint
  // fails here, before anything is loaded. See Weights for `quantize`.
  virtual absl::StatusOr<std::unique_ptr<Weights>> OpenWeights(
      const ModelSpec& model, MatrixSource::Quantize quantize) const = 0;
  // The same for a drafter. NOT_FOUND means that a model's checkpoint has no MTP layer.
  virtual absl::StatusOr<std::unique_ptr<DrafterWeights>> OpenDrafterWeights(
      const DrafterSpec& drafter) const = 0;
  // The same for the vision tower that goes with `model`. NOT_FOUND means that it has none.
  // With `random` its weights are RandomTowerWeights.
  virtual absl::StatusOr<TowerSource> OpenTower(const ModelSpec& model, const ImageOptions& options,
                                                bool random) const = 0;

  // These two are NOT_FOUND if the checkpoint has no tokenizer, or no chat template.
  virtual absl::StatusOr<TokenizerFiles> TokenizerDocuments() const = 0;
  virtual absl::StatusOr<TemplateSources> Templates() const = 0;
  // The spellings of the special tokens, by the names that templates use, such as bos_token.
  virtual absl::StatusOr<std::map<std::string, std::string>> SpecialTokens() const = 0;
};

// Chooses the implementation for `source`. It reads nothing, so a fault shows when a part is asked
// for. With `headers_only` the weight files may lack their data, and the Weights then tell only
// formats and sizes.
std::unique_ptr<Checkpoint> OpenCheckpoint(const CheckpointSource& source,
                                           bool headers_only = false);

// Applies ReadModelSpec to the checkpoint's config.
absl::StatusOr<ModelSpec> LoadModelSpec(const Checkpoint& checkpoint);

// The checkpoint's weights, or else random ones. Those have their experts in MXFP4 if the config
// names that method, as gpt-oss's does.
absl::StatusOr<std::unique_ptr<Weights>> ChooseWeights(const Checkpoint& checkpoint,
                                                       const ModelSpec& model, bool random,
                                                       MatrixSource::Quantize quantize);

}  // namespace nibble
