#pragma once

#include <cuda_runtime_api.h>

#include <memory>
#include <type_traits>

#include "base/status.h"

namespace nibble::cuda {

// `doing` completes the message "CUDA failed to ...".
inline absl::Status ToStatus(cudaError_t error, const char* doing) {
  if (error == cudaSuccess) return absl::OkStatus();
  cudaGetLastError();  // This clears the error, unless it was fatal to the context.
  return {error == cudaErrorMemoryAllocation ? absl::StatusCode::kResourceExhausted
                                             : absl::StatusCode::kInternal,
          absl::StrCat("CUDA failed to ", doing, ": ", cudaGetErrorString(error))};
}

template <auto kDestroy>
struct Destroyer {
  void operator()(auto* handle) const { kDestroy(handle); }
};
// Owns a CUDA handle, as in Handle<cudaEvent_t, cudaEventDestroy>.
template <class T, auto kDestroy>
using Handle = std::unique_ptr<std::remove_pointer_t<T>, Destroyer<kDestroy>>;

}  // namespace nibble::cuda
