// A CudaDevice's set-up, memory and copies.
#include "kernels/cuda/device/cuda_device.h"

#include <algorithm>
#include <utility>

#include "base/host_limits.h"
#include "kernels/cuda/device/own_memory.h"
#include "kernels/cuda/launch/kernel_set.h"
#include "kernels/spec/buffer_check.h"

namespace nibble::cuda {
namespace {

// A step's own upload shares the copy engine, and so waits for one such piece at most.
constexpr size_t kSidePieceBytes = 1 << 20;

// Kernels can share an SM only if they agree on its carve-out, the division between L1 and shared
// memory.
absl::Status LoadKernel(const void* kernel, int block_shared_bytes) {
  cudaFuncAttributes attributes;
  RETURN_IF_ERROR(ToStatus(cudaFuncGetAttributes(&attributes, kernel), "load a kernel"));
  const int dynamic_bytes = block_shared_bytes - static_cast<int>(attributes.sharedSizeBytes);
  for (const auto& [attribute, value] :
       {std::pair{cudaFuncAttributeMaxDynamicSharedMemorySize, dynamic_bytes},
        std::pair{cudaFuncAttributePreferredSharedMemoryCarveout, 100}}) {
    RETURN_IF_ERROR(ToStatus(cudaFuncSetAttribute(kernel, attribute, value), "set up a kernel"));
  }
  return absl::OkStatus();
}

// Returns what the host's kernel can give to a GPU whose memory it manages: all of an integrated
// GPU's (DGX Spark, Jetson), or the NUMA node that holds a GH200's. It is 0 for any other GPU.
size_t AvailableUnifiedMemory(int index) {
  const auto attribute = [index](cudaDeviceAttr name) {
    int value = 0;
    return cudaDeviceGetAttribute(&value, name, index) == cudaSuccess ? value : 0;
  };
  if (attribute(cudaDevAttrIntegrated) != 0) return ReadAvailableMemory(std::nullopt);
  if (attribute(cudaDevAttrNumaConfig) != cudaDeviceNumaConfigNumaNode) return 0;
  return ReadAvailableMemory(attribute(cudaDevAttrNumaId));
}

}  // namespace

absl::StatusOr<std::unique_ptr<CudaDevice>> CudaDevice::Create(int index, std::string name,
                                                               const GpuLimits& limits) {
  std::unique_ptr<CudaDevice> device(new CudaDevice(index, std::move(name)));
  RETURN_IF_ERROR(ToStatus(cudaSetDevice(index), "open the GPU"));
  // This takes the GPU's own limit and not that of `limits`, because every device that is open on
  // the GPU shares the setting.
  int shared_bytes = 0;
  RETURN_IF_ERROR(ToStatus(
      cudaDeviceGetAttribute(&shared_bytes, cudaDevAttrMaxSharedMemoryPerBlockOptin, index),
      "describe the GPU"));
  for (const Kernel& kernel : KernelSet()) {
    RETURN_IF_ERROR(LoadKernel(kernel.function, shared_bytes));
  }

  for (auto* handle : {&device->stream_, &device->side_stream_}) {
    cudaStream_t stream;
    RETURN_IF_ERROR(
        ToStatus(cudaStreamCreateWithFlags(&stream, cudaStreamNonBlocking), "create a stream"));
    handle->reset(stream);
  }
  device->queue_ = {
      .stream = device->stream_.get(), .limits = limits, .sm_sharing = &device->sm_sharing_};
  ASSIGN_OR_RETURN(device->side_staging_, device->AllocateStaging<std::byte>(kSidePieceBytes));
  RETURN_IF_ERROR(device->AllocateOwnMemory());
  return device;
}

absl::Status CudaDevice::AllocateOwnMemory() {
  const auto allocate = [this]<class T>(Array<T>& array, size_t bytes) {
    ASSIGN_OR_RETURN(array, Allocate<T>(bytes / sizeof(T)));
    return absl::OkStatus();
  };
  const auto fill = [this](void* memory, int byte, size_t bytes) {
    return ToStatus(cudaMemsetAsync(memory, byte, bytes, queue_.stream), "fill memory");
  };
  const OwnMemory own = OwnMemoryOf(/*copies_inputs=*/queue_.limits.fp8_activations);
  RETURN_IF_ERROR(allocate(scratch_, own.scratch));
  RETURN_IF_ERROR(allocate(padded_, own.padded_input));
  RETURN_IF_ERROR(allocate(reordered_, own.reordered_input));
  RETURN_IF_ERROR(allocate(arrivals_, own.arrivals));
  RETURN_IF_ERROR(allocate(norm_scales_, own.norm_scales));
  RETURN_IF_ERROR(allocate(mailboxes_, own.mailboxes));
  RETURN_IF_ERROR(allocate(signal_, own.signal));
  RETURN_IF_ERROR(fill(arrivals_.data(), 0, own.arrivals));
  RETURN_IF_ERROR(fill(mailboxes_.data(), kEmptyMail & 0xff, own.mailboxes));
  queue_.scratch = scratch_.data();
  queue_.arrivals = arrivals_.data();
  queue_.mailboxes = mailboxes_.data();
  queue_.norm_scales = norm_scales_.data();
  queue_.signal = signal_.data();
  return absl::OkStatus();
}

CudaDevice::~CudaDevice() {
  if (stream_) cudaStreamSynchronize(stream_.get());
}

const Queue& CudaDevice::queue() const {
  cudaSetDevice(index_);  // It succeeded in Create. If it fails now, so does the next call.
  return queue_;
}

absl::StatusOr<MemoryInfo> CudaDevice::memory() const {
  queue();
  MemoryInfo info;
  RETURN_IF_ERROR(
      ToStatus(cudaMemGetInfo(&info.free_bytes, &info.total_bytes), "report its memory"));
  // cudaMemGetInfo counts the page cache as used, and a fresh download fills that cache.
  info.free_bytes = std::max(info.free_bytes, AvailableUnifiedMemory(index_));
  info.total_bytes = std::min(info.total_bytes, queue_.limits.memory_bytes);
  info.free_bytes = std::min(info.free_bytes, info.total_bytes - *allocated_bytes_);
  return info;
}

absl::StatusOr<std::shared_ptr<void>> CudaDevice::AllocateBytes(size_t bytes, bool staging) {
  queue();
  void* memory = nullptr;
  if (staging) {
    RETURN_IF_ERROR(ToStatus(cudaMallocHost(&memory, bytes), "allocate pinned host memory"));
    return std::shared_ptr<void>(memory, cudaFreeHost);
  }
  if (bytes > queue_.limits.memory_bytes - *allocated_bytes_) {
    return ToStatus(cudaErrorMemoryAllocation, "allocate GPU memory");
  }
  RETURN_IF_ERROR(ToStatus(cudaMalloc(&memory, bytes), "allocate GPU memory"));
  *allocated_bytes_ += bytes;
  return std::shared_ptr<void>(memory, [bytes, allocated = allocated_bytes_](void* freed) {
    *allocated -= bytes;
    cudaFree(freed);
  });
}

// With memory that is not pinned, CUDA returns only once it is done with the host's side.
absl::Status CudaDevice::Copy(std::span<const std::byte> from, std::span<std::byte> to,
                              cudaMemcpyKind kind) {
  RETURN_IF_ERROR(CheckBuffers("copy", {{"destination", to.size(), from.size()}}));
  return ToStatus(cudaMemcpyAsync(to.data(), from.data(), from.size(), kind, queue().stream),
                  "copy memory");
}

absl::Status CudaDevice::Upload(std::span<const std::byte> host, std::span<std::byte> device) {
  return Copy(host, device, cudaMemcpyHostToDevice);
}

absl::Status CudaDevice::Download(std::span<const std::byte> device, std::span<std::byte> host) {
  return Copy(device, host, cudaMemcpyDeviceToHost);
}

absl::Status CudaDevice::UploadBesideQueue(std::span<const std::byte> host,
                                           std::span<std::byte> device) {
  RETURN_IF_ERROR(CheckBuffers("copy", {{"destination", device.size(), host.size()}}));
  queue();
  for (size_t at = 0; at < host.size(); at += kSidePieceBytes) {
    const size_t bytes = std::min(kSidePieceBytes, host.size() - at);
    std::copy_n(&host[at], bytes, side_staging_.data());
    RETURN_IF_ERROR(ToStatus(cudaMemcpyAsync(&device[at], side_staging_.data(), bytes,
                                             cudaMemcpyHostToDevice, side_stream_.get()),
                             "copy"));
    RETURN_IF_ERROR(ToStatus(cudaStreamSynchronize(side_stream_.get()), "finish a copy"));
  }
  return absl::OkStatus();
}

}  // namespace nibble::cuda
