// The host's side of the Gated DeltaNet kernels. RecurrenceParams defines what they compute.
#pragma once

#include "kernels/cuda/launch/queue.h"
#include "kernels/spec/recurrence.h"

namespace nibble::cuda {

// The kernels' arguments.
struct Recurrence {
  RecurrenceParams params;
  RecurrenceBuffers buffers;
};

// The first takes the decode rows, and the second the others. In both, a block takes one value head
// of one row, and no other block touches that head's part of a state.
cudaError_t LaunchRecurrenceDecode(const Queue& queue, const Recurrence& recurrence);
cudaError_t LaunchRecurrencePrefill(const Queue& queue, const Recurrence& recurrence);

}  // namespace nibble::cuda
