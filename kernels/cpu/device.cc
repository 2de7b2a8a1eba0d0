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
  absl::Status UploadBesideQueue(std::span<const std::byte> host,
                                 std::span<std::byte> device) override {
    return Upload(host, device);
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

  absl::Status Launch(const AnyOperation& operation) override {
    std::visit([this](const auto& op) { Run(context_, op.params, op.buffers); }, operation);
    return absl::OkStatus();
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
