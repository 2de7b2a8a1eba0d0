#include "backend/checkpoint/stacks.h"

#include <cstring>

#include "kernels/spec/stored.h"

namespace nibble {
namespace {

// Cuts `stack` into `count` matrices, and returns the one at `index`.
MatrixSource Slice(const MatrixSource& stack, int count, size_t index) {
  MatrixSource slice = stack;
  slice.shape.rows /= count;
  const auto share = [&](std::span<const std::byte> bytes) {
    return bytes.subspan(bytes.size() / count * index, bytes.size() / count);
  };
  slice.data = share(stack.data);
  slice.scales = share(stack.scales);
  slice.biases = share(stack.biases);
  if (stack.nested) slice.nested->absmax = share(stack.nested->absmax);
  return slice;
}

}  // namespace

MatrixSource WithDecodedScales(MatrixSource source, DecodedScales& decoded) {
  const StoredMatrix stored = StoredMatrix::Of(source);
  const auto blocks = static_cast<int64_t>(source.shape.scale_count());
  std::vector<std::byte>& scales = decoded.emplace_back(blocks * sizeof(float));
  for (int64_t block = 0; block < blocks; ++block) {
    const float scale = stored.Scale(block * source.shape.format.group);
    std::memcpy(&scales[block * sizeof scale], &scale, sizeof scale);
  }
  source.scales = scales;
  source.nested.reset();
  return source;
}

absl::StatusOr<Pieces> SplitStack(MatrixSource stack, const Tensor& codes,
                                  const WantedMatrix& wanted) {
  RETURN_IF_ERROR(CheckLoadable(stack, codes));
  if (!wanted.is_stack()) return Pieces{stack};
  if (stack.shape.format.kind == WeightFormat::Kind::kTable) {
    const int64_t weights = int64_t{wanted.piece_rows()} * wanted.columns;
    const int64_t block = stack.shape.format.group;
    if (weights % block != 0) {
      return codes.Error("has blocks of ", block, " that span experts of ", weights,
                         " weights; quantize the model with smaller blocks");
    }
    if (stack.nested && weights / block % stack.nested->block != 0) {
      stack = WithDecodedScales(stack, *wanted.decoded);
    }
  }
  Pieces pieces;
  for (int index = 0; index < wanted.pieces(); ++index) {
    pieces.push_back(Slice(stack, wanted.pieces(), index));
  }
  return pieces;
}

}  // namespace nibble
