// The elementwise kernels are specializations of Enqueue, but for this one, which reads tiled
// weights.
#pragma once

#include "kernels/cuda/launch/queue.h"
#include "kernels/cuda/weights/tiles.h"
#include "kernels/spec/adapters.h"
#include "kernels/spec/attention.h"
#include "kernels/spec/elementwise.h"
#include "kernels/spec/linear.h"
#include "kernels/spec/rope.h"

namespace nibble::cuda {

cudaError_t LaunchEmbedding(const Queue& queue, const TiledMatrix& matrix, float scale,
                            const EmbeddingBuffers& buffers);

}  // namespace nibble::cuda
