#include "kernels/spec/device.h"

#include <cstdint>

namespace nibble {

absl::StatusOr<std::shared_ptr<void>> Device::AllocateElements(size_t count, size_t bytes_each,
                                                               bool staging) {
  if (count > PTRDIFF_MAX / bytes_each) {
    return absl::ResourceExhaustedError(absl::StrCat("cannot allocate ", count, " elements of ",
                                                     bytes_each, " bytes: the size overflows"));
  }
  return AllocateBytes(count * bytes_each, staging);
}

LinearPlan Device::Compile(const LinearSpec& spec) const {
  return {spec, spec->tokens == 1 ? LinearPath::kGemv : LinearPath::kQmm};
}

absl::Status Device::Execute(const LinearPlan& plan, const LinearBuffers& buffers) {
  RETURN_IF_ERROR(buffers.Check(plan));
  return Launch(Operation<LinearPlan>{plan, buffers});
}

absl::Status Device::CheckPageTokens(const char* kernel, const CacheShape& cache) const {
  if (cache.page_tokens == page_tokens()) return absl::OkStatus();
  return Invalid(kernel, ": page_tokens is ", cache.page_tokens, ", but this device's pages hold ",
                 page_tokens());
}

}  // namespace nibble
