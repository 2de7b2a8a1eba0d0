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

// These take the decode rows, the other rows, and the rows of a step that verifies. In each, a
// block or a team of them takes one value head of one row, and no other block touches that head's
// part of a state.
cudaError_t LaunchRecurrenceDecode(const Queue& queue, const Recurrence& recurrence);
cudaError_t LaunchRecurrencePrefill(const Queue& queue, const Recurrence& recurrence);
cudaError_t LaunchRecurrenceVerify(const Queue& queue, const Recurrence& recurrence);

}  // namespace nibble::cuda
