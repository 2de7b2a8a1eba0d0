#pragma once

#include <memory>
#include <vector>

#include "backend/backend.h"
#include "backend/checkpoint/weights.h"
#include "backend/runtime/blocks/adapter_memory.h"
#include "backend/runtime/blocks/block.h"

namespace nibble {

// A model on a device.
struct Model {
  ModelSpec spec;
  AdapterMemory adapters;
  Blocks blocks;  // The embedding, then the layers.
  std::unique_ptr<Head> head;
  std::shared_ptr<const Matrix> embedding_matrix, head_matrix;  // For a drafter to share.
  std::vector<std::shared_ptr<ExpertBanks>> experts;  // Those of the blocks, layer by layer.
  std::vector<Array<float>> cache_scales;             // By layer, as LayerCache::scales.
  MatrixShape projection;  // The first layer's first matrix, which decides StepResult::path.
  BackendInfo info;
};

// Returns each layer's scales for a cache in that format, or none. A layer that shares an earlier
// layer's KV cache has that layer's.
absl::StatusOr<std::vector<std::vector<float>>> CacheScalesOf(const ModelSpec& spec,
                                                              const Weights& weights,
                                                              KvFormat format);

absl::StatusOr<Model> LoadModel(const ModelSpec& spec, const Weights& weights,
                                const AdapterSet& adapters, Device& device, const Limits& limits,
                                const LayerBuilder& build_layers);

// Sets the costs with which the scheduler budgets a step, by counting multiplications.
void EstimateCosts(const ModelSpec& spec, Capacity& capacity);

}  // namespace nibble
