#pragma once

#include "kernels/spec/device.h"

namespace nibble {

// Validates a kernel's parameters, and enqueues it.
template <class Params, class Buffers>
absl::Status Execute(Device& device, const Params& params, const Buffers& buffers) {
  ASSIGN_OR_RETURN(const auto spec, Validated<Params>::Create(params));
  return device.Execute(spec, buffers);
}

}  // namespace nibble
