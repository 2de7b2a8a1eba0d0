#include "tests/backend/runtime/queued_device.h"

#include <sys/mman.h>

#include <algorithm>
#include <cstring>
#include <utility>

#include "base/check.h"
#include "kernels/cpu/open.h"

namespace nibble::test {

class QueuedDevice::QueuedFence final : public Fence {
 public:
  explicit QueuedFence(QueuedDevice& device) : device_(device) {}

  absl::Status Place() override {
    NIBBLE_CHECK(device_.capture_ == nullptr);
    behind_ = device_.enqueued();
    return absl::OkStatus();
  }

  absl::StatusOr<bool> Wait(absl::Time deadline) override {
    ++device_.counts->waits;
    RETURN_IF_ERROR(device_.fault);
    if (device_.busy && deadline != absl::InfiniteFuture()) return false;
    RETURN_IF_ERROR(device_.RunUntil(behind_));
    return true;
  }

 private:
  QueuedDevice& device_;
  size_t behind_ = 0;
};

class QueuedDevice::QueuedRecording final : public Recording {
 public:
  QueuedRecording(QueuedDevice& device, std::vector<Work> kernels)
      : device_(device), kernels_(std::move(kernels)) {
    device_.used_bytes += kRecordingBytes;
  }
  ~QueuedRecording() override { device_.used_bytes -= kRecordingBytes; }

  absl::Status Replay() override {
    ++device_.counts->replays;
    device_.queue_.insert(device_.queue_.end(), kernels_.begin(), kernels_.end());
    return device_.fault;
  }

 private:
  QueuedDevice& device_;
  const std::vector<Work> kernels_;
};

QueuedDevice::QueuedDevice(size_t total_bytes)
    : cpu_(OpenCpuDevice(1).value()), total_bytes_(total_bytes) {}

QueuedDevice::~QueuedDevice() { NIBBLE_CHECK(regions_.empty()); }

absl::StatusOr<MemoryInfo> QueuedDevice::memory() const {
  return MemoryInfo{total_bytes_ - used_bytes, total_bytes_};
}

absl::StatusOr<std::shared_ptr<void>> QueuedDevice::AllocateBytes(size_t bytes, bool staging) {
  NIBBLE_CHECK(capture_ == nullptr);
  ++counts->allocations;
  const size_t device_bytes = staging ? 0 : bytes;
  if (used_bytes + device_bytes > total_bytes_) return absl::ResourceExhaustedError("no room");
  void* memory = mmap(nullptr, bytes, PROT_READ | PROT_WRITE, MAP_PRIVATE | MAP_ANONYMOUS, -1, 0);
  NIBBLE_CHECK(memory != MAP_FAILED);
  std::memset(memory, 0xff, bytes);  // NaN in every floating-point type.
  if (!staging) mprotect(memory, bytes, PROT_NONE);
  regions_[static_cast<std::byte*>(memory)] = {bytes, staging};
  used_bytes += device_bytes;
  return std::shared_ptr<void>(memory, [this, bytes, device_bytes](void* freed) {
    NIBBLE_CHECK(queue_.empty() || !fault.ok());
    munmap(freed, bytes);
    early_reads_.Freed(static_cast<std::byte*>(freed));
    regions_.erase(static_cast<std::byte*>(freed));
    used_bytes -= device_bytes;
  });
}

absl::Status QueuedDevice::Upload(std::span<const std::byte> host, std::span<std::byte> device) {
  ++counts->uploads;
  counts->uploaded_bytes += host.size();
  return Copy(host, device, host.data());
}

absl::Status QueuedDevice::Download(std::span<const std::byte> device, std::span<std::byte> host) {
  ++counts->downloads;
  return Copy(device, host, host.data());
}

absl::Status QueuedDevice::UploadBesideQueue(std::span<const std::byte> host,
                                             std::span<std::byte> device) {
  NIBBLE_CHECK(host.size() == device.size());
  const auto& [start, region] = *std::prev(regions_.upper_bound(device.data()));
  mprotect(start, region.bytes, PROT_READ | PROT_WRITE);
  std::ranges::copy(host, device.begin());
  early_reads_.Uploaded({start, region.bytes});
  mprotect(start, region.bytes, PROT_NONE);
  return absl::OkStatus();
}

absl::Status QueuedDevice::Copy(std::span<const std::byte> from, std::span<std::byte> to,
                                const void* host) {
  NIBBLE_CHECK(capture_ == nullptr && from.size() == to.size());
  queue_.push_back([this, from, to, host] {
    std::memcpy(to.data(), from.data(), from.size());
    if (host == from.data() && !to.empty()) {
      const auto& [start, region] = *std::prev(regions_.upper_bound(to.data()));
      early_reads_.Uploaded({start, region.bytes});
    }
    return absl::OkStatus();
  });
  for (const auto& [start, region] : regions_) {
    if (region.staging && host >= start && host < start + region.bytes) return absl::OkStatus();
  }
  ++counts->waits;
  return RunUntil(enqueued());
}

absl::StatusOr<std::unique_ptr<Fence>> QueuedDevice::MakeFence() {
  return std::make_unique<QueuedFence>(*this);
}

absl::StatusOr<std::unique_ptr<Recording>> QueuedDevice::Record(Work work) {
  std::vector<Work> kernels;
  capture_ = &kernels;
  const absl::Status captured = work();
  capture_ = nullptr;
  RETURN_IF_ERROR(captured);
  return std::make_unique<QueuedRecording>(*this, std::move(kernels));
}

absl::StatusOr<std::unique_ptr<Matrix>> QueuedDevice::Load(const MatrixSource& source) {
  ++counts->matrices;
  ASSIGN_OR_RETURN(std::unique_ptr<Matrix> matrix, cpu_->Load(source));
  used_bytes += matrix->bytes();
  return matrix;
}

absl::StatusOr<std::unique_ptr<Bank>> QueuedDevice::LoadBank(const BankSource& source) {
  ++counts->matrices;
  ASSIGN_OR_RETURN(std::unique_ptr<Bank> bank, cpu_->LoadBank(source));
  used_bytes += bank->bytes();
  return bank;
}

absl::Status QueuedDevice::EnqueueKernel(Work kernel) {
  if (capture_ != nullptr) {
    capture_->push_back(std::move(kernel));
  } else {
    ++counts->launches;
    queue_.push_back(std::move(kernel));
  }
  return fault;
}

absl::Status QueuedDevice::RunUntil(size_t count) {
  absl::Status status;
  Protect(PROT_READ | PROT_WRITE);
  for (; finished_ < count; ++finished_) {
    status.Update(queue_.front()());
    queue_.pop_front();
  }
  Protect(PROT_NONE);
  return status;
}

void QueuedDevice::Protect(int protection) const {
  for (const auto& [start, region] : regions_) {
    if (!region.staging) mprotect(start, region.bytes, protection);
  }
}

absl::Status QueuedDevice::Launch(const AnyOperation& operation) {
  const auto run = [this]<class Params>(const Operation<Params>& op) {
    if constexpr (std::is_same_v<Params, LinearPlan>) {
      return cpu_->Execute(op.params, op.buffers);
    } else {
      return nibble::Execute(*cpu_, op.params, op.buffers);
    }
  };
  return EnqueueKernel([this, run, operation] {
    RETURN_IF_ERROR(early_reads_.Check(operation));
    RETURN_IF_ERROR(std::visit(run, operation));
    early_reads_.Ran(operation);
    return absl::OkStatus();
  });
}

}  // namespace nibble::test
