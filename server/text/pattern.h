#pragma once

#include <cstddef>
#include <memory>
#include <string>
#include <string_view>

#include "absl/functional/function_ref.h"
#include "base/status.h"

struct re_pattern_buffer;  // Oniguruma's regex.

namespace nibble {

// A literal string, or a regular expression in the syntax of Oniguruma, which is the engine that
// `tokenizers` uses. Thread-safe.
class Pattern {
 public:
  static Pattern Literal(std::string text);
  static absl::StatusOr<Pattern> Regex(std::string_view expression);

  // Reports the matches in valid UTF-8, left to right and without overlap, as byte offsets.
  absl::Status ForEachMatch(std::string_view text,
                            absl::FunctionRef<void(size_t begin, size_t end)> report) const;

 private:
  std::string literal_;
  std::shared_ptr<re_pattern_buffer> regex_;
};

}  // namespace nibble
