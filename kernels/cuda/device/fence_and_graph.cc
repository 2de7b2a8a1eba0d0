// A CudaDevice's Fence, which is a CUDA event, and its Recording, which is a CUDA graph.
#include <thread>

#include "absl/time/clock.h"
#include "kernels/cuda/device/cuda_device.h"

namespace nibble::cuda {
namespace {

class EventFence : public Fence {
 public:
  EventFence(const CudaDevice& device, cudaEvent_t event) : device_(device), event_(event) {}

  absl::Status Place() override {
    return ToStatus(cudaEventRecord(event_.get(), device_.queue().stream), "record an event");
  }

  // CUDA has no wait with a deadline, so this polls. It yields and never sleeps, because in a
  // container the shortest sleep can take a millisecond, which is most of a step.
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

}  // namespace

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

}  // namespace nibble::cuda
