#include "backend/checkpoint/joined_parts.h"

#include "backend/checkpoint/gathered_rows.h"

namespace nibble {

absl::Status JoinedParts::Add(const JoinedMatrix& joined, const MatrixSource& whole,
                              bool headers_only) {
  for (const JoinedMatrix::Part& part : joined.parts) {
    ASSIGN_OR_RETURN(parts_[part.spec.name],
                     GatherRows(whole, joined.RowsOf(part), headers_only, memory_));
  }
  return absl::OkStatus();
}

const MatrixSource* JoinedParts::Find(const MatrixSpec& spec) const {
  const auto found = parts_.find(spec.name);
  return found == parts_.end() ? nullptr : &found->second;
}

}  // namespace nibble
