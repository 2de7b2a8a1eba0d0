#include <algorithm>
#include <utility>

#include "base/host_limits.h"
#include "kernels/cpu/kernels.h"
#include "kernels/cpu/matrix.h"
#include "kernels/cpu/open.h"
#include "kernels/spec/buffer_check.h"

namespace nibble {
namespace cpu {
namespace {

// Work is done as it is enqueued, so every fence has been reached.
class ReachedFence final : public Fence {
 public:
  absl::Status Place() override { return absl::OkStatus(); }
  absl::StatusOr<bool> Wait(absl::Time) override { return true; }
};

class KeptWork final : public Recording {
 public:
  explicit KeptWork(std::function<absl::Status()> work) : work_(std::move(work)) {}
  absl::Status Replay() override { return work_(); }

 private:
  std::function<absl::Status()> work_;
};

absl::Status Copy(const char* name, std::span<const std::byte> from, std::span<std::byte> to) {
  RETURN_IF_ERROR(CheckBuffers(name, {{"destination", to.size(), from.size()}}));
  std::ranges::copy(from, to.begin());
  return absl::OkStatus();
}

class CpuDevice final : public Device {
 public:
  CpuDevice(std::unique_ptr<ThreadPool> pool, size_t total_bytes)
      : context_{ChooseSimd(), std::move(pool)}, total_bytes_(total_bytes) {
    context_.own.resize(context_.pool->threads());
  }

  std::string name() const override { return "cpu"; }
  int page_tokens() const override { return kPageTokens; }
  absl::StatusOr<MemoryInfo> memory() const override {
    const HostLimits limits = ReadHostLimits();
    return MemoryInfo{limits.available_bytes, limits.total_bytes};
  }

  absl::Status Upload(std::span<const std::byte> host, std::span<std::byte> device) override {
    return Copy("upload", host, device);
  }
  absl::Status Download(std::span<const std::byte> device, std::span<std::byte> host) override {
    return Copy("download", device, host);
  }

  absl::StatusOr<std::unique_ptr<Fence>> MakeFence() override {
    return std::make_unique<ReachedFence>();
  }
  absl::StatusOr<std::unique_ptr<Recording>> Record(std::function<absl::Status()> work) override {
    return std::make_unique<KeptWork>(std::move(work));
  }

  absl::StatusOr<std::unique_ptr<Matrix>> Load(const MatrixSource& source) override {
    RETURN_IF_ERROR(source.Validate());
    ASSIGN_OR_RETURN(auto matrices,
                     PanelMatrix::Load({&source}, context_.simd.panel_rows, *context_.pool));
    return std::move(matrices.front());
  }
  absl::StatusOr<std::unique_ptr<Bank>> LoadBank(const BankSource& source) override {
    RETURN_IF_ERROR(source.Validate());
    return PanelBank::Load(source, context_.simd.panel_rows, *context_.pool);
  }

 private:
  absl::StatusOr<std::shared_ptr<void>> AllocateBytes(size_t bytes, bool) override {
    return AllocateHost(bytes, total_bytes_);
  }

  template <class Params, class Buffers>
  absl::Status RunNow(const Params& params, const Buffers& buffers) {
    Run(context_, params, buffers);
    return absl::OkStatus();
  }

  absl::Status Launch(const ConvertParams& params, const ConvertBuffers& buffers) override {
    return RunNow(params, buffers);
  }
  absl::Status Launch(const RmsNormParams& params, const RmsNormBuffers& buffers) override {
    return RunNow(params, buffers);
  }
  absl::Status Launch(const GatedActivationParams& params,
                      const GatedActivationBuffers& buffers) override {
    return RunNow(params, buffers);
  }
  absl::Status Launch(const AddParams& params, const AddBuffers& buffers) override {
    return RunNow(params, buffers);
  }
  absl::Status Launch(const GatherParams& params, const GatherBuffers& buffers) override {
    return RunNow(params, buffers);
  }
  absl::Status Launch(const RopeParams& params, const RopeBuffers& buffers) override {
    return RunNow(params, buffers);
  }
  absl::Status Launch(const LinearPlan& plan, const LinearBuffers& buffers) override {
    return RunNow(plan, buffers);
  }
  absl::Status Launch(const EmbeddingParams& params, const EmbeddingBuffers& buffers) override {
    return RunNow(params, buffers);
  }
  absl::Status Launch(const LowRankParams& params, const LowRankBuffers& buffers) override {
    return RunNow(params, buffers);
  }
  absl::Status Launch(const TakeRowsParams& params, const TakeRowsBuffers& buffers) override {
    return RunNow(params, buffers);
  }
  absl::Status Launch(const CacheAppendParams& params, const CacheAppendBuffers& buffers) override {
    return RunNow(params, buffers);
  }
  absl::Status Launch(const AttentionParams& params, const AttentionBuffers& buffers) override {
    return RunNow(params, buffers);
  }
  absl::Status Launch(const SigmoidGateParams& params, const SigmoidGateBuffers& buffers) override {
    return RunNow(params, buffers);
  }
  absl::Status Launch(const RecurrenceParams& params, const RecurrenceBuffers& buffers) override {
    return RunNow(params, buffers);
  }
  absl::Status Launch(const SampleParams& params, const SampleBuffers& buffers) override {
    return RunNow(params, buffers);
  }
  absl::Status Launch(const ScoreParams& params, const ScoreBuffers& buffers) override {
    return RunNow(params, buffers);
  }
  absl::Status Launch(const SoftCapParams& params, const SoftCapBuffers& buffers) override {
    return RunNow(params, buffers);
  }
  absl::Status Launch(const RouterParams& params, const RouterBuffers& buffers) override {
    return RunNow(params, buffers);
  }
  absl::Status Launch(const RoutePatternParams& params,
                      const RoutePatternBuffers& buffers) override {
    return RunNow(params, buffers);
  }
  absl::Status Launch(const ExpertSortParams& params, const ExpertSortBuffers& buffers) override {
    return RunNow(params, buffers);
  }
  absl::Status Launch(const SelectedGateUpParams& params,
                      const SelectedGateUpBuffers& buffers) override {
    return RunNow(params, buffers);
  }
  absl::Status Launch(const SelectedReduceParams& params,
                      const SelectedReduceBuffers& buffers) override {
    return RunNow(params, buffers);
  }
  absl::Status Launch(const GroupedLinearParams& params,
                      const GroupedLinearBuffers& buffers) override {
    return RunNow(params, buffers);
  }
  absl::Status Launch(const ExpertCombineParams& params,
                      const ExpertCombineBuffers& buffers) override {
    return RunNow(params, buffers);
  }

  Context context_;
  size_t total_bytes_;
};

}  // namespace
}  // namespace cpu

absl::StatusOr<std::unique_ptr<Device>> OpenCpuDevice(int threads) {
  const HostLimits limits = ReadHostLimits();
  ASSIGN_OR_RETURN(auto pool, ThreadPool::Create(threads == 0 ? limits.cores : threads));
  return std::make_unique<cpu::CpuDevice>(std::move(pool), limits.total_bytes);
}

}  // namespace nibble
