// Qwen3-Next stores the four input projections of a recurrent layer as two matrices. The spec still
// has four, and names each after the matrix that holds it, such as "in_proj_qkvz.z.weight".
#pragma once

#include <array>
#include <vector>

#include "backend/model/model_spec.h"

namespace nibble {

// A stored matrix that has, for each key head in turn, that head's rows of each part.
struct JoinedMatrix {
  struct Part {
    MatrixSpec spec;
    int first = 0;  // Where its rows start among those of one key head.
    // The number of rows that one key head has in each section of the part, such as q, k and v. The
    // part has one section of all heads before the next.
    std::vector<int> sections;
  };

  MatrixSpec whole;
  int key_heads = 0;
  std::array<Part, 2> parts;

  // For each row of `part`, the row of `whole` that holds it.
  std::vector<int> RowsOf(const Part& part) const;
};

// Names the input projections of layer `index` as parts of in_proj_qkvz and in_proj_ba.
void JoinProjections(int index, RecurrenceLayerSpec& layer);

// Those two matrices, in that order, or nothing if the layer's projections are stored apart.
std::vector<JoinedMatrix> JoinedMatrices(const RecurrenceLayerSpec& layer);
std::vector<JoinedMatrix> JoinedMatrices(const ModelSpec& model);

}  // namespace nibble
