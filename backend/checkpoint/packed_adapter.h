// An adapter's factors in host memory, in the form that the kernels read.
#pragma once

#include <cstddef>
#include <map>
#include <string>
#include <vector>

#include "backend/checkpoint/adapter.h"
#include "base/float16.h"

namespace nibble {

struct PackedAdapter {
  // The values of one matrix's update are A as [rank][columns], and then B as [rows][rank].
  struct Factors {
    size_t a = 0, b = 0;  // Where each starts in `values`.
    int rank = 0;         // Padded with zeros to a multiple of kRankStep.
    float scale = 0;
  };

  // Copies every update, and fails if a value is not finite or the file changes meanwhile.
  static absl::StatusOr<PackedAdapter> Of(const Adapter& adapter);

  std::vector<Bf16> values;
  std::map<std::string, Factors> factors;  // By MatrixSpec::name.
};

}  // namespace nibble
