#pragma once

#include "base/status.h"

namespace nibble {

// A kernel's Spec: parameters that passed `Params::Validate()`, which refuses zero sizes and sizes
// that overflow. There is no other way to make one.
template <class Params>
class Validated {
 public:
  static absl::StatusOr<Validated> Create(const Params& params) {
    RETURN_IF_ERROR(params.Validate());
    return Validated(params);
  }

  const Params& operator*() const { return params_; }
  const Params* operator->() const { return &params_; }

 private:
  explicit Validated(const Params& params) : params_(params) {}

  Params params_;
};

}  // namespace nibble
