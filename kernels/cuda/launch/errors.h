#pragma once

#include <cuda_runtime_api.h>

#include <memory>
#include <type_traits>

#include "base/status.h"

namespace nibble::cuda {

inline absl::Status ToStatus(cudaError_t error, const char* doing) {
  if (error == cudaSuccess) return absl::OkStatus();
  cudaGetLastError();  // Clears an error that the device survives.
  return {error == cudaErrorMemoryAllocation ? absl::StatusCode::kResourceExhausted
                                             : absl::StatusCode::kInternal,
          absl::StrCat("CUDA failed to ", doing, ": ", cudaGetErrorString(error))};
}

// Owns a CUDA handle: Handle<cudaEvent_t, cudaEventDestroy>.
template <auto kDestroy>
struct Destroyer {
  void operator()(auto* handle) const { kDestroy(handle); }
};
template <class T, auto kDestroy>
using Handle = std::unique_ptr<std::remove_pointer_t<T>, Destroyer<kDestroy>>;

}  // namespace nibble::cuda
