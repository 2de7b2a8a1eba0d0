// One function for each kind of drafter, each in a file of its own, and what they share.
#pragma once

#include <vector>

#include "backend/model/decoder.h"
#include "backend/model/drafters/drafter_spec.h"
#include "base/json_file.h"

namespace nibble {

absl::StatusOr<DrafterSpec> ReadMtp(const JsonNode& config, const ModelSpec& target);
absl::StatusOr<DrafterSpec> ReadEagle3(const JsonNode& config, const ModelSpec& target);
absl::StatusOr<DrafterSpec> ReadDFlash(const JsonNode& config, const ModelSpec& target,
                                       bool second_version);
absl::StatusOr<DrafterSpec> ReadMuseAssistant(const JsonNode& config, const ModelSpec& target);
absl::StatusOr<DrafterSpec> ReadAssistant(const JsonNode& config, const ModelSpec& target,
                                          bool unified);

// The end of the message about a drafter that was trained for another model.
inline constexpr char kUseOwnDrafter[] = "; use a drafter that was trained for this model";

// Refuses a size, which `key` gave or left at its default, that differs from the target's.
absl::Status CheckFits(const JsonNode& key, int size, const char* target_key, int target_size);

// The part of a config that describes the layers. The speculators layout nests it.
JsonNode LayersConfig(const JsonNode& config);
// The defaults of Qwen3's or Llama's config class, whichever `layers` names.
absl::StatusOr<DecoderOptions> ReadDrafterOptions(const JsonNode& layers);

// Reads a list of layers, to each of which `offset` is added to give a tap.
absl::StatusOr<std::vector<int>> ReadTaps(const JsonNode& list, int offset,
                                          const ModelSpec& target);
// Applies draft_vocab_size, which may be `fallback`.
absl::Status ReadReducedHead(const JsonNode& config, int fallback, DrafterSpec& drafter);

// A key that may be in a section of the config, or at its top level.
JsonNode NestedOrTop(const JsonNode& config, const char* section, const char* key);

// Sets the size and the mask token of `block` from these two keys.
absl::Status ReadBlockTokens(const JsonNode& size, int default_size, const JsonNode& mask,
                             const ModelSpec& decoder, BlockSpec& block);

}  // namespace nibble
