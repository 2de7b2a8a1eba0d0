// With E experts of R rows and C columns, where R counts the gate and the up:
//
//     NAME          [E][C][R], in floats
//     NAME_blocks   [E][R][C / 32][16], in place of NAME: the codes of MXFP4
//     NAME_scales   [E][R][C / 32], beside those
//     NAME_bias     [E][R]
#include "backend/checkpoint/interleaved_banks.h"

#include <vector>

#include "backend/checkpoint/formats.h"
#include "kernels/spec/small_floats.h"

namespace nibble {
namespace {

// Each of these two returns a source of one expert's shape, whose views cover all the experts.

absl::StatusOr<MatrixSource> ReadMxfp4(const TensorTable& tensors, const std::string& name,
                                       const BankShape& shape, int64_t rows) {
  ASSIGN_OR_RETURN(const Tensor* codes, RequireOfType(tensors, name + "_blocks", "U8"));
  ASSIGN_OR_RETURN(const Tensor* scales, tensors.Require(name + "_scales"));
  if (!IsE8m0(*scales)) return RequireOfType(tensors, scales->name, "U8").status();
  const int64_t blocks = shape.columns / kMxGroup;
  RETURN_IF_ERROR(CheckShape(*codes, codes->shape, {shape.experts, rows, blocks, kMxGroup / 2}));
  RETURN_IF_ERROR(CheckShape(*scales, scales->shape, {shape.experts, rows, blocks}));
  return MatrixSource{.shape = {shape.rows, shape.columns, WeightFormat::Table(kMxGroup)},
                      .data = codes->bytes,
                      .scales = scales->bytes,
                      .table = kE2M1,
                      .layout = Layout::kMxfp4};
}

absl::StatusOr<MatrixSource> ReadDense(const TensorTable& tensors, const std::string& name,
                                       const BankShape& shape, int64_t rows) {
  const Tensor& weights = *FindWeights(tensors, name);
  const absl::StatusOr<FloatType> type = FloatTypeOf(weights);
  // A quantizer may or may not have transposed the experts, and square ones would not show it.
  if (!type.ok() || FindScales(tensors, name) != nullptr ||
      tensors.Find(name + ".absmax") != nullptr) {
    return weights.Error("holds interleaved experts in another quantization than MXFP4, which is ",
                         "not supported; use the model's MXFP4, GGUF, MLX or 16-bit checkpoint");
  }
  RETURN_IF_ERROR(CheckShape(weights, weights.shape, {shape.experts, shape.columns, rows}));
  return MatrixSource{.shape = {shape.rows, shape.columns, WeightFormat::Dense(*type)},
                      .data = weights.bytes,
                      .interleaving = {.by_column = true}};
}

}  // namespace

absl::StatusOr<BankSource> ReadInterleavedBank(const TensorTable& tensors, const std::string& name,
                                               const BankShape& shape) {
  const int parts = shape.gated ? 2 : 1;
  const int64_t rows = int64_t{parts} * shape.rows;
  const bool is_dense = FindWeights(tensors, name) != nullptr;
  ASSIGN_OR_RETURN(const MatrixSource all,
                   (is_dense ? ReadDense : ReadMxfp4)(tensors, name, shape, rows));
  std::vector<float> biases;
  if (shape.biased) {
    ASSIGN_OR_RETURN(const Tensor* tensor, tensors.Require(name + "_bias"));
    ASSIGN_OR_RETURN(biases, ReadFloats(*tensor, {shape.experts, rows}));
  }

  BankSource bank;
  for (size_t expert = 0; expert < shape.experts; ++expert) {
    const auto share = [&](std::span<const std::byte> bytes) {
      return bytes.subspan(bytes.size() / shape.experts * expert, bytes.size() / shape.experts);
    };
    for (int part = 0; part < parts; ++part) {
      MatrixSource& source = (part == 0 ? bank.experts : bank.up).emplace_back(all);
      source.data = share(all.data);
      source.scales = share(all.scales);
      source.interleaving.parts = parts;
      source.interleaving.part = part;
      for (int64_t row = part; shape.biased && row < rows; row += parts) {
        bank.biases.push_back(biases[expert * rows + row]);
      }
    }
  }
  return bank;
}

}  // namespace nibble
