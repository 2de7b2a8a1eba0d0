// Loads matrices and banks. The stored bytes go to the GPU as they are, and are repacked there.
#include <algorithm>
#include <cstring>
#include <numeric>
#include <optional>
#include <utility>
#include <vector>

#include "kernels/cuda/device/cuda_device.h"
#include "kernels/cuda/device/own_memory.h"
#include "kernels/cuda/moe/cuda_bank.h"
#include "kernels/cuda/weights/repack.h"
#include "kernels/spec/quantize.h"

namespace nibble::cuda {
namespace {

// Brings sources to the GPU in their stored form and repacks them there. A bank has hundreds of
// matrices, so each reuses the memory of the one before, which the queue's order makes safe.
class Repacker {
 public:
  explicit Repacker(CudaDevice& device) : device_(device) {}

  // `packer` is for these sources, or for any that they could be stacked with.
  absl::Status Pack(Packer packer, std::span<const MatrixSource> sources, std::byte* tiles) {
    used_ = 0;
    uploaded_.reset();
    for (size_t i = 0; i < sources.size(); ++i) {
      ASSIGN_OR_RETURN(packer.parts[i], Stage(sources[i]));
    }
    return ToStatus(LaunchPack(device_.queue(), packer, tiles), "repack a matrix");
  }

  // Products read their weights before their PDL wait, so the repacking must have ended before any
  // is launched.
  absl::Status Finish() {
    return ToStatus(cudaStreamSynchronize(device_.queue().stream), "repack a matrix");
  }

 private:
  absl::StatusOr<StoredMatrix> Stage(const MatrixSource& source) {
    ASSIGN_OR_RETURN(const StoredMatrix stored, source.random ? Generate(source) : Upload(source));
    if (source.quantize == MatrixSource::Quantize::kNo) return stored;

    const MatrixShape shape = source.loaded_shape();
    if (TileFormatFor(shape).has_factors()) return QuantizeRows(stored, shape);
    const size_t scale_bytes = shape.scale_count() * BytesOf(shape.format.type);
    ASSIGN_OR_RETURN(std::byte* const codes, Reserve(shape.data_bytes() + 2 * scale_bytes));
    std::byte* const scales = codes + shape.data_bytes();
    RETURN_IF_ERROR(ToStatus(LaunchQuantize(device_.queue(), stored, source.quantize, codes, scales,
                                            scales + scale_bytes),
                             "quantize a matrix"));
    return StoredMatrix{shape, codes, scales, scales + scale_bytes};
  }

  absl::StatusOr<StoredMatrix> QuantizeRows(const StoredMatrix& dense, const MatrixShape& shape) {
    const bool nvfp4 = shape.format == WeightFormat::Nvfp4();
    const size_t factor_bytes = shape.rows * sizeof(float);
    ASSIGN_OR_RETURN(std::byte* const codes,
                     Reserve(shape.data_bytes() + factor_bytes + shape.scale_count()));
    std::byte *const factors = codes + shape.data_bytes(), *const scales = factors + factor_bytes;
    RETURN_IF_ERROR(ToStatus(LaunchQuantizeRows(device_.queue(), dense, nvfp4, codes, scales,
                                                reinterpret_cast<float*>(factors)),
                             "quantize a matrix"));
    if (!nvfp4) {
      return StoredMatrix{
          .shape = shape, .data = codes, .scales = factors, .layout = Layout::kBytes};
    }
    return StoredMatrix{.shape = shape,
                        .data = codes,
                        .scales = scales,
                        .layout = Layout::kNvfp4,
                        .row_scales = reinterpret_cast<const float*>(factors)};
  }

  absl::StatusOr<std::byte*> Reserve(size_t bytes) {
    if (used_ == memory_.size()) memory_.emplace_back();
    Array<std::byte>& block = memory_[used_++];
    if (block.size() < bytes) {
      if (block.size() > 0) RETURN_IF_ERROR(Finish());
      ASSIGN_OR_RETURN(block, device_.Allocate<std::byte>(bytes));
    }
    return block.data();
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
    // An interleaved gate and its up are one range of the file.
    const std::byte* const host_data = source.data.data();
    if (source.interleaving.parts > 1 && uploaded_ && uploaded_->first == host_data) {
      StoredMatrix stored = uploaded_->second;
      stored.interleaving = source.interleaving;
      return stored;
    }
    const std::vector<int32_t> order = source.ColumnOrder();
    // It goes first, so that it is aligned.
    std::span<const std::byte> ordered = std::as_bytes(std::span(order));
    std::vector<std::span<const std::byte>*> views = {
        &ordered, &source.data, &source.scales, &source.biases, &source.zeros, &source.codebook};
    if (source.nested) views.insert(views.end(), {&source.nested->absmax, &source.nested->table});
    size_t bytes = 0;
    for (const auto* view : views) bytes += view->size();
    ASSIGN_OR_RETURN(std::byte * next, Reserve(bytes));
    for (auto* view : views) {
      RETURN_IF_ERROR(device_.Upload(*view, {next, view->size()}));
      *view = {next, view->size()};
      next += view->size();
    }
    StoredMatrix stored = StoredMatrix::Of(source);
    if (!order.empty()) stored.order = reinterpret_cast<const int32_t*>(ordered.data());
    uploaded_ = {host_data, stored};
    return stored;
  }

  CudaDevice& device_;
  std::vector<Array<std::byte>> memory_;
  size_t used_ = 0;
  // The last part of this matrix that was uploaded: its data on the host, and its copy.
  std::optional<std::pair<const std::byte*, StoredMatrix>> uploaded_;
};

// One expert's matrix: a source, or its gate and its up.
using Parts = std::vector<MatrixSource>;

RowOrder OrderOf(const Parts& parts) {
  return {parts.size() > 1 ? RowOrder::Kind::kPairedParts : RowOrder::Kind::kJoined};
}

// Loads the column orders as [matrices][columns]. The array is empty if no matrix has one.
absl::StatusOr<Array<int32_t>> LoadOrders(CudaDevice& device, const std::vector<Parts>& matrices) {
  std::vector<int32_t> orders;
  bool needed = false;
  for (const Parts& parts : matrices) {
    std::vector<int32_t> order = parts.front().ColumnOrder();
    needed |= !order.empty();
    if (order.empty()) {
      order.resize(parts.front().shape.columns);
      std::iota(order.begin(), order.end(), 0);
    }
    orders.insert(orders.end(), order.begin(), order.end());
  }
  if (!needed) return Array<int32_t>();
  return device.CopyOf<int32_t>(orders);
}

// Loads what Gemm::column_order points at.
absl::StatusOr<Array<int32_t>> LoadOrderAndInverse(CudaDevice& device, const MatrixSource& source) {
  std::vector<int32_t> order = source.ColumnOrder();
  const size_t columns = order.size();
  if (columns == 0) return Array<int32_t>();
  std::vector<uint16_t> inverse(columns);
  for (size_t i = 0; i < columns; ++i) inverse[order[i]] = static_cast<uint16_t>(i);
  order.resize(columns + (columns + 1) / 2);
  std::memcpy(&order[columns], inverse.data(), columns * sizeof(uint16_t));
  return device.CopyOf<int32_t>(order);
}

// `first_part` is 1 if the matrices are the ups of `bank` alone, and otherwise 0.
absl::StatusOr<std::vector<ExpertSet>> LoadSets(CudaDevice& device,
                                                const std::vector<Parts>& experts,
                                                const BankSource& bank, int first_part) {
  std::vector<std::vector<int>> members;
  for (int expert = 0; expert < experts.size(); ++expert) {
    auto alike = std::ranges::find_if(members, [&](const std::vector<int>& set) {
      return std::ranges::equal(experts[set.front()], experts[expert], DecodeAlike);
    });
    (alike == members.end() ? members.emplace_back() : *alike).push_back(expert);
  }

  std::vector<ExpertSet> sets;
  Repacker repacker(device);
  for (const std::vector<int>& list : members) {
    const Parts& first = experts[list.front()];
    const Packer packer = PackerFor(first, OrderOf(first));
    ExpertSet& set = sets.emplace_back(ExpertSet{packer.target});
    ASSIGN_OR_RETURN(set.memory, device.Allocate<std::byte>(list.size() * set.tiles.bytes()));
    set.tiles.data = set.memory.data();
    std::vector<int32_t> indices(experts.size(), -1);
    std::vector<float> biases;
    for (int i = 0; i < list.size(); ++i) {
      indices[list[i]] = i;
      const size_t own =
          bank.biases.size() / experts.size() * list[i] + first_part * bank.shape().rows;
      for (int row = 0; !bank.biases.empty() && row < set.tiles.rows; ++row) {
        biases.push_back(bank.biases[own + packer.order.Source(row, set.tiles.rows)]);
      }
      RETURN_IF_ERROR(
          repacker.Pack(packer, experts[list[i]], set.memory.data() + i * set.tiles.bytes()));
    }
    if (!biases.empty()) {
      ASSIGN_OR_RETURN(set.biases, device.CopyOf<float>(biases));
    }
    if (members.size() > 1) {
      ASSIGN_OR_RETURN(set.indices, device.CopyOf<int32_t>(indices));
    }
  }
  RETURN_IF_ERROR(repacker.Finish());
  return sets;
}

}  // namespace

absl::StatusOr<std::unique_ptr<Matrix>> CudaDevice::LoadStacked(
    std::span<const MatrixSource> sources, RowOrder order, const Handover& handover) {
  for (const MatrixSource& source : sources) RETURN_IF_ERROR(source.Validate());
  if (!CanStack(sources, order)) return Invalid("these matrices cannot be stacked");

  Packer packer = PackerFor(sources, order);
  ASSIGN_OR_RETURN(Array<std::byte> tiles, Allocate<std::byte>(packer.target.bytes()));
  packer.target.data = tiles.data();
  Array<int32_t> part_rows, column_order;
  if (!handover.output_order.empty()) {
    ASSIGN_OR_RETURN(part_rows, CopyOf<int32_t>(handover.output_order));
    packer.part_rows = part_rows.data();
  }
  if (!handover.input_is_ordered) {
    ASSIGN_OR_RETURN(column_order, LoadOrderAndInverse(*this, sources.front()));
  }
  if (column_order.size() > 0 && reordered_.size() == 0) {
    const size_t bytes = OwnMemoryOf(/*copies_inputs=*/true).reordered_input;
    ASSIGN_OR_RETURN(reordered_, Allocate<Bf16>(bytes / sizeof(Bf16)));
  }
  Repacker repacker(*this);
  RETURN_IF_ERROR(repacker.Pack(packer, sources, tiles.data()));
  RETURN_IF_ERROR(repacker.Finish());

  MatrixShape shape = sources.front().loaded_shape();
  shape.rows = packer.target.rows;
  return std::make_unique<CudaMatrix>(shape, packer.target, std::move(tiles),
                                      std::move(column_order));
}

absl::StatusOr<std::unique_ptr<Bank>> CudaDevice::LoadBank(const BankSource& source) {
  RETURN_IF_ERROR(source.Validate());
  auto bank = std::make_unique<CudaBank>(source.shape());
  std::vector<Parts> experts, ups;
  for (size_t i = 0; i < source.experts.size(); ++i) {
    experts.push_back({source.experts[i]});
    if (!source.up.empty()) experts.back().push_back(source.up[i]);
  }
  const auto stacks = [](const Parts& parts) { return CanStack(parts, OrderOf(parts)); };
  if (!source.up.empty() &&
      (bank->shape().rows % 8 != 0 || !std::ranges::all_of(experts, stacks))) {
    for (Parts& parts : experts) {
      ups.push_back({parts.back()});
      parts.pop_back();
    }
  }
  ASSIGN_OR_RETURN(bank->orders, LoadOrders(*this, experts));
  ASSIGN_OR_RETURN(bank->up_orders, LoadOrders(*this, ups));
  ASSIGN_OR_RETURN(bank->sets, LoadSets(*this, experts, source, 0));
  ASSIGN_OR_RETURN(bank->up_sets, LoadSets(*this, ups, source, 1));
  return bank;
}

}  // namespace nibble::cuda
