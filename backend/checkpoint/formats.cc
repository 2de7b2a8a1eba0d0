#include "backend/checkpoint/formats.h"

#include <algorithm>
#include <bit>
#include <cmath>
#include <cstring>
#include <optional>
#include <string>

#include "absl/strings/str_join.h"
#include "absl/strings/strip.h"
#include "backend/checkpoint/byte_formats.h"
#include "backend/checkpoint/fp4_formats.h"
#include "backend/checkpoint/stacks.h"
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
    {".svdquant_lora_a", "SVDQuant", kUseAnother},
    {".pre_quant_scale", "ModelOpt's AWQ or SmoothQuant", kUseAnother},
};
constexpr char kAwqOrGptqCodes[] = ".qweight", kCompressedCodes[] = ".weight_packed";

std::string ModuleOf(const std::string& name) {
  return std::string(absl::StripSuffix(name, ".weight"));
}

absl::Status NotFinite(const Tensor& tensor, float value) {
  return tensor.Error("holds ", value, "; use another checkpoint of the model");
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

// The bit width and the group size follow from the shapes, since the number of columns is known.
absl::StatusOr<MatrixSource> ReadMlxAffine(const Tensor& codes, const WantedMatrix& wanted) {
  const TensorTable& tensors = wanted.tensors;
  const std::string& module = wanted.module;
  ASSIGN_OR_RETURN(const Tensor* scales, tensors.Require(module + ".scales"));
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

const Tensor* FindBitsandbytesState(const WantedMatrix& wanted) {
  const std::string stem = wanted.name + ".quant_state.bitsandbytes__";
  const Tensor* state = wanted.tensors.Find(stem + "nf4");
  return state != nullptr ? state : wanted.tensors.Find(stem + "fp4");
}

absl::StatusOr<Pieces> ReadAnyFormat(const Tensor& weight, const WantedMatrix& wanted) {
  const TensorTable& tensors = wanted.tensors;
  const auto split = [&](const absl::StatusOr<MatrixSource>& stack) -> absl::StatusOr<Pieces> {
    return stack.ok() ? SplitStack(*stack, weight, wanted) : stack.status();
  };
  if (weight.name.ends_with(kAwqOrGptqCodes)) return split(ReadAwqOrGptq(weight, wanted));
  if (const Tensor* state = FindBitsandbytesState(wanted)) {
    return split(ReadBitsandbytes(tensors, weight, *state, wanted));
  }
  if (tensors.Find(wanted.name + ".absmax") != nullptr) {
    return weight.Error("has bitsandbytes' absmax but no quant_state; quantize the model again");
  }
  if (weight.dtype == "U8") return ReadFp4(weight, wanted);
  if (weight.name.ends_with(kCompressedCodes)) return split(ReadCompressed(weight, wanted));
  if (weight.dtype == "F8_E4M3" || weight.dtype == "I8") return ReadFp8OrInt8(weight, wanted);
  if (weight.dtype == "U32") {
    const Tensor* scales = tensors.Find(wanted.module + ".scales");
    if (scales == nullptr || scales->dtype != "U8") return split(ReadMlxAffine(weight, wanted));
    return weight.shape == wanted.PackedShape(4) ? ReadMlxMxfp8(weight, *scales, wanted)
                                                 : ReadMlxFp4(weight, *scales, wanted);
  }
  ASSIGN_OR_RETURN(const MatrixSource dense, ReadDense(weight, wanted));
  if (const Tensor* scales = FindScales(tensors, weight.name)) {
    return scales->Error("is beside weights in ", weight.dtype, ", and nothing tells whether they ",
                         "have been multiplied by it; use the checkpoint that the quantizer wrote");
  }
  return split(dense);
}

absl::StatusOr<Pieces> ReadPieces(const WantedMatrix& wanted) {
  for (const auto& [suffix, format, advice] : kForeignTensors) {
    if (const Tensor* foreign = wanted.tensors.Find(wanted.module + suffix)) {
      return foreign->Error("belongs to ", format, advice);
    }
  }
  const Tensor* weight = FindWeights(wanted.tensors, wanted.name);
  if (weight == nullptr) return wanted.tensors.Require(wanted.name).status();
  return ReadAnyFormat(*weight, wanted);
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
  ASSIGN_OR_RETURN(const Pieces pieces,
                   ReadPieces({tensors, conventions, name, ModuleOf(name), shape,
                               static_cast<int>(shape[0]), static_cast<int>(shape[1])}));
  return pieces.front();
}

absl::StatusOr<Pieces> ReadStack(const TensorTable& tensors, const Conventions& conventions,
                                 const std::string& name, const BankShape& shape, int parts,
                                 DecodedScales& decoded) {
  const std::vector<int64_t> stacked = {shape.experts, int64_t{parts} * shape.rows, shape.columns};
  return ReadPieces({tensors, conventions, name, ModuleOf(name), stacked,
                     static_cast<int>(stacked[0] * stacked[1]), shape.columns, parts, &decoded});
}

bool IsMlxConvolution(const Tensor& tensor) {
  return tensor.shape.size() == 3 && tensor.shape[2] == 1;
}

absl::StatusOr<std::vector<float>> ReadFloats(const Tensor& tensor,
                                              const std::vector<int64_t>& shape) {
  ASSIGN_OR_RETURN(const FloatType type, FloatTypeOf(tensor));
  RETURN_IF_ERROR(CheckShape(tensor, tensor.shape, shape));
  std::vector<float> values(tensor.bytes.size() / BytesOf(type));
  for (int64_t i = 0; i < std::ssize(values); ++i) {
    values[i] = FloatAt(tensor.bytes.data(), type, i);
    if (!std::isfinite(values[i])) return NotFinite(tensor, values[i]);
  }
  return values;
}

absl::StatusOr<std::vector<float>> ReadVector(const TensorTable& tensors, const VectorSpec& spec) {
  if (spec.constant) return std::vector<float>(spec.size, *spec.constant);
  ASSIGN_OR_RETURN(const Tensor* tensor, tensors.Require(spec.name));
  std::vector<int64_t> shape = {spec.size};
  if (spec.role == VectorSpec::Role::kConvolution) {
    shape = {spec.size / kConvolutionWidth, 1, kConvolutionWidth};
    if (IsMlxConvolution(*tensor)) std::swap(shape[1], shape[2]);
  }
  ASSIGN_OR_RETURN(std::vector<float> values, ReadFloats(*tensor, shape));
  for (float& value : values) {
    value = (spec.offset + value) * spec.factor;
    if (!std::isfinite(value)) return NotFinite(*tensor, value);
  }
  return values;
}

}  // namespace nibble
