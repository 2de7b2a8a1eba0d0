#include "kernels/cuda/device/cuda_device.h"

#include <thread>
#include <utility>
#include <vector>

#include "absl/time/clock.h"
#include "base/host_limits.h"
#include "kernels/cuda/attention/attention.h"
#include "kernels/cuda/deltanet/recurrence.h"
#include "kernels/cuda/device/own_memory.h"
#include "kernels/cuda/elementwise/elementwise.h"
#include "kernels/cuda/launch/kernel_set.h"
#include "kernels/cuda/lora/low_rank.h"
#include "kernels/cuda/matmul/gemv/gemv_plan.h"
#include "kernels/cuda/matmul/reorder.h"
#include "kernels/cuda/moe/experts.h"
#include "kernels/cuda/moe/routing.h"
#include "kernels/spec/buffer_check.h"

namespace nibble::cuda {
namespace {

class EventFence : public Fence {
 public:
  EventFence(const CudaDevice& device, cudaEvent_t event) : device_(device), event_(event) {}

  absl::Status Place() override {
    return ToStatus(cudaEventRecord(event_.get(), device_.queue().stream), "record an event");
  }

  // CUDA has no wait with a deadline. In a container the shortest sleep can take a
  // millisecond, which is most of a step.
  absl::StatusOr<bool> Wait(absl::Time deadline) override {
    while (true) {
      const cudaError_t state = cudaEventQuery(event_.get());
      if (state == cudaSuccess) return true;
      if (state != cudaErrorNotReady) return ToStatus(state, "run a step");
      if (absl::Now() >= deadline) return false;

      std::this_thread::yield();
    }
  }

 private:
  const CudaDevice& device_;
  Handle<cudaEvent_t, cudaEventDestroy> event_;
};

class Graph : public Recording {
 public:
  Graph(const CudaDevice& device, cudaGraphExec_t graph) : device_(device), graph_(graph) {}

  absl::Status Replay() override {
    return ToStatus(cudaGraphLaunch(graph_.get(), device_.queue().stream), "launch a graph");
  }

 private:
  const CudaDevice& device_;
  Handle<cudaGraphExec_t, cudaGraphExecDestroy> graph_;
};

// Kernels can share a multiprocessor only if they agree on its split of L1 and shared memory.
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

// What the host's kernel can give to a GPU whose memory it manages: all of an integrated GPU's
// (DGX Spark, Jetson), or the NUMA node that holds a GH200's. Returns 0 for any other GPU.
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
  // The GPU's own limit, since the setting is shared with any other device that is open on it.
  int shared_bytes = 0;
  RETURN_IF_ERROR(ToStatus(
      cudaDeviceGetAttribute(&shared_bytes, cudaDevAttrMaxSharedMemoryPerBlockOptin, index),
      "describe the GPU"));
  for (const Kernel& kernel : KernelSet()) {
    RETURN_IF_ERROR(LoadKernel(kernel.function, shared_bytes));
  }

  cudaStream_t stream;
  RETURN_IF_ERROR(
      ToStatus(cudaStreamCreateWithFlags(&stream, cudaStreamNonBlocking), "create a stream"));
  device->stream_.reset(stream);
  device->queue_ = {.stream = stream, .limits = limits, .sm_sharing = &device->sm_sharing_};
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
  constexpr OwnMemory kOwn = OwnMemoryOf(/*has_column_order=*/false);
  RETURN_IF_ERROR(allocate(scratch_, kOwn.scratch));
  RETURN_IF_ERROR(allocate(padded_, kOwn.padded_input));
  RETURN_IF_ERROR(allocate(arrivals_, kOwn.arrivals));
  RETURN_IF_ERROR(allocate(norm_scales_, kOwn.norm_scales));
  RETURN_IF_ERROR(allocate(mailboxes_, kOwn.mailboxes));
  RETURN_IF_ERROR(allocate(signal_, kOwn.signal));
  RETURN_IF_ERROR(fill(arrivals_.data(), 0, kOwn.arrivals));
  RETURN_IF_ERROR(fill(mailboxes_.data(), kEmptyMail & 0xff, kOwn.mailboxes));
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

absl::StatusOr<std::unique_ptr<Fence>> CudaDevice::MakeFence() {
  queue();
  cudaEvent_t event;
  RETURN_IF_ERROR(
      ToStatus(cudaEventCreateWithFlags(&event, cudaEventDisableTiming), "create an event"));
  return std::make_unique<EventFence>(*this, event);
}

absl::StatusOr<std::unique_ptr<Recording>> CudaDevice::Record(std::function<absl::Status()> work) {
  const cudaStream_t stream = queue().stream;
  RETURN_IF_ERROR(
      ToStatus(cudaStreamBeginCapture(stream, cudaStreamCaptureModeThreadLocal), "begin a graph"));
  const absl::Status recorded = work();
  cudaGraph_t captured = nullptr;
  const absl::Status ended = ToStatus(cudaStreamEndCapture(stream, &captured), "end a graph");
  const Handle<cudaGraph_t, cudaGraphDestroy> owner(captured);
  RETURN_IF_ERROR(recorded);
  RETURN_IF_ERROR(ended);

  cudaGraphExec_t executable;
  RETURN_IF_ERROR(ToStatus(cudaGraphInstantiate(&executable, captured, 0), "build a graph"));
  auto graph = std::make_unique<Graph>(*this, executable);
  RETURN_IF_ERROR(ToStatus(cudaGraphUpload(executable, stream), "upload a graph"));
  return graph;
}

absl::Status CudaDevice::Multiply(const Gemm& gemm) {
  const int columns = gemm.matrix.columns, pitch = RoundUp(columns, kTileColumns);
  const int32_t* order = gemm.column_order;
  if (IsGemmInput(gemm.x, columns) &&
      (order == nullptr ||
       OrdersItsInput(PlanGemm(gemm.matrix, gemm.tokens, queue_.limits), gemm.matrix))) {
    return MultiplyAsItIs(gemm);
  }

  const Array<Bf16>& copy = order != nullptr ? reordered_ : padded_;
  const auto at_once = static_cast<int>(copy.size() / pitch);
  if (at_once == 0) return Invalid("linear: ", columns, " columns are too many to pad");
  for (int first = 0; first < gemm.tokens; first += at_once) {
    Gemm part = gemm.Part(first, std::min(at_once, gemm.tokens - first), columns);
    RETURN_IF_ERROR(ToStatus(
        order != nullptr ? LaunchReorder(queue(), part, part.tokens, order, copy.data())
                         : LaunchPad(queue(), part.x, part.tokens, columns, copy.data(), pitch),
        "prepare an input"));
    part.x = copy.data();
    part.column_order = nullptr;
    RETURN_IF_ERROR(MultiplyAsItIs(part));
  }
  return absl::OkStatus();
}

absl::Status CudaDevice::MultiplyAsItIs(const Gemm& gemm) {
  const GemmPlan plan = PlanGemm(gemm.matrix, gemm.tokens, queue_.limits);
  Gemm launched = gemm;
  // Few blocks share a small matrix, so their rings hold only part of it while they wait.
  if (plan.kind == GemmKind::kMma && gemm.lookahead.chunks == 0 &&
      gemm.matrix.bytes() <= kSmallMatrixBytes) {
    launched.lookahead = Lookahead::Of({gemm.matrix.data, gemm.matrix.bytes()}, kSmallMatrixBytes);
  }
  if (!queue_.limits.pdl) launched.lookahead = {};
  return ToStatus(LaunchGemm(queue(), launched, plan), "launch a matrix product");
}

absl::Status CudaDevice::FuseExperts(const ExpertFusion& fusion,
                                     const std::function<absl::Status()>& work) {
  fusion_ = fusion;
  absl::Status status = work();
  fusion_ = {};
  return status;
}

template <class Params>
absl::Status CudaDevice::Run(const Params& params, const typename Params::Buffers& buffers) {
  const cudaError_t error = Enqueue(queue(), params, buffers);
  return error == cudaSuccess ? absl::OkStatus()
                              : ToStatus(error, absl::StrCat("launch ", Params::kName).c_str());
}

absl::Status CudaDevice::Launch(const AnyOperation& operation) {
  return std::visit([this](const auto& op) { return Run(op.params, op.buffers); }, operation);
}

absl::Status CudaDevice::Run(const LinearPlan& plan, const LinearBuffers& buffers) {
  const LinearParams& params = *plan.spec;
  const bool f32 = params.output == FloatType::kF32;
  return Multiply({.matrix = CudaMatrix::TilesOf(*buffers.weights),
                   .x = buffers.x.data(),
                   .tokens = params.tokens,
                   .epilogue = {.kind = f32 ? Epilogue::Kind::kF32 : Epilogue::Kind::kBf16,
                                .y = buffers.y.data(),
                                .bias = params.has_bias ? buffers.bias.data() : nullptr},
                   .column_order = CudaMatrix::OrderOf(*buffers.weights)});
}

absl::Status CudaDevice::Run(const LowRankParams& params, const LowRankBuffers& buffers) {
  return ToStatus(
      LaunchLowRank(
          queue(),
          {.params = params, .buffers = buffers, .part_rows = {params.rows}, .adds = true}),
      "launch an adapter's product");
}

absl::Status CudaDevice::Run(const EmbeddingParams& params, const EmbeddingBuffers& buffers) {
  return ToStatus(
      LaunchEmbedding(queue(), CudaMatrix::TilesOf(*buffers.weights), params.scale, buffers),
      "launch an embedding lookup");
}

absl::Status CudaDevice::Run(const AttentionParams& params, const AttentionBuffers& buffers) {
  RETURN_IF_ERROR(CheckAlignment(buffers));
  return ToStatus(LaunchAttention(queue(), AttentionOf(params, buffers)), "launch attention");
}

absl::Status CudaDevice::Run(const RecurrenceParams& params, const RecurrenceBuffers& buffers) {
  cudaError_t error = cudaSuccess;
  if (params.decode_rows > 0) error = LaunchRecurrenceDecode(queue(), {params, buffers});
  if (error == cudaSuccess && params.rows > params.decode_rows) {
    error = LaunchRecurrencePrefill(queue(), {params, buffers});
  }
  return ToStatus(error, "launch a recurrence");
}

absl::Status CudaDevice::Run(const SelectedGateUpParams& params,
                             const SelectedGateUpBuffers& buffers) {
  return Enqueue(queue(), params, buffers, fusion_);
}

absl::Status CudaDevice::Run(const SelectedReduceParams& params,
                             const SelectedReduceBuffers& buffers) {
  return Enqueue(queue(), params, buffers, fusion_);
}

absl::Status CudaDevice::Run(const GroupedLinearParams& params,
                             const GroupedLinearBuffers& buffers) {
  return Enqueue(queue(), params, buffers, fusion_);
}

absl::Status CudaDevice::Run(const ExpertCombineParams& params,
                             const ExpertCombineBuffers& buffers) {
  return ToStatus(
      LaunchCombine(queue(), params, {fusion_.parts(), buffers.parts.data(), buffers.places.data()},
                    buffers.routing.data(), fusion_.OutputOr(buffers.y)),
      "launch a sum of experts");
}

}  // namespace nibble::cuda
