// The drafters' kernels are specializations of Enqueue, but for these, which read tiled weights.
#pragma once

#include "kernels/cuda/launch/queue.h"
#include "kernels/cuda/weights/tiles.h"
#include "kernels/spec/drafting.h"

namespace nibble::cuda {

cudaError_t LaunchJoin(const Queue& queue, const JoinParams& params, const JoinBuffers& buffers,
                       const TiledMatrix& table);
cudaError_t LaunchSelectDrafts(const Queue& queue, const SelectDraftsParams& params,
                               const SelectDraftsBuffers& buffers, const TiledMatrix& predecessors,
                               const TiledMatrix& successors);

}  // namespace nibble::cuda
