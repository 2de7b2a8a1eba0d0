#include "backend/checkpoint/byte_formats.h"

#include <algorithm>
#include <cmath>
#include <numeric>
#include <set>

#include "absl/strings/str_join.h"
#include "backend/checkpoint/stacks.h"
#include "base/math.h"
#include "kernels/spec/stored.h"

namespace nibble {
namespace {

// How a tensor of scales covers the rows of a matrix, or of a stack of them.
struct Grid {
  ScaleBlock block;
  int height;  // The number of weight rows after which a new grid starts.

  int rows() const { return CeilDiv(height, block.rows); }
};

// Returns the rows and columns of the scales of one matrix or expert, or nothing for another shape.
std::vector<int64_t> GridSize(const Tensor& scales, const WantedMatrix& wanted) {
  std::vector<int64_t> size = scales.shape;
  if (wanted.is_stack()) {
    if (size.empty() || size[0] != wanted.experts()) return {};
    size.erase(size.begin());
  }
  if (size.size() == 4 && size[1] == 1 && size[3] == 1) return {size[0], size[2]};  // ModelOpt.
  if (size.size() > 2) return {};
  size.resize(2, 1);
  return size;
}

// Returns the blocks that cut a matrix into a grid of that size. The last block of a row or a
// column may be short, so the shapes alone tell a block only if it is part of one row, or the whole
// matrix.
std::set<ScaleBlock> FittingBlocks(int64_t down, int64_t across, int rows, int columns,
                                   const Conventions& conventions) {
  std::set<ScaleBlock> fitting;
  for (const ScaleBlock& block : conventions.BlocksOrDefault()) {
    if (down == CeilDiv<int64_t>(rows, block.rows) &&
        across == CeilDiv<int64_t>(columns, block.columns)) {
      fitting.insert({std::min(block.rows, rows), std::min(block.columns, columns)});
    }
  }
  if (!fitting.empty() || conventions.has_only_blocks) return fitting;
  if (down == 1 && across == 1) return {ScaleBlock{rows, columns}};
  if (down != rows || across < 1 || columns % across != 0) return {};
  return {ScaleBlock{1, static_cast<int>(columns / across)}};
}

absl::StatusOr<Grid> FindGrid(const Tensor& scales, const WantedMatrix& wanted) {
  if (scales.shape.empty() || scales.shape == std::vector<int64_t>{1}) {
    return Grid{{wanted.rows, wanted.columns}, wanted.rows};
  }
  const std::vector<int64_t> size = GridSize(scales, wanted);
  // A fused gate and up have one grid, or else one each.
  for (const int grids : {1, wanted.parts}) {
    if (size.empty() || size[0] % grids != 0) continue;
    const int height = wanted.rows / wanted.experts() / grids;
    const std::set<ScaleBlock> blocks =
        FittingBlocks(size[0] / grids, size[1], height, wanted.columns, wanted.conventions);
    if (blocks.size() == 1) return Grid{*blocks.begin(), height};
    if (blocks.size() > 1) {
      return scales.Error("is ", scales.Describe(), ", which fits several of the block sizes in ",
                          "config.json; quantize the model with one");
    }
  }
  const auto describe = [](std::string* text, const ScaleBlock& block) {
    absl::StrAppend(text, block.rows, " x ", block.columns);
  };
  return scales.Error("is ", scales.Describe(), ", which is not a scale for each ",
                      wanted.conventions.has_only_blocks ? "" : "tensor, row or ", "block of ",
                      absl::StrJoin(wanted.conventions.BlocksOrDefault(), " or ", describe),
                      " in weights of shape [", absl::StrJoin(wanted.shape, ", "),
                      "]; check that config.json belongs to these weights");
}

// Gives `piece` its rows of `scales`, where its weights start at `first_row` of the stack.
void TakeScales(std::span<const std::byte> scales, const Grid& grid, int first_row,
                const WantedMatrix& wanted, MatrixSource& piece) {
  const int rows = piece.shape.rows, offset = first_row % grid.height, block = grid.block.rows;
  const size_t row_bytes = scales.size() / (wanted.rows / grid.height) / grid.rows();
  const auto scales_from = [&](int row) {
    const size_t earlier_grids = first_row / grid.height;
    return scales.subspan((earlier_grids * grid.rows() + (offset + row) / block) * row_bytes);
  };
  if (offset % block == 0 || offset % block + rows <= block) {
    piece.scale_rows = std::min(block, rows);
    piece.scales = scales_from(0).first(CeilDiv(rows, block) * row_bytes);
    return;
  }
  // An up projection starts within the last block of its gate, so it needs lower blocks.
  piece.scale_rows = std::gcd(offset, block);
  std::vector<std::byte>& repeated = wanted.decoded->emplace_back();
  for (int row = 0; row < rows; row += piece.scale_rows) {
    const std::span<const std::byte> next = scales_from(row).first(row_bytes);
    repeated.insert(repeated.end(), next.begin(), next.end());
  }
  piece.scales = repeated;
}

// compressed-tensors has the same tensors beside codes that are not just multiplied by their
// scales.
absl::Status CheckSymmetricAndInOrder(const Tensor& codes, const TensorTable& tensors) {
  const Tensor* zeros = tensors.Find(codes.name + "_zero_point");
  if (zeros != nullptr && !IsAllZero(*zeros)) {
    return zeros->Error("belongs to asymmetric W8A8", kUseEightBits);
  }
  if (const Tensor* order = tensors.Find(codes.name + "_g_idx")) {
    return order->Error("belongs to W8A8 in activation order", kUseEightBits);
  }
  return absl::OkStatus();
}

// A faulty scale for a whole matrix spoils all of it, and is cheap to find.
absl::Status CheckOnlyScale(const MatrixSource& piece, const Tensor& scales) {
  if (piece.scale_rows < piece.shape.rows || piece.shape.format.group < piece.shape.columns) {
    return absl::OkStatus();
  }
  const float scale = StoredMatrix::Of(piece).Scale(0);
  if (std::isfinite(scale) && scale != 0) return absl::OkStatus();
  return scales.Error("holds ", scale,
                      " as a whole matrix's scale; use another checkpoint of the model");
}

}  // namespace

absl::StatusOr<Pieces> ReadFp8OrInt8(const Tensor& codes, const WantedMatrix& wanted) {
  RETURN_IF_ERROR(CheckShape(codes, codes.shape, wanted.shape));
  RETURN_IF_ERROR(CheckSymmetricAndInOrder(codes, wanted.tensors));
  const Tensor* scales = FindScales(wanted.tensors, codes.name);
  if (scales == nullptr) {
    return codes.Error("is ", codes.dtype, ", but has neither ", codes.name, "_scale nor ",
                       codes.name, "_scale_inv beside it; download the model again");
  }
  MatrixSource piece{.layout = IsE8m0(*scales) ? Layout::kBytesE8m0 : Layout::kBytes};
  ASSIGN_OR_RETURN(const FloatType type, IsE8m0(*scales) ? FloatType::kF32 : FloatTypeOf(*scales));
  ASSIGN_OR_RETURN(const Grid grid, FindGrid(*scales, wanted));
  piece.shape = {wanted.piece_rows(), wanted.columns,
                 codes.dtype == "I8" ? WeightFormat::Symmetric(8, grid.block.columns, type)
                                     : WeightFormat::Fp8(grid.block.columns, type)};
  const size_t bytes = piece.shape.data_bytes();
  Pieces pieces;
  for (int index = 0; index < wanted.pieces(); ++index) {
    piece.data = codes.bytes.subspan(index * bytes, bytes);
    TakeScales(scales->bytes, grid, index * piece.shape.rows, wanted, piece);
    RETURN_IF_ERROR(CheckLoadable(piece, codes));
    if (!wanted.conventions.headers_only) RETURN_IF_ERROR(CheckOnlyScale(piece, *scales));
    pieces.push_back(piece);
  }
  return pieces;
}

absl::StatusOr<Pieces> ReadMlxMxfp8(const Tensor& codes, const Tensor& scales,
                                    const WantedMatrix& wanted) {
  RETURN_IF_ERROR(CheckShape(scales, scales.shape, wanted.PackedShape(kMxGroup)));
  return SplitStack({.shape = {wanted.rows, wanted.columns, WeightFormat::Fp8(kMxGroup)},
                     .data = codes.bytes,
                     .scales = scales.bytes,
                     .layout = Layout::kBytesE8m0},
                    codes, wanted);
}

}  // namespace nibble
