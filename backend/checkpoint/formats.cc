#include "backend/checkpoint/formats.h"

#include <algorithm>
#include <bit>
#include <cmath>
#include <cstring>
#include <optional>
#include <string>

#include "absl/strings/str_join.h"
#include "absl/strings/strip.h"
#include "backend/checkpoint/zero_point_formats.h"
#include "kernels/spec/quantize.h"
#include "kernels/spec/stored.h"

namespace nibble {
namespace {

// Tensors whose presence in a module reveals a format that is not supported.
struct ForeignTensor {
  const char *suffix, *format, *advice;
};
constexpr ForeignTensor kForeignTensors[] = {
    {".SCB", "8-bit bitsandbytes", kUseEightBits},
    {".weight_scale_inv", "FP8", kUseEightBits},
    {".weight_global_scale", "NVFP4", kUseAnother},
    {".weight_scale_2", "NVFP4", kUseAnother},
};
constexpr char kAwqOrGptqCodes[] = ".qweight", kCompressedCodes[] = ".weight_packed";

std::string ModuleOf(const std::string& name) {
  return std::string(absl::StripSuffix(name, ".weight"));
}

absl::StatusOr<MatrixSource> ReadDense(const Tensor& weight, const WantedMatrix& wanted) {
  ASSIGN_OR_RETURN(const FloatType type, FloatTypeOf(weight));
  RETURN_IF_ERROR(CheckShape(weight, weight.shape, wanted.shape));
  return MatrixSource{.shape = {wanted.rows, wanted.columns, WeightFormat::Dense(type)},
                      .data = weight.bytes};
}

absl::StatusOr<MatrixSource::Nested> ReadNestedScales(const TensorTable& tensors,
                                                      const std::string& name,
                                                      const JsonNode& state) {
  ASSIGN_OR_RETURN(const Tensor* absmax, RequireOfType(tensors, name + ".nested_absmax", "F32"));
  ASSIGN_OR_RETURN(const Tensor* table, RequireOfType(tensors, name + ".nested_quant_map", "F32"));
  MatrixSource::Nested nested{.absmax = absmax->bytes, .table = table->bytes};
  ASSIGN_OR_RETURN(nested.block, state["nested_blocksize"].Get<int>());
  ASSIGN_OR_RETURN(nested.offset, state["nested_offset"].Get<double>());
  if (!std::isfinite(nested.offset)) return state["nested_offset"].Error("must be finite");
  return nested;
}

// Infers bitsandbytes' quant_state from the sizes of the tensors, for when only the headers are at
// hand.
absl::StatusOr<std::string> GuessState(const WantedMatrix& wanted) {
  ASSIGN_OR_RETURN(const Tensor* absmax, wanted.tensors.Require(wanted.name + ".absmax"));
  const bool nested = absmax->dtype == "U8";
  const uint64_t blocks = std::max<size_t>(1, absmax->bytes.size() / (nested ? 1 : sizeof(float)));
  return absl::StrCat(R"({"shape": [)", absl::StrJoin(wanted.shape, ","), R"(], "blocksize": )",
                      std::bit_ceil(uint64_t{1} * wanted.rows * wanted.columns / blocks),
                      nested ? R"(, "nested_blocksize": 256, "nested_offset": 0})" : "}");
}

// The dtype and shape of `codes` only say how quant_storage labelled the bytes. The matrix's own
// shape is in the JSON text that `state_tensor` holds.
absl::StatusOr<MatrixSource> ReadBitsandbytes(const TensorTable& tensors, const Tensor& codes,
                                              const Tensor& state_tensor,
                                              const WantedMatrix& wanted) {
  const bool guesses = wanted.conventions.headers_only;
  ASSIGN_OR_RETURN(const std::string text,
                   guesses ? GuessState(wanted) : std::string(AsText(state_tensor.bytes)));
  ASSIGN_OR_RETURN(const JsonNode state,
                   JsonNode::Parse(text, state_tensor.file + ": tensor " + state_tensor.name));
  ASSIGN_OR_RETURN(const std::vector<int64_t> shape, ReadSizes(state["shape"]));
  RETURN_IF_ERROR(CheckShape(codes, shape, wanted.shape));
  ASSIGN_OR_RETURN(const int block, state["blocksize"].Get<int>());
  MatrixSource source{.shape = {wanted.rows, wanted.columns, WeightFormat::Table(block)},
                      .data = codes.bytes};

  if (state["nested_blocksize"].present()) {
    ASSIGN_OR_RETURN(source.nested, ReadNestedScales(tensors, wanted.name, state));
  }
  ASSIGN_OR_RETURN(const Tensor* absmax,
                   RequireOfType(tensors, wanted.name + ".absmax", source.nested ? "U8" : "F32"));
  source.scales = absmax->bytes;

  ASSIGN_OR_RETURN(const Tensor* table, RequireOfType(tensors, wanted.name + ".quant_map", "F32"));
  if (table->bytes.size() != sizeof source.table) {
    return table->Error("must have 16 entries, but is ", table->Describe());
  }
  std::memcpy(source.table.data(), table->bytes.data(), sizeof source.table);
  if (guesses && state_tensor.name.ends_with("nf4")) {
    for (int code = 0; code < 16; ++code) source.table[code] = Nf4Value(code);
  }
  return source;
}

absl::StatusOr<MatrixSource> ReadMlxFloats(const Tensor& codes, const Tensor& scales,
                                           const WantedMatrix& wanted) {
  constexpr int kGroup = 32;
  const auto with_columns = [&](int each) {
    std::vector<int64_t> shape = wanted.shape;
    shape.back() = CeilDiv(wanted.columns, each);
    return shape;
  };
  if (codes.shape == with_columns(4)) return codes.Error("is MLX's mxfp8", kUseEightBits);
  if (scales.shape == with_columns(16)) return codes.Error("is MLX's nvfp4", kUseAnother);
  RETURN_IF_ERROR(CheckShape(codes, codes.shape, with_columns(8)));
  RETURN_IF_ERROR(CheckShape(scales, scales.shape, with_columns(kGroup)));
  return MatrixSource{.shape = {wanted.rows, wanted.columns, WeightFormat::Table(kGroup)},
                      .data = codes.bytes,
                      .scales = scales.bytes,
                      .table = kE2M1,
                      .layout = Layout::kMxfp4};
}

// The bit width and the group size follow from the shapes, since the number of columns is known.
absl::StatusOr<MatrixSource> ReadMlx(const TensorTable& tensors, const Tensor& codes,
                                     const std::string& module, const WantedMatrix& wanted) {
  ASSIGN_OR_RETURN(const Tensor* scales, tensors.Require(module + ".scales"));
  if (scales->dtype == "U8") return ReadMlxFloats(codes, *scales, wanted);
  ASSIGN_OR_RETURN(const FloatType type, FloatTypeOf(*scales));
  ASSIGN_OR_RETURN(const Tensor* biases, RequireOfType(tensors, module + ".biases", scales->dtype));

  const auto has_rows = [&](const Tensor& tensor) {
    return tensor.shape.size() == wanted.shape.size() &&
           std::equal(wanted.shape.begin(), wanted.shape.end() - 1, tensor.shape.begin()) &&
           tensor.shape.back() > 0 && tensor.shape.back() <= wanted.columns;
  };
  if (!has_rows(codes) || !has_rows(*scales) || biases->shape != scales->shape ||
      codes.shape.back() * 32 % wanted.columns != 0 || wanted.columns % scales->shape.back() != 0) {
    return codes.Error("is ", codes.Describe(), " with scales ", scales->Describe(), " and biases ",
                       biases->Describe(), ", but config.json implies weights of shape [",
                       absl::StrJoin(wanted.shape, ", "),
                       "]; check that config.json belongs to these weights");
  }
  const auto bits = static_cast<int>(codes.shape.back() * 32 / wanted.columns);
  const auto group = static_cast<int>(wanted.columns / scales->shape.back());
  return MatrixSource{
      .shape = {wanted.rows, wanted.columns, WeightFormat::Affine(bits, group, type)},
      .data = codes.bytes,
      .scales = scales->bytes,
      .biases = biases->bytes};
}

absl::StatusOr<MatrixSource> ReadAnyFormat(const Tensor& weight, const WantedMatrix& wanted) {
  const TensorTable& tensors = wanted.tensors;
  const std::string& module = wanted.module;
  if (weight.name.ends_with(kAwqOrGptqCodes)) return ReadAwqOrGptq(weight, wanted);
  if (weight.name.ends_with(kCompressedCodes)) return ReadCompressed(weight, wanted);
  if (const Tensor* scale = tensors.Find(module + ".weight_scale")) {
    return scale->Error("belongs to FP8 or W8A8", kUseEightBits);
  }
  for (const char* type : {"nf4", "fp4"}) {
    if (const Tensor* state = tensors.Find(wanted.name + ".quant_state.bitsandbytes__" + type)) {
      return ReadBitsandbytes(tensors, weight, *state, wanted);
    }
  }
  if (tensors.Find(wanted.name + ".absmax") != nullptr) {
    return weight.Error("has bitsandbytes' absmax but no quant_state; quantize the model again");
  }
  if (weight.dtype == "U32") return ReadMlx(tensors, weight, module, wanted);
  return ReadDense(weight, wanted);
}

}  // namespace

const Tensor* FindWeights(const TensorTable& tensors, const std::string& name) {
  for (const char* suffix : {kAwqOrGptqCodes, kCompressedCodes}) {
    if (const Tensor* codes = tensors.Find(ModuleOf(name) + suffix)) return codes;
  }
  return tensors.Find(name);
}

absl::StatusOr<MatrixSource> ReadMatrix(const TensorTable& tensors, const Conventions& conventions,
                                        const std::string& name,
                                        const std::vector<int64_t>& shape) {
  const int64_t rows = shape.size() == 3 ? shape[0] * shape[1] : shape[0];
  const WantedMatrix wanted{tensors,
                            conventions,
                            name,
                            ModuleOf(name),
                            shape,
                            static_cast<int>(rows),
                            static_cast<int>(shape.back())};
  for (const auto& [suffix, format, advice] : kForeignTensors) {
    if (const Tensor* foreign = tensors.Find(wanted.module + suffix)) {
      return foreign->Error("belongs to ", format, advice);
    }
  }
  const Tensor* weight = FindWeights(tensors, name);
  if (weight == nullptr) return tensors.Require(name).status();
  ASSIGN_OR_RETURN(const MatrixSource source, ReadAnyFormat(*weight, wanted));
  if (const absl::Status status = source.Validate(); !status.ok()) {
    return weight->Error("cannot be loaded (", status.message(),
                         "); use another checkpoint of the model");
  }
  return source;
}

bool IsMlxConvolution(const Tensor& tensor) {
  return tensor.shape.size() == 3 && tensor.shape[2] == 1;
}

absl::StatusOr<std::vector<float>> ReadVector(const TensorTable& tensors, const VectorSpec& spec) {
  ASSIGN_OR_RETURN(const Tensor* tensor, tensors.Require(spec.name));
  ASSIGN_OR_RETURN(const FloatType type, FloatTypeOf(*tensor));
  std::vector<int64_t> shape = {spec.size};
  if (spec.role == VectorSpec::Role::kConvolution) {
    shape = {spec.size / kConvolutionWidth, 1, kConvolutionWidth};
    if (IsMlxConvolution(*tensor)) std::swap(shape[1], shape[2]);
  }
  RETURN_IF_ERROR(CheckShape(*tensor, tensor->shape, shape));
  std::vector<float> values(spec.size);
  for (int i = 0; i < spec.size; ++i) {
    values[i] = (spec.offset + FloatAt(tensor->bytes.data(), type, i)) * spec.factor;
    if (!std::isfinite(values[i])) {
      return tensor->Error("holds ", values[i], "; use another checkpoint of the model");
    }
  }
  return values;
}

}  // namespace nibble
