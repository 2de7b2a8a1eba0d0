// Times kernels in a graph, on enough different data to defeat the L2 cache.
#pragma once

#include <functional>
#include <string>
#include <vector>

#include "kernels/cuda/device/cuda_device.h"

namespace nibble::cuda {

inline constexpr size_t kDistinctBytes = 300 << 20;

struct Options {
  std::vector<std::string> formats = {"affine4", "nf4"};
  std::vector<int> tokens = {1, 8, 32, 128, 4096};
  bool experts = false, attention = false, fp8_activations = false;
  int sweep = 0;
  bool roof = false, table = false, deterministic = false;
};

MatrixSource::Quantize QuantizeOf(const std::string& format);

absl::StatusOr<Array<Bf16>> RandomActivations(CudaDevice& device, size_t count);

inline constexpr double kBriefSeconds = 0.008;
// The clock falls under a long load of arithmetic, and this is enough for it to settle.
inline constexpr double kSustainedSeconds = 0.3;

// The mean time of launch(i), for i below `count`, over about `duration` seconds.
absl::StatusOr<double> Microseconds(CudaDevice& device, int count,
                                    const std::function<absl::Status(int)>& launch,
                                    double duration = kBriefSeconds);

struct Work {
  std::string label;
  double bytes, operations;  // Of one launch.
  int launches;
};

// Prints a row for the chosen plan and, if asked, for the fastest candidates.
absl::Status TimePlans(CudaDevice& device, const Options& options, const Work& work,
                       const GemmPlan& chosen, const std::vector<GemmPlan>& candidates,
                       const std::function<absl::Status(const GemmPlan&, int)>& launch);

}  // namespace nibble::cuda
