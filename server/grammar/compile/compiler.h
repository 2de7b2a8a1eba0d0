#pragma once

#include <cstdint>
#include <functional>
#include <memory>
#include <mutex>
#include <string_view>
#include <vector>

#include "base/status.h"
#include "server/grammar/constraint.h"
#include "server/grammar/grammar.h"
#include "server/grammar/output_format.h"

namespace nibble {

class Tokenizer;

struct CompileOptions {
  // If this is set, a grammar that needs more than a few milliseconds gets RESOURCE_EXHAUSTED. The
  // caller can then compile it on another thread, where it holds up no usual format.
  bool quick = false;
  // Only calls with equal salts share cached work, so that timing tells no caller of another's
  // format.
  std::string_view cache_salt = {};
  // This is asked about once a millisecond. If it returns true, the result is CANCELLED.
  std::function<bool()> cancelled = {};
};

// Checks formats, and compiles them for one model's vocabulary. It is thread-safe.
class ConstraintCompiler {
 public:
  // Returns at once: the vocabulary is indexed by the first Compile. `vocabulary_size` is
  // BackendInfo's, and `eos_tokens` are those of every TokenRequest.
  ConstraintCompiler(std::shared_ptr<const Tokenizer> tokenizer, int vocabulary_size,
                     std::vector<int32_t> eos_tokens);

  // A value for TokenRequest::constraint, which may outlive the compiler. INVALID_ARGUMENT names
  // the keyword or the limit, and its place in the schema; the caller adds the field's name.
  //
  // Recent results are cached. Anything else can take up to about a second, so call this on a
  // thread that requests without a constraint do not wait for.
  absl::StatusOr<std::shared_ptr<const Constraint>> Compile(
      const Grammar& grammar, const CompileOptions& options = {}) const;

 private:
  struct Index;

  const std::shared_ptr<const Tokenizer> tokenizer_;
  const int vocabulary_size_;
  const std::vector<int32_t> eos_tokens_;
  mutable std::once_flag indexed_;
  mutable std::shared_ptr<Index> index_;
};

}  // namespace nibble
