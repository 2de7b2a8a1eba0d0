#include "bench/cuda/timing.h"

#include <algorithm>
#include <cstdio>

#include "absl/strings/str_format.h"
#include "absl/time/clock.h"
#include "kernels/cuda/weights/repack.h"

namespace nibble::cuda {
namespace {

// A sweep leaves out blocks of fewer than four warps.
bool HasFewWarps(const GemmPlan& plan) {
  if (const auto* gemv = std::get_if<GemvPlan>(&plan)) return gemv->worker_threads() < 128;
  const auto* mma = std::get_if<MmaPlan>(&plan);
  return mma != nullptr && mma->threads() < 128;
}

}  // namespace

MatrixSource::Quantize QuantizeOf(const std::string& format) {
  using Quantize = MatrixSource::Quantize;
  return format == "nf4"       ? Quantize::kNf4
         : format == "affine4" ? Quantize::kAffine4
         : format == "fp8"     ? Quantize::kFp8
         : format == "nvfp4"   ? Quantize::kNvfp4
                               : Quantize::kNo;
}

absl::StatusOr<Array<Bf16>> RandomActivations(CudaDevice& device, size_t count) {
  ASSIGN_OR_RETURN(Array<Bf16> array, device.Allocate<Bf16>(count));
  RETURN_IF_ERROR(
      ToStatus(LaunchRandomWeights(device.queue(), {count, 1}, count, array.data()), "fill"));
  return array;
}

absl::StatusOr<double> Microseconds(CudaDevice& device, int count,
                                    const std::function<absl::Status(int)>& launch,
                                    double duration) {
  ASSIGN_OR_RETURN(const auto graph, device.Record([&] {
    for (int i = 0; i < count; ++i) RETURN_IF_ERROR(launch(i));
    return absl::OkStatus();
  }));
  const auto seconds = [&](int replays) -> absl::StatusOr<double> {
    const absl::Time start = absl::Now();
    for (int i = 0; i < replays; ++i) RETURN_IF_ERROR(graph->Replay());
    RETURN_IF_ERROR(ToStatus(cudaStreamSynchronize(device.queue().stream), "run"));
    return absl::ToDoubleSeconds(absl::Now() - start);
  };
  RETURN_IF_ERROR(seconds(1).status());
  ASSIGN_OR_RETURN(const double once, seconds(1));
  const int replays = std::max(1, static_cast<int>(duration / once));
  ASSIGN_OR_RETURN(const double total, seconds(replays));
  return total * 1e6 / replays / count;
}

absl::Status TimePlans(CudaDevice& device, const Options& options, const Work& work,
                       const GemmPlan& chosen, const std::vector<GemmPlan>& candidates,
                       const std::function<absl::Status(const GemmPlan&, int)>& launch) {
  using Row = std::pair<double, std::string>;
  const auto time = [&](const GemmPlan& plan) -> absl::StatusOr<Row> {
    ASSIGN_OR_RETURN(const double us,
                     Microseconds(
                         device, work.launches, [&](int i) { return launch(plan, i); },
                         work.launches <= 2 ? kSustainedSeconds : kBriefSeconds));
    return Row(us,
               absl::StrFormat("%8.1f us %5.0f GB/s %4.0f TFLOP/s  %s", us, work.bytes / us / 1e3,
                               work.operations / us / 1e6, Describe(plan)));
  };
  ASSIGN_OR_RETURN(const Row row, time(chosen));
  std::printf("%s %s\n", work.label.c_str(), row.second.c_str());
  if (options.sweep == 0) return absl::OkStatus();

  std::vector<Row> rows;
  for (const GemmPlan& plan : candidates) {
    if (HasFewWarps(plan) || (plan.index() != chosen.index() && work.launches <= 2)) continue;
    ASSIGN_OR_RETURN(rows.emplace_back(), time(plan));
  }
  std::ranges::sort(rows);
  rows.resize(std::min<size_t>(rows.size(), options.sweep));
  const int indent = static_cast<int>(work.label.size());
  for (const Row& other : rows) std::printf("%*s %s\n", indent, "", other.second.c_str());
  return absl::OkStatus();
}

}  // namespace nibble::cuda
