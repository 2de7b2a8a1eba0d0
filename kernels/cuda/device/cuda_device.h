#pragma once

#include <atomic>
#include <functional>
#include <memory>
#include <optional>
#include <span>
#include <string>

#include "kernels/cuda/launch/errors.h"
#include "kernels/cuda/launch/queue.h"
#include "kernels/cuda/matmul/gemm.h"
#include "kernels/cuda/weights/packing.h"
#include "kernels/spec/device.h"

namespace nibble::cuda {

class CudaMatrix : public Matrix {
 public:
  CudaMatrix(const MatrixShape& shape, const TiledMatrix& tiles, Array<std::byte> memory,
             Array<int32_t> order)
      : Matrix(shape), tiles_(tiles), memory_(std::move(memory)), order_(std::move(order)) {}

  static const TiledMatrix& TilesOf(const Matrix& matrix) {
    return static_cast<const CudaMatrix&>(matrix).tiles_;
  }
  // As Gemm::column_order.
  static const int32_t* OrderOf(const Matrix& matrix) {
    return static_cast<const CudaMatrix&>(matrix).order_.data();
  }
  size_t bytes() const override { return memory_.size() + order_.span().size_bytes(); }

 private:
  TiledMatrix tiles_;
  Array<std::byte> memory_;
  Array<int32_t> order_;
};

// What a fused mixture folds into the expert kernels, which must run in their usual order.
struct ExpertFusion {
  NormInput norm{};                // On the input of the gated product.
  std::optional<Epilogue> output;  // In place of storing the experts' weighted sum.

  // How the slots' products wait for their sum. As bf16, like any activation, they move half the
  // bytes.
  Epilogue::Kind parts() const { return output ? Epilogue::Kind::kBf16 : Epilogue::Kind::kF32; }
  Epilogue OutputOr(std::span<Bf16> y) const {
    return output.value_or(Epilogue{Epilogue::Kind::kBf16, y.data()});
  }
};

// A product that feeds a matrix with a ColumnOrder can write its results in that order, for free.
struct Handover {
  std::span<const int32_t> output_order;  // That of each part's rows, or empty.
  bool input_is_ordered = false;
};

// A GPU with its stream, its scratch memory and every kernel loaded.
class CudaDevice : public Device {
 public:
  static absl::StatusOr<std::unique_ptr<CudaDevice>> Create(int index, std::string name,
                                                            const GpuLimits& limits);
  ~CudaDevice() override;

  // Also makes this the calling thread's device.
  const Queue& queue() const;

  // Loads sources that CanStack as one matrix.
  absl::StatusOr<std::unique_ptr<Matrix>> LoadStacked(std::span<const MatrixSource> sources,
                                                      RowOrder order,
                                                      const Handover& handover = {});
  // Its x may have any alignment, and has no padding.
  absl::Status Multiply(const Gemm& gemm);
  // Applies `fusion` to the expert kernels that `work` executes.
  absl::Status FuseExperts(const ExpertFusion& fusion, const std::function<absl::Status()>& work);

  std::string name() const override { return name_; }
  int page_tokens() const override { return kPageTokens; }
  absl::StatusOr<MemoryInfo> memory() const override;
  absl::Status Upload(std::span<const std::byte> host, std::span<std::byte> device) override;
  absl::Status Download(std::span<const std::byte> device, std::span<std::byte> host) override;
  absl::StatusOr<std::unique_ptr<Fence>> MakeFence() override;
  absl::StatusOr<std::unique_ptr<Recording>> Record(std::function<absl::Status()> work) override;
  absl::StatusOr<std::unique_ptr<Matrix>> Load(const MatrixSource& source) override {
    return LoadStacked({&source, 1}, {});
  }
  absl::StatusOr<std::unique_ptr<Bank>> LoadBank(const BankSource& source) override;

 private:
  CudaDevice(int index, std::string name) : index_(index), name_(std::move(name)) {}

  absl::Status AllocateOwnMemory();
  absl::Status MultiplyAsItIs(const Gemm& gemm);
  absl::Status Copy(std::span<const std::byte> from, std::span<std::byte> to, cudaMemcpyKind kind);
  absl::StatusOr<std::shared_ptr<void>> AllocateBytes(size_t bytes, bool staging) override;

  absl::Status Launch(const AnyOperation& operation) override;
  // Most kernels go straight to their Enqueue. The overloads are for those that take host work.
  template <class Params>
  absl::Status Run(const Params& params, const typename Params::Buffers& buffers);
  absl::Status Run(const LinearPlan&, const LinearBuffers&);
  absl::Status Run(const LowRankParams&, const LowRankBuffers&);
  absl::Status Run(const EmbeddingParams&, const EmbeddingBuffers&);
  absl::Status Run(const AttentionParams&, const AttentionBuffers&);
  absl::Status Run(const RecurrenceParams&, const RecurrenceBuffers&);
  absl::Status Run(const SelectedGateUpParams&, const SelectedGateUpBuffers&);
  absl::Status Run(const SelectedReduceParams&, const SelectedReduceBuffers&);
  absl::Status Run(const GroupedLinearParams&, const GroupedLinearBuffers&);
  absl::Status Run(const ExpertCombineParams&, const ExpertCombineBuffers&);

  const int index_;
  const std::string name_;
  Handle<cudaStream_t, cudaStreamDestroy> stream_;
  Array<std::byte> scratch_;
  Array<float4> mailboxes_;
  Array<Bf16> padded_, reordered_;  // The first matrix that needs the latter allocates it.
  Array<unsigned> arrivals_, signal_;
  Array<float> norm_scales_;
  SmSharing sm_sharing_;
  Queue queue_{};
  // Shared with the allocations, which may outlive the device.
  const std::shared_ptr<std::atomic<size_t>> allocated_bytes_ =
      std::make_shared<std::atomic<size_t>>(0);
  ExpertFusion fusion_;
};

}  // namespace nibble::cuda
