#pragma once

#include <cstddef>
#include <memory>
#include <set>
#include <string>
#include <vector>

#include "backend/backend.h"
#include "backend/checkpoint/weights.h"
#include "backend/runtime/blocks/block.h"

namespace nibble {

// A model on a device.
struct Model {
  ModelSpec spec;
  Blocks blocks;  // The embedding, then the layers.
  std::unique_ptr<Head> head;
  std::vector<std::shared_ptr<ExpertBanks>> experts;  // Those of the blocks, layer by layer.
  MatrixShape projection;  // The first layer's first, which stands for all in StepResult::path.
  BackendInfo info;
};

absl::StatusOr<Model> LoadModel(const ModelSpec& spec, const Weights& weights,
                                std::span<const Adapter> adapters, Device& device,
                                const Limits& limits, const LayerBuilder& build_layers);

// The least device memory that the matrices and banks take; a device's padding may add a little.
struct WeightSizes {
  size_t bytes = 0;
  size_t quantized_bytes = 0;  // What they would take with --quantize affine4.
  std::set<std::string> formats;
};

// Devices keep dense weights, scales, biases and zero points in at least 16 bits each.
size_t LeastBytes(const MatrixShape& shape);

// Asks for every matrix and bank, and loads none.
absl::StatusOr<WeightSizes> MeasureWeights(const ModelSpec& spec, const Weights& weights,
                                           std::span<const Adapter> adapters = {},
                                           size_t (*bytes_of)(const MatrixShape&) = LeastBytes);

// Sets the two costs, as ratios of multiplications.
void EstimateCosts(const ModelSpec& spec, Capacity& capacity);

}  // namespace nibble
