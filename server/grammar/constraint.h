// What the engine knows of constrained decoding: which tokens may come next.
#pragma once

#include <cstdint>
#include <memory>
#include <vector>

#include "base/status.h"

namespace nibble {

// A bit for each token, as a row of SampleBuffers::masks.
using TokenMask = std::vector<uint32_t>;

// Follows one answer. One thread at a time may use it. A call may take milliseconds, so the
// engine's thread makes none.
class Matcher {
 public:
  virtual ~Matcher() = default;

  // The tokens that may come next. An error if there is none.
  virtual absl::StatusOr<TokenMask> NextMask() = 0;
  // Moves past a token that NextMask would allow, and that is not an EOS token.
  virtual absl::Status Accept(int32_t token) = 0;
  // Returns a matcher at the same point of the answer, which another thread may use.
  virtual std::unique_ptr<Matcher> Clone() const = 0;
};

// The answers that a request may give. Each ends with an EOS token, which is allowed nowhere else.
// It never changes, so any number of requests and threads may share it.
class Constraint {
 public:
  virtual ~Constraint() = default;

  // The constraint must outlive the result.
  virtual std::unique_ptr<Matcher> NewMatcher() const = 0;
};

}  // namespace nibble
