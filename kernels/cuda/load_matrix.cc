// CudaDevice::LoadStacked: the stored bytes go to the GPU as they are, and are repacked there.
#include <vector>

#include "kernels/cuda/cuda_device.h"
#include "kernels/cuda/repack.h"
#include "kernels/spec/quantize.h"

namespace nibble::cuda {
namespace {

// Brings sources to the GPU in their stored form, in memory that lives as long as this does.
class Stager {
 public:
  explicit Stager(CudaDevice& device) : device_(device) {}

  absl::StatusOr<StoredMatrix> Stage(const MatrixSource& source) {
    ASSIGN_OR_RETURN(const StoredMatrix stored, source.random ? Generate(source) : Upload(source));
    if (source.quantize == MatrixSource::Quantize::kNo) return stored;

    const MatrixShape shape = source.loaded_shape();
    const size_t scale_bytes = shape.scale_count() * BytesOf(shape.format.type);
    ASSIGN_OR_RETURN(std::byte* const codes, Reserve(shape.data_bytes() + 2 * scale_bytes));
    std::byte* const scales = codes + shape.data_bytes();
    RETURN_IF_ERROR(ToStatus(LaunchQuantize(device_.queue(), stored, source.quantize, codes, scales,
                                            scales + scale_bytes),
                             "quantize a matrix"));
    return StoredMatrix{shape, codes, scales, scales + scale_bytes};
  }

 private:
  absl::StatusOr<std::byte*> Reserve(size_t bytes) {
    ASSIGN_OR_RETURN(memory_.emplace_back(), device_.Allocate<std::byte>(bytes));
    return memory_.back().data();
  }

  absl::StatusOr<StoredMatrix> Generate(const MatrixSource& source) {
    const MatrixShape shape{source.shape.rows, source.shape.columns, WeightFormat::Dense()};
    ASSIGN_OR_RETURN(std::byte* const data, Reserve(shape.data_bytes()));
    RETURN_IF_ERROR(ToStatus(
        LaunchRandomWeights(device_.queue(), *source.random, shape.data_bytes() / sizeof(Bf16),
                            reinterpret_cast<Bf16*>(data)),
        "make random weights"));
    return StoredMatrix{shape, data};
  }

  absl::StatusOr<StoredMatrix> Upload(MatrixSource source) {
    std::vector<std::span<const std::byte>*> views = {&source.data, &source.scales, &source.biases};
    if (source.nested) views.insert(views.end(), {&source.nested->absmax, &source.nested->table});
    size_t bytes = 0;
    for (const auto* view : views) bytes += view->size();
    ASSIGN_OR_RETURN(std::byte * next, Reserve(bytes));
    for (auto* view : views) {
      RETURN_IF_ERROR(device_.Upload(*view, {next, view->size()}));
      *view = {next, view->size()};
      next += view->size();
    }
    return StoredMatrix::Of(source);
  }

  CudaDevice& device_;
  std::vector<Array<std::byte>> memory_;
};

}  // namespace

absl::StatusOr<std::unique_ptr<Matrix>> CudaDevice::LoadStacked(
    std::span<const MatrixSource> sources, RowOrder order) {
  for (const MatrixSource& source : sources) RETURN_IF_ERROR(source.Validate());
  if (!CanStack(sources)) return Invalid("matrices that differ in format cannot be stacked");

  Packer packer = PackerFor(sources, order);
  ASSIGN_OR_RETURN(Array<std::byte> tiles, Allocate<std::byte>(packer.target.bytes()));
  packer.target.data = tiles.data();
  Stager stager(*this);
  for (size_t i = 0; i < sources.size(); ++i) {
    ASSIGN_OR_RETURN(packer.parts[i], stager.Stage(sources[i]));
  }
  RETURN_IF_ERROR(ToStatus(LaunchPack(queue(), packer, tiles.data()), "repack a matrix"));
  // Kernels read weights without waiting for the kernel before them.
  RETURN_IF_ERROR(ToStatus(cudaStreamSynchronize(queue().stream), "repack a matrix"));

  MatrixShape shape = sources.front().loaded_shape();
  shape.rows = packer.target.rows;
  return std::make_unique<CudaMatrix>(shape, packer.target, std::move(tiles));
}

}  // namespace nibble::cuda
