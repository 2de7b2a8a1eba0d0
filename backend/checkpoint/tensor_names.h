// Finds what a checkpoint calls the tensors that a ModelSpec names.
#pragma once

#include <string>
#include <vector>

#include "backend/checkpoint/safetensors.h"

namespace nibble {

// A tensor's name without the prefixes that PEFT, torch.compile and multimodal wrappers add, such
// as "layers.0.mlp.up_proj.weight".
std::string InnerName(absl::string_view name);

class TensorNames {
 public:
  // `tensors` must outlive it.
  explicit TensorNames(const TensorTable& tensors);

  // The names that producers give a tensor or a module, under this checkpoint's prefix. The first
  // is the spec's own.
  std::vector<std::string> Spellings(const std::string& name) const;
  // The spelling that is stored, or else the first.
  std::string Stored(const std::string& name) const;

  // Whether the checkpoint is a multimodal one, and this tensor is in neither its text decoder nor
  // that decoder's head.
  bool IsBesideDecoder(const std::string& stored) const;

 private:
  const TensorTable& tensors_;
  std::string prefix_;  // In place of "model.".
};

}  // namespace nibble
