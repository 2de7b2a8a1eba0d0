#include "backend/checkpoint/formats.h"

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

absl::StatusOr<MatrixSource> ReadDense(const Tensor& weight, const MatrixSpec& spec) {
  ASSIGN_OR_RETURN(const FloatType type, FloatTypeOf(weight));
  RETURN_IF_ERROR(CheckShape(weight, weight.shape, {spec.rows, spec.columns}));
  return MatrixSource{.shape = {spec.rows, spec.columns, WeightFormat::Dense(type)},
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
                                              const Tensor& state_tensor, const MatrixSpec& spec) {
  ASSIGN_OR_RETURN(const JsonNode state,
                   JsonNode::Parse(AsText(state_tensor.bytes),
                                   state_tensor.file + ": tensor " + state_tensor.name));
  ASSIGN_OR_RETURN(const std::vector<int64_t> shape, ReadSizes(state["shape"]));
  RETURN_IF_ERROR(CheckShape(codes, shape, {spec.rows, spec.columns}));
  ASSIGN_OR_RETURN(const int block, state["blocksize"].Get<int>());
  MatrixSource source{.shape = {spec.rows, spec.columns, WeightFormat::Table(block)},
                      .data = codes.bytes};

  if (state["nested_blocksize"].present()) {
    ASSIGN_OR_RETURN(source.nested, ReadNestedScales(tensors, spec.name, state));
  }
  ASSIGN_OR_RETURN(const Tensor* absmax,
                   RequireOfType(tensors, spec.name + ".absmax", source.nested ? "U8" : "F32"));
  source.scales = absmax->bytes;

  ASSIGN_OR_RETURN(const Tensor* table, RequireOfType(tensors, spec.name + ".quant_map", "F32"));
  if (table->bytes.size() != sizeof source.table) {
    return table->Error("must have 16 entries, but is ", table->Describe());
  }
  std::memcpy(source.table.data(), table->bytes.data(), sizeof source.table);
  return source;
}

// Width and group follow from the shapes, since the number of columns is known.
absl::StatusOr<MatrixSource> ReadMlx(const TensorTable& tensors, const Tensor& codes,
                                     const std::string& module, const MatrixSpec& spec) {
  ASSIGN_OR_RETURN(const Tensor* scales, tensors.Require(module + ".scales"));
  if (scales->dtype == "U8") {
    return codes.Error("is in one of MLX's float modes (mxfp4, nvfp4 or mxfp8)", kUseAnother);
  }
  ASSIGN_OR_RETURN(const FloatType type, FloatTypeOf(*scales));
  ASSIGN_OR_RETURN(const Tensor* biases, RequireOfType(tensors, module + ".biases", scales->dtype));

  const auto has_rows = [&](const Tensor& tensor) {
    return tensor.shape.size() == 2 && tensor.shape[0] == spec.rows && tensor.shape[1] > 0 &&
           tensor.shape[1] <= spec.columns;
  };
  if (!has_rows(codes) || !has_rows(*scales) || biases->shape != scales->shape ||
      codes.shape[1] * 32 % spec.columns != 0 || spec.columns % scales->shape[1] != 0) {
    return codes.Error("is ", codes.Describe(), " with scales ", scales->Describe(), " and biases ",
                       biases->Describe(), ", but config.json implies a matrix of shape [",
                       spec.rows, ", ", spec.columns,
                       "]; check that config.json belongs to these weights");
  }
  const auto bits = static_cast<int>(codes.shape[1] * 32 / spec.columns);
  const auto group = static_cast<int>(spec.columns / scales->shape[1]);
  return MatrixSource{.shape = {spec.rows, spec.columns, WeightFormat::Affine(bits, group, type)},
                      .data = codes.bytes,
                      .scales = scales->bytes,
                      .biases = biases->bytes};
}

absl::StatusOr<MatrixSource> ReadAnyFormat(const TensorTable& tensors, const Tensor& weight,
                                           const std::string& module, const MatrixSpec& spec) {
  for (const char* type : {"nf4", "fp4"}) {
    if (const Tensor* state = tensors.Find(spec.name + ".quant_state.bitsandbytes__" + type)) {
      return ReadBitsandbytes(tensors, weight, *state, spec);
    }
  }
  if (tensors.Find(spec.name + ".absmax") != nullptr) {
    return weight.Error("has bitsandbytes' absmax but no quant_state; quantize the model again");
  }
  if (weight.dtype == "U32") return ReadMlx(tensors, weight, module, spec);
  return ReadDense(weight, spec);
}

}  // namespace

absl::StatusOr<MatrixSource> ReadMatrix(const TensorTable& tensors, const MatrixSpec& spec) {
  const std::string module(absl::StripSuffix(spec.name, ".weight"));
  for (const auto& [suffix, format] : kForeignTensors) {
    if (const Tensor* foreign = tensors.Find(module + suffix)) {
      return foreign->Error("belongs to ", format, kUseAnother);
    }
  }
  ASSIGN_OR_RETURN(const Tensor* weight, tensors.Require(spec.name));
  ASSIGN_OR_RETURN(const MatrixSource source, ReadAnyFormat(tensors, *weight, module, spec));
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
  const JsonNode node = config["quantization_config"]["quant_method"];
  // MLX names no method, and old versions of transformers named none for bitsandbytes.
  ASSIGN_OR_RETURN(const std::string method, node.GetOr<std::string>("bitsandbytes"));
  if (method.starts_with("bitsandbytes")) return absl::OkStatus();
  return node.Error("is \"", method, "\"", kUseAnother);
}

}  // namespace nibble
