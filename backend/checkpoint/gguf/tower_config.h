// Translates the keys of an mmproj file, which holds a GGUF model's vision tower.
#pragma once

#include "backend/checkpoint/gguf/files.h"
#include "backend/model/towers/tower_spec.h"

namespace nibble::gguf {

// Whether the model's architecture is one that goes with a supported tower.
bool TakesTower(const Files& model);

// As ReadTowerSpec, for a model that TakesTower. What neither file states is as in the family's
// published models.
absl::StatusOr<TowerSpec> TranslateTower(const Files& model, const Files& mmproj,
                                         const ModelSpec& decoder, int max_tokens);

}  // namespace nibble::gguf
