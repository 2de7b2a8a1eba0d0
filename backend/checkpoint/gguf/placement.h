// Finds where llama.cpp's converter has put each tensor of a model, and how it has permuted it.
#pragma once

#include <map>
#include <set>
#include <string>
#include <vector>

#include "backend/checkpoint/gguf/files.h"
#include "backend/model/drafters/drafter_spec.h"
#include "backend/model/model_spec.h"

namespace nibble::gguf {

// The elements of a vector count as rows here.
struct Placement {
  std::string tensor;
  // If the tensor joins several matrices, these are the rows of the others.
  int rows_before = 0, rows_after = 0;
  Transposition rows, columns;
  // For a gated bank, this is the tensor of its ups. If it is empty, `tensor` has each expert's
  // gate and then its up.
  std::string up;
  std::vector<std::string>
      biases;  // A bank's, with a row for each expert: of its gate, and of its up.
};

struct Placements {
  std::map<std::string, Placement> of_spec;  // By the spec's name.
  std::set<std::string> idle;                // The tensors that a file may hold without a use.
};

Placements PlaceModel(const Files& files, const ModelSpec& model);
// NOT_FOUND if the file has no MTP layer.
absl::StatusOr<Placements> PlaceMtp(const Files& files, const DrafterSpec& drafter);

}  // namespace nibble::gguf
