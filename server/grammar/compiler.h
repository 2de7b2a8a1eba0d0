#pragma once

#include <cstdint>
#include <memory>
#include <mutex>
#include <optional>
#include <vector>

#include "base/status.h"
#include "server/grammar/constraint.h"
#include "server/grammar/grammar.h"
#include "server/grammar/output_format.h"

namespace nibble {

class Tokenizer;

// Checks formats, and compiles them for one model's vocabulary. It is thread-safe.
class ConstraintCompiler {
 public:
  // Returns at once: the vocabulary is indexed by the first Compile. `vocabulary_size` is
  // BackendInfo's, and `eos_tokens` are those of every TokenRequest.
  ConstraintCompiler(std::shared_ptr<const Tokenizer> tokenizer, int vocabulary_size,
                     std::vector<int32_t> eos_tokens);
  ~ConstraintCompiler();

  // A value for TokenRequest::constraint, which may outlive the compiler. INVALID_ARGUMENT names
  // the keyword or the limit, and its place in the schema; the caller adds the field's name.
  //
  // `escaped` is what follows the preamble's escape, which without it is not allowed.
  //
  // Recent results are cached. Anything else takes from milliseconds to seconds, so call it on a
  // thread that requests without a constraint do not wait for.
  absl::StatusOr<std::shared_ptr<const Constraint>> Compile(
      const OutputFormat& format, const Preamble& preamble = {},
      const std::optional<ToolCallFormat>& escaped = {}) const;
  absl::StatusOr<std::shared_ptr<const Constraint>> Compile(const Grammar& grammar) const;

 private:
  class Impl;

  const std::shared_ptr<const Tokenizer> tokenizer_;
  const int vocabulary_size_;
  const std::vector<int32_t> eos_tokens_;
  mutable std::once_flag indexed_;
  mutable std::unique_ptr<Impl> impl_;
};

}  // namespace nibble
