#pragma once

#include "kernels/cuda/launch/gpu_limits.h"

namespace nibble::cuda {

// Chooses how much dynamic shared memory each launch of a stream gets, so that overlapping kernels
// spread evenly over the SMs.
//
// Under PDL a kernel's blocks start wherever there is room. If several fit on the first SMs to
// become free, they bunch up there and leave other SMs idle, which slows decoding by about 30%. So
// the large kernels of a decode step launch one block for each SM, and ask for half of an SM's
// shared memory however little they need. Two kernels are then resident, and a block that ends
// makes room for exactly one block of the kernel after next.
//
// That holds only while each SM has a block of the previous kernel. After a small kernel, or one
// that took both halves, an SM would accept two new blocks. The "larger half" prevents this: it
// fits beside a half but not beside itself. It is granted whenever it can be, which is every other
// launch:
//
//   launch:    QKV      attention   output   gate/up   down     QKV
//   granted:   larger   half        larger   half      larger   half
//
// The amount affects only where blocks run, and never a result.
class SmSharing {
 public:
  struct Request {
    int blocks;
    int shared_bytes;
    // The kernel releases its dependents only after its own PDL wait, when its predecessor has left
    // the SMs. Its successor is then the one that needs the larger half.
    bool releases_dependents_late = false;
  };

  // Returns the bytes for the stream's next launch. Every launch must come through here, in order.
  int Grant(const GpuLimits& limits, const Request& request) {
    const bool wants_half_of_each_sm = limits.pdl && request.blocks == limits.sm_count &&
                                       request.shared_bytes == limits.half_shared_bytes();
    const bool gets_larger_half =
        wants_half_of_each_sm && !previous_has_larger_half_ && !request.releases_dependents_late;
    previous_has_larger_half_ = gets_larger_half;
    return gets_larger_half ? limits.larger_half_bytes() : request.shared_bytes;
  }

 private:
  bool previous_has_larger_half_ = false;
};

}  // namespace nibble::cuda
