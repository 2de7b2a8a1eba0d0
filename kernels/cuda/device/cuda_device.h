#pragma once

#include <atomic>
#include <functional>
#include <memory>
#include <span>
#include <string>

#include "kernels/cuda/launch/errors.h"
#include "kernels/cuda/launch/queue.h"
#include "kernels/cuda/matmul/gemm.h"
#include "kernels/cuda/weights/cuda_matrix.h"
#include "kernels/cuda/weights/packing.h"
#include "kernels/spec/device.h"

namespace nibble::cuda {

// A product whose output feeds a matrix with a ColumnOrder can have its rows in that order, so that
// nothing has to be reordered at run time.
struct Handover {
  // For the first product, this is the order of each part's rows.
  std::span<const int32_t> output_order;
  bool input_is_ordered = false;  // The second product then ignores its ColumnOrder.
};

// A GPU with its stream, its scratch memory and every kernel loaded.
class CudaDevice : public Device {
 public:
  static absl::StatusOr<std::unique_ptr<CudaDevice>> Create(int index, std::string name,
                                                            const GpuLimits& limits);
  ~CudaDevice() override;

  // This also makes the GPU current for the calling thread.
  const Queue& queue() const;

  // Loads sources that CanStack as one matrix.
  absl::StatusOr<std::unique_ptr<Matrix>> LoadStacked(std::span<const MatrixSource> sources,
                                                      RowOrder order,
                                                      const Handover& handover = {});
  // This is cuda::Multiply, with the device's memory for copies of the input.
  absl::Status Multiply(const Gemm& gemm) {
    return cuda::Multiply(queue(), gemm, {padded_.span(), reordered_.span()});
  }

  std::string name() const override { return name_; }
  int page_tokens() const override { return kPageTokens; }
  absl::StatusOr<MemoryInfo> memory() const override;
  absl::Status Upload(std::span<const std::byte> host, std::span<std::byte> device) override;
  absl::Status Download(std::span<const std::byte> device, std::span<std::byte> host) override;
  absl::Status UploadBesideQueue(std::span<const std::byte> host,
                                 std::span<std::byte> device) override;
  absl::StatusOr<std::unique_ptr<Fence>> MakeFence() override;
  absl::StatusOr<std::unique_ptr<Recording>> Record(std::function<absl::Status()> work) override;
  absl::StatusOr<std::unique_ptr<Matrix>> Load(const MatrixSource& source) override {
    return LoadStacked({&source, 1}, {});
  }
  absl::StatusOr<std::unique_ptr<Bank>> LoadBank(const BankSource& source) override;

 private:
  CudaDevice(int index, std::string name) : index_(index), name_(std::move(name)) {}

  absl::Status AllocateOwnMemory();
  absl::Status Copy(std::span<const std::byte> from, std::span<std::byte> to, cudaMemcpyKind kind);
  absl::StatusOr<std::shared_ptr<void>> AllocateBytes(size_t bytes, bool staging) override;

  absl::Status Launch(const AnyOperation& operation) override;

  const int index_;
  const std::string name_;
  Handle<cudaStream_t, cudaStreamDestroy> stream_;
  Handle<cudaStream_t, cudaStreamDestroy> side_stream_;  // These two are UploadBesideQueue's.
  Array<std::byte> side_staging_;
  Array<std::byte> scratch_;
  Array<float4> mailboxes_;
  Array<Bf16> padded_, reordered_;
  Array<unsigned> arrivals_, signal_;
  Array<float> norm_scales_;
  SmSharing sm_sharing_;
  Queue queue_{};
  // The allocations share this count, because they may outlive the device.
  const std::shared_ptr<std::atomic<size_t>> allocated_bytes_ =
      std::make_shared<std::atomic<size_t>>(0);
};

}  // namespace nibble::cuda
