#pragma once

#include "kernels/cuda/queue.h"
#include "kernels/spec/sampling.h"

namespace nibble::cuda {

cudaError_t Enqueue(const Queue& queue, const SampleParams&, const SampleBuffers&);
cudaError_t Enqueue(const Queue& queue, const ScoreParams&, const ScoreBuffers&);

}  // namespace nibble::cuda
