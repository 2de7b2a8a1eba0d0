#pragma once

#include <cstddef>
#include <list>
#include <map>
#include <string>
#include <vector>

#include "backend/model/joined_matrices.h"
#include "base/status.h"
#include "kernels/spec/weights.h"

namespace nibble {

// The projections that a checkpoint stores joined, as matrices of their own. Their rows are not
// consecutive in the file, so this object holds copies.
class JoinedParts {
 public:
  // Cuts `whole`, which is the source of `joined.whole`. An error is the end of a sentence about
  // that tensor.
  absl::Status Add(const JoinedMatrix& joined, const MatrixSource& whole, bool headers_only);

  // Null unless `spec` is a part of a matrix that has been added.
  const MatrixSource* Find(const MatrixSpec& spec) const;

 private:
  std::map<std::string, MatrixSource> parts_;
  std::list<std::vector<std::byte>> memory_;
};

}  // namespace nibble
