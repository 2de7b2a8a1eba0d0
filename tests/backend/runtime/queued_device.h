#pragma once

#include <cstddef>
#include <deque>
#include <functional>
#include <map>
#include <memory>
#include <vector>

#include "kernels/spec/device.h"
#include "tests/backend/runtime/early_read_check.h"

namespace nibble::test {

// The CPU's kernels behind a GPU's manners, to find the host's faults without a GPU. Work runs as
// late as the contract allows, when a fence behind it is waited for. A recording keeps the
// arguments that it saw when it was made. Touching device memory from the host crashes, and a
// kernel fails if a GPU could not have read its inputs early.
class QueuedDevice final : public Device {
 public:
  static constexpr size_t kRecordingBytes = 1 << 20;

  struct Counts {
    int allocations = 0, matrices = 0, uploads = 0, downloads = 0, replays = 0, waits = 0;
    int launches = 0;  // Outside recordings.
    size_t uploaded_bytes = 0;
  };

  explicit QueuedDevice(size_t total_bytes);
  ~QueuedDevice() override;

  std::string name() const override { return "queued"; }
  int page_tokens() const override { return cpu_->page_tokens(); }
  absl::StatusOr<MemoryInfo> memory() const override;
  absl::Status Upload(std::span<const std::byte> host, std::span<std::byte> device) override;
  absl::Status Download(std::span<const std::byte> device, std::span<std::byte> host) override;
  absl::Status UploadBesideQueue(std::span<const std::byte> host,
                                 std::span<std::byte> device) override;
  absl::StatusOr<std::unique_ptr<Fence>> MakeFence() override;
  absl::StatusOr<std::unique_ptr<Recording>> Record(std::function<absl::Status()> work) override;
  absl::StatusOr<std::unique_ptr<Matrix>> Load(const MatrixSource& source) override;
  absl::StatusOr<std::unique_ptr<Bank>> LoadBank(const BankSource& source) override;

  size_t used_bytes = 0;
  // Shared, so that a test can read them after a failed start has destroyed the device.
  const std::shared_ptr<Counts> counts = std::make_shared<Counts>();
  bool busy = false;   // While set, no fence is reached by a finite deadline.
  absl::Status fault;  // What launches and fences return.

 private:
  using Work = std::function<absl::Status()>;
  struct Region {
    size_t bytes;
    bool staging;
  };
  class QueuedFence;
  class QueuedRecording;

  absl::StatusOr<std::shared_ptr<void>> AllocateBytes(size_t bytes, bool staging) override;
  absl::Status Launch(const AnyOperation& operation) override;

  absl::Status EnqueueKernel(Work kernel);
  absl::Status Copy(std::span<const std::byte> from, std::span<std::byte> to, const void* host);
  size_t enqueued() const { return finished_ + queue_.size(); }
  absl::Status RunUntil(size_t count);
  void Protect(int protection) const;

  const std::unique_ptr<Device> cpu_;
  const size_t total_bytes_;
  std::map<std::byte*, Region, std::less<>> regions_;
  EarlyReadCheck early_reads_;
  std::deque<Work> queue_;
  size_t finished_ = 0;
  std::vector<Work>* capture_ = nullptr;
};

}  // namespace nibble::test
