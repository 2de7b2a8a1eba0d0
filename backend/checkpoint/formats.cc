#include "backend/checkpoint/formats.h"

#include <algorithm>
#include <cmath>
#include <cstring>
#include <optional>
#include <string>

#include "absl/strings/str_join.h"
#include "absl/strings/strip.h"
#include "kernels/spec/stored.h"

namespace nibble {
namespace {

constexpr char kUseAnother[] =
    ", which is not supported; use a bitsandbytes 4-bit or MLX affine checkpoint of the model, or "
    "its 16-bit one with --quantize";

// Tensors beside a module's weight, or in its place, that only other formats have.
struct ForeignTensor {
  const char *suffix, *format;
};
constexpr ForeignTensor kForeignTensors[] = {
    {".SCB", "8-bit bitsandbytes"},
    {".g_idx", "GPTQ"},
    {".qweight", "AWQ or GPTQ"},
    {".weight_packed", "compressed-tensors"},
    {".weight_scale", "FP8 or compressed-tensors"},
    {".weight_scale_inv", "FP8"},
};

// The matrix, or stack of matrices, that the model calls for.
struct Wanted {
  std::string name;
  std::vector<int64_t> shape;
  int rows, columns;  // Of the whole stack.
};

absl::StatusOr<FloatType> FloatTypeOf(const Tensor& tensor) {
  if (tensor.dtype == "BF16") return FloatType::kBf16;
  if (tensor.dtype == "F16") return FloatType::kF16;
  if (tensor.dtype == "F32") return FloatType::kF32;
  if (tensor.dtype.starts_with("F8")) return tensor.Error("is FP8", kUseAnother);
  return tensor.Error("is ", tensor.Describe(), kUseAnother);
}

absl::Status CheckShape(const Tensor& tensor, const std::vector<int64_t>& found,
                        const std::vector<int64_t>& expected) {
  if (found == expected) return absl::OkStatus();
  return tensor.Error("has shape [", absl::StrJoin(found, ", "), "], but config.json implies [",
                      absl::StrJoin(expected, ", "),
                      "]; check that config.json belongs to these weights");
}

absl::StatusOr<MatrixSource> ReadDense(const Tensor& weight, const Wanted& wanted) {
  ASSIGN_OR_RETURN(const FloatType type, FloatTypeOf(weight));
  RETURN_IF_ERROR(CheckShape(weight, weight.shape, wanted.shape));
  return MatrixSource{.shape = {wanted.rows, wanted.columns, WeightFormat::Dense(type)},
                      .data = weight.bytes};
}

absl::StatusOr<const Tensor*> RequireOfType(const TensorTable& tensors, const std::string& name,
                                            const std::string& dtype) {
  ASSIGN_OR_RETURN(const Tensor* tensor, tensors.Require(name));
  if (tensor->dtype == dtype) return tensor;
  return tensor->Error("must be ", dtype, ", but is ", tensor->dtype, "; quantize the model again");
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

// The dtype and shape of `codes` only say how quant_storage labelled the bytes. The matrix's own
// shape is in the JSON text that `state_tensor` holds.
absl::StatusOr<MatrixSource> ReadBitsandbytes(const TensorTable& tensors, const Tensor& codes,
                                              const Tensor& state_tensor, const Wanted& wanted) {
  ASSIGN_OR_RETURN(const JsonNode state,
                   JsonNode::Parse(AsText(state_tensor.bytes),
                                   state_tensor.file + ": tensor " + state_tensor.name));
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
  return source;
}

// Width and group follow from the shapes, since the number of columns is known.
absl::StatusOr<MatrixSource> ReadMlx(const TensorTable& tensors, const Tensor& codes,
                                     const std::string& module, const Wanted& wanted) {
  ASSIGN_OR_RETURN(const Tensor* scales, tensors.Require(module + ".scales"));
  if (scales->dtype == "U8") {
    return codes.Error("is in one of MLX's float modes (mxfp4, nvfp4 or mxfp8)", kUseAnother);
  }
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

absl::StatusOr<MatrixSource> ReadAnyFormat(const TensorTable& tensors, const Tensor& weight,
                                           const std::string& module, const Wanted& wanted) {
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

absl::StatusOr<MatrixSource> ReadMatrix(const TensorTable& tensors, const std::string& name,
                                        const std::vector<int64_t>& shape) {
  const int64_t rows = shape.size() == 3 ? shape[0] * shape[1] : shape[0];
  const Wanted wanted{name, shape, static_cast<int>(rows), static_cast<int>(shape.back())};
  const std::string module(absl::StripSuffix(wanted.name, ".weight"));
  for (const auto& [suffix, format] : kForeignTensors) {
    if (const Tensor* foreign = tensors.Find(module + suffix)) {
      return foreign->Error("belongs to ", format, kUseAnother);
    }
  }
  ASSIGN_OR_RETURN(const Tensor* weight, tensors.Require(wanted.name));
  ASSIGN_OR_RETURN(const MatrixSource source, ReadAnyFormat(tensors, *weight, module, wanted));
  if (const absl::Status status = source.Validate(); !status.ok()) {
    return weight->Error("cannot be loaded (", status.message(),
                         "); use another checkpoint of the model");
  }
  return source;
}

absl::StatusOr<std::vector<float>> ReadVector(const TensorTable& tensors, const VectorSpec& spec) {
  ASSIGN_OR_RETURN(const Tensor* tensor, tensors.Require(spec.name));
  ASSIGN_OR_RETURN(const FloatType type, FloatTypeOf(*tensor));
  RETURN_IF_ERROR(CheckShape(*tensor, tensor->shape, {spec.size}));
  std::vector<float> values(spec.size);
  for (int i = 0; i < spec.size; ++i) {
    values[i] = (spec.offset + FloatAt(tensor->bytes.data(), type, i)) * spec.factor;
    if (!std::isfinite(values[i])) {
      return tensor->Error("holds ", values[i], "; use another checkpoint of the model");
    }
  }
  return values;
}

absl::Status CheckQuantizationMethod(const JsonNode& config) {
  for (const JsonNode& level : {config, config["text_config"]}) {
    const JsonNode node = level["quantization_config"]["quant_method"];
    // MLX names no method, and old versions of transformers named none for bitsandbytes.
    ASSIGN_OR_RETURN(const std::string method, node.GetOr<std::string>("bitsandbytes"));
    if (!method.starts_with("bitsandbytes")) return node.Error("is \"", method, "\"", kUseAnother);
  }
  return absl::OkStatus();
}

}  // namespace nibble
