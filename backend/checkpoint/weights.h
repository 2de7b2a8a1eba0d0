// Where a model's tensors come from: safetensors files, or a random generator.
#pragma once

#include <memory>
#include <vector>

#include "backend/model/model_spec.h"
#include "base/status.h"
#include "kernels/spec/experts.h"
#include "kernels/spec/weights.h"

namespace nibble {

// The `quantize` that it was made with applies to the dense matrices whose columns are a multiple
// of 64, experts included. kAffine4 packs all but routers and single rows, and the others also
// leave the embeddings and the head alone.
//
// Every method is safe to call from several threads. Errors name the file and the tensor.
class Weights {
 public:
  virtual ~Weights() = default;

  // A validated source of the spec's shape, with --quantize applied. It reads only headers and
  // small tables, so asking for every matrix to add up sizes before loading any is cheap. The views
  // live as long as this object.
  virtual absl::StatusOr<MatrixSource> Matrix(const MatrixSpec& spec) const = 0;
  // The same for one of the model's banks, however the checkpoint lays its experts out. Their
  // formats may differ. Release each of its matrices once it is loaded.
  virtual absl::StatusOr<BankSource> Bank(const BankSpec& spec) const = 0;
  // Returns the vector as floats, with the spec's offset and factor applied.
  virtual absl::StatusOr<std::vector<float>> Vector(const VectorSpec& spec) const = 0;
  // The scales for an FP8 cache of a layer that has its own, as CacheAppendBuffers::scales. It is
  // empty if the checkpoint has none for that format. Nothing else checks those tensors.
  virtual absl::StatusOr<std::vector<float>> CacheScales(
      const AttentionLayerSpec& /*layer*/) const {
    return std::vector<float>();
  }

  // Gives back the memory that reading `source` made resident. Its views stay valid.
  virtual void Release(const MatrixSource& source) const = 0;

  // Fails if a file was truncated or rewritten since it was opened, in which case the views may
  // have held zeros or another model's bytes. Call it once the weights are loaded.
  virtual absl::Status CheckUnchanged() const { return absl::OkStatus(); }

  // If true, load the embedding and use it as the head too. It is false for a tied model that
  // stores a head of its own.
  virtual bool head_is_embedding() const = 0;
};

// Weights for benchmarks, the same in every run. Embeddings dominate the residual stream.
std::unique_ptr<Weights> RandomWeights(const ModelSpec& model, MatrixSource::Quantize quantize,
                                       bool mxfp4_experts = false);

}  // namespace nibble
