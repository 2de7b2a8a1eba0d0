#pragma once

#include <cstdint>
#include <memory>
#include <string_view>

#include "absl/status/statusor.h"
#include "server/jinja/limits.h"
#include "server/jinja/value.h"
#include "server/text/marked_text.h"

namespace nibble::jinja {

struct Program;

// A Jinja template, in the environment that transformers gives chat templates. It never changes, so
// any number of threads may render it.
class Template {
 public:
  // INVALID_ARGUMENT, such as "line 3: the tag has no 'endif'".
  static absl::StatusOr<Template> Parse(std::string_view source);

  // The text of raise_exception is FAILED_PRECONDITION, a passed limit RESOURCE_EXHAUSTED, and any
  // other fault INVALID_ARGUMENT. The last two start with their line.
  absl::StatusOr<MarkedText> Render(const Dict& variables, int64_t max_steps = kMaxSteps) const;

  // Whether its text, or one of its strings, contains `text`.
  bool Spells(std::string_view text) const;

 private:
  explicit Template(std::shared_ptr<const Program> program) : program_(std::move(program)) {}

  std::shared_ptr<const Program> program_;
};

}  // namespace nibble::jinja
