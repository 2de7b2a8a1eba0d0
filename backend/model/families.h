// One function for each family of models, each in a file of its own. model_spec.cc lists them.
#pragma once

#include "backend/model/decoder.h"
#include "backend/model/model_spec.h"
#include "base/json_file.h"

namespace nibble {

absl::StatusOr<ModelSpec> ReadGemma3(const JsonNode& config);
absl::StatusOr<ModelSpec> ReadGemma4(const JsonNode& config);
absl::StatusOr<ModelSpec> ReadGemma4Unified(const JsonNode& config);
absl::StatusOr<ModelSpec> ReadGptOss(const JsonNode& config);
absl::StatusOr<ModelSpec> ReadGraniteMoe(const JsonNode& config);
absl::StatusOr<ModelSpec> ReadLlama(const JsonNode& config);
absl::StatusOr<ModelSpec> ReadMinistral3(const JsonNode& config);
absl::StatusOr<ModelSpec> ReadMistral(const JsonNode& config);
absl::StatusOr<ModelSpec> ReadMixtral(const JsonNode& config);
absl::StatusOr<ModelSpec> ReadMuseGlimmer(const JsonNode& config);
absl::StatusOr<ModelSpec> ReadQwen2(const JsonNode& config);
absl::StatusOr<ModelSpec> ReadQwen3(const JsonNode& config);
absl::StatusOr<ModelSpec> ReadQwen35(const JsonNode& config);
absl::StatusOr<ModelSpec> ReadQwen35Moe(const JsonNode& config);
absl::StatusOr<ModelSpec> ReadQwen3Moe(const JsonNode& config);
absl::StatusOr<ModelSpec> ReadQwen3Next(const JsonNode& config);

// The defaults and the window keys that Qwen3 takes over from Qwen2.
absl::StatusOr<DecoderOptions> ReadQwenOptions(const JsonNode& config);

// Whether each layer has a mixture, by decoder_sparse_step and mlp_only_layers.
absl::StatusOr<std::vector<bool>> ReadQwenSparseLayers(const JsonNode& config, int layers);

// What Qwen3-Next has in common with Qwen3.5's mixture: most defaults, and the decoder, in which
// every layer has experts beside a shared one.
DecoderOptions Qwen35MoeOptions();
absl::StatusOr<ModelSpec> ReadQwen35MoeDecoder(const JsonNode& config,
                                               const DecoderOptions& options, int default_experts,
                                               int default_top_k);

// What Gemma 4 takes over from Gemma 3: most defaults, four norms a layer, the embedding's scale
// and the logits' cap.
DecoderOptions GemmaOptions();
absl::StatusOr<ModelSpec> ReadGemmaDecoder(const JsonNode& config, DecoderOptions options);
// A Gemma 4 decoder in which every layer still has keys and values, and nothing but a dense MLP.
absl::StatusOr<ModelSpec> ReadGemma4Layers(const JsonNode& config, bool unified);
// Makes a layer read the KV cache of layer `source`.
void ShareCache(AttentionLayerSpec& attention, int source);
// A layer's norm over the hidden size.
NormSpec GemmaNorm(const ModelSpec& model, int layer, const std::string& module);
// Gives a layer a norm before and after each of its two blocks.
void AddGemmaNorms(ModelSpec& model, int index);

}  // namespace nibble
