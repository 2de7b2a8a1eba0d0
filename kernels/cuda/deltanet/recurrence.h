#pragma once

#include "kernels/cuda/launch/queue.h"
#include "kernels/spec/recurrence.h"

namespace nibble::cuda {

struct Recurrence {
  RecurrenceParams params;
  RecurrenceBuffers buffers;
};

// Of the decode rows, and of the others. A block takes one value head of one row, and no other
// block touches its part of a state.
cudaError_t LaunchRecurrenceDecode(const Queue& queue, const Recurrence& recurrence);
cudaError_t LaunchRecurrencePrefill(const Queue& queue, const Recurrence& recurrence);

}  // namespace nibble::cuda
