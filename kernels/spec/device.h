#pragma once

#include <cstddef>
#include <functional>
#include <memory>
#include <span>
#include <string>

#include "absl/time/time.h"
#include "base/status.h"
#include "kernels/spec/operations.h"

namespace nibble {

// Owns memory from a Device, which must outlive it.
template <class T>
class Array {
 public:
  Array() = default;
  Array(std::shared_ptr<void> memory, size_t size) : memory_(std::move(memory)), size_(size) {}

  T* data() const { return static_cast<T*>(memory_.get()); }
  size_t size() const { return size_; }
  std::span<T> span() const { return {data(), size_}; }
  std::span<T> first(size_t count) const { return span().first(count); }

 private:
  std::shared_ptr<void> memory_;
  size_t size_ = 0;
};

// Kernel launches that were captured once and can be replayed. On CUDA it is a CUDA graph.
class Recording {
 public:
  virtual ~Recording() = default;
  virtual absl::Status Replay() = 0;
};

// A point in a device's queue that the host can wait for. On CUDA it is an event.
class Fence {
 public:
  virtual ~Fence() = default;
  // Moves the fence behind all the work enqueued so far.
  virtual absl::Status Place() = 0;
  // Whether that work was done by the deadline. An error means that the device has failed.
  virtual absl::StatusOr<bool> Wait(absl::Time deadline) = 0;
};

struct MemoryInfo {
  size_t free_bytes, total_bytes;
};

// Memory, one in-order queue, and the plain kernels, on the CPU or on a GPU. One thread at a time
// may use it, but not always the same thread. Execute checks each buffer's size by name and
// enqueues: it neither allocates device memory nor waits for a GPU. Buffers need only the
// alignment of their element type, except attention's, the recurrence's, adapters' and workspaces,
// which start at a multiple of 16 bytes.
class Device {
 public:
  virtual ~Device() = default;

  virtual std::string name() const = 0;  // "cpu", or such as "cuda:0 (NVIDIA H100 80GB HBM3)"
  virtual int page_tokens() const = 0;
  virtual absl::StatusOr<MemoryInfo> memory() const = 0;

  // Uninitialized and aligned to 256 bytes. RESOURCE_EXHAUSTED if there is no room.
  template <class T>
  absl::StatusOr<Array<T>> Allocate(size_t count) {
    ASSIGN_OR_RETURN(auto block, AllocateElements(count, sizeof(T), /*staging=*/false));
    return Array<T>(std::move(block), count);
  }
  // Host memory that Upload and Download reach without waiting.
  template <class T>
  absl::StatusOr<Array<T>> AllocateStaging(size_t count) {
    ASSIGN_OR_RETURN(auto block, AllocateElements(count, sizeof(T), /*staging=*/true));
    return Array<T>(std::move(block), count);
  }
  // A new array with a copy of the values.
  template <class T>
  absl::StatusOr<Array<T>> CopyOf(std::span<const T> values) {
    ASSIGN_OR_RETURN(Array<T> array, Allocate<T>(values.size()));
    RETURN_IF_ERROR(Upload(std::as_bytes(values), std::as_writable_bytes(array.span())));
    return array;
  }

  // Copies between spans of equal size, in queue order. Staging memory is in use until a later
  // fence is reached. Other host memory is done with on return, which may wait for the queue.
  virtual absl::Status Upload(std::span<const std::byte> host, std::span<std::byte> device) = 0;
  virtual absl::Status Download(std::span<const std::byte> device, std::span<std::byte> host) = 0;
  // Copies outside the queue, and returns when the copy is done. One more thread may call it while
  // the queue is in use. No work in the queue may touch `device` meanwhile.
  virtual absl::Status UploadBesideQueue(std::span<const std::byte> host,
                                         std::span<std::byte> device) = 0;

  virtual absl::StatusOr<std::unique_ptr<Fence>> MakeFence() = 0;
  // `work` may call only Compile and Execute. It is not run now; a device may keep it and call it
  // at each replay, so what it refers to must outlive the recording.
  virtual absl::StatusOr<std::unique_ptr<Recording>> Record(std::function<absl::Status()> work) = 0;

  // These validate the source, and repack it.
  virtual absl::StatusOr<std::unique_ptr<Matrix>> Load(const MatrixSource& source) = 0;
  virtual absl::StatusOr<std::unique_ptr<Bank>> LoadBank(const BankSource& source) = 0;

  // GEMV for one token, QMM for more.
  LinearPlan Compile(const LinearSpec& spec) const;

  template <class Params>
  absl::Status Execute(const Validated<Params>& spec, const typename Params::Buffers& buffers) {
    if constexpr (requires { spec->cache; })
      RETURN_IF_ERROR(CheckPageTokens(Params::kName, spec->cache));
    RETURN_IF_ERROR(buffers.Check(*spec));
    return Launch(Operation<Params>{*spec, buffers});
  }
  absl::Status Execute(const LinearPlan& plan, const LinearBuffers& buffers);

 protected:
  virtual absl::StatusOr<std::shared_ptr<void>> AllocateBytes(size_t bytes, bool staging) = 0;

  // Enqueues an operation that has passed Execute's checks.
  virtual absl::Status Launch(const AnyOperation& operation) = 0;

 private:
  absl::StatusOr<std::shared_ptr<void>> AllocateElements(size_t count, size_t bytes_each,
                                                         bool staging);
  absl::Status CheckPageTokens(const char* kernel, const CacheShape& cache) const;
};

// Validates a kernel's parameters, and enqueues it.
template <class Params>
absl::Status Execute(Device& device, const Params& params,
                     const typename Params::Buffers& buffers) {
  ASSIGN_OR_RETURN(const auto spec, Validated<Params>::Create(params));
  return device.Execute(spec, buffers);
}

}  // namespace nibble
