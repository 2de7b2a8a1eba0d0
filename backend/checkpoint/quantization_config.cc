#include "backend/checkpoint/quantization_config.h"

#include <algorithm>
#include <string>

#include "absl/strings/ascii.h"
#include "absl/strings/match.h"

namespace nibble {
namespace {

absl::StatusOr<std::string> Word(const JsonNode& node, const char* fallback) {
  ASSIGN_OR_RETURN(const std::string text, node.GetOr<std::string>(fallback));
  return absl::AsciiStrToLower(text);
}

absl::Status Refuse(const JsonNode& node, const std::string& value) {
  const bool eight_bits =
      absl::StrContains(value, "fp8") || value == "float-quantized" || value == "int-quantized";
  return node.Error("is \"", value, "\"", value == "float-quantized" ? " (FP8)" : "",
                    eight_bits ? kUseEightBits : kUseAnother);
}

// Refuses any value but `usual`, which is also the default of an absent key.
absl::Status Expect(const JsonNode& node, const char* usual) {
  ASSIGN_OR_RETURN(const std::string value, Word(node, usual));
  return value == usual ? absl::OkStatus() : Refuse(node, value);
}

// Refuses a bit width or a group size that the kernels lack. Absent keys pass. A group of -1 is a
// whole row.
absl::Status CheckBitsAndGroup(const JsonNode& bits, std::initializer_list<int> supported_bits,
                               const JsonNode& group) {
  ASSIGN_OR_RETURN(const int width, bits.GetOr(4));
  if (std::ranges::count(supported_bits, width) == 0) return bits.Error("is ", width, kUseAnother);
  ASSIGN_OR_RETURN(const int size, group.GetOr(-1));
  return size <= 0 || size % 32 == 0 ? absl::OkStatus() : group.Error("is ", size, kUseAnother);
}

absl::Status CheckMlxFormat(const JsonNode& settings) {
  ASSIGN_OR_RETURN(const std::string mode, Word(settings["mode"], "affine"));
  if (mode != "affine" && mode != "mxfp4") return Refuse(settings["mode"], mode);
  return CheckBitsAndGroup(settings["bits"], {2, 3, 4, 5, 6, 8}, settings["group_size"]);
}

absl::Status CheckBitsandbytesOrMlx(const JsonNode& settings) {
  for (const char* key : {"load_in_8bit", "_load_in_8bit"}) {
    ASSIGN_OR_RETURN(const bool eight_bits, settings[key].GetOr(false));
    if (eight_bits) return settings[key].Error("means 8-bit bitsandbytes", kUseEightBits);
  }
  RETURN_IF_ERROR(CheckMlxFormat(settings));
  // MLX gives a module a format of its own under that module's name.
  ASSIGN_OR_RETURN(const auto members, settings.Members());
  for (const auto& [name, member] : members) {
    if (member.is_object()) RETURN_IF_ERROR(CheckMlxFormat(member));
  }
  return absl::OkStatus();
}

// Refuses any of `keys` that is set, because its value would change what the tensors mean.
absl::Status ExpectNone(const JsonNode& settings, std::initializer_list<const char*> keys) {
  for (const char* key : keys) {
    const JsonNode node = settings[key];
    const bool empty = (node.is_object() || node.is_array()) && node.size() == 0;
    if (node.present() && !empty) return node.Error("is set", kUseAnother);
  }
  return absl::OkStatus();
}

absl::Status CheckAwq(const JsonNode& settings) {
  for (const char* key : {"version", "format", "checkpoint_format"})
    RETURN_IF_ERROR(Expect(settings[key], "gemm"));
  RETURN_IF_ERROR(CheckBitsAndGroup(settings["bits"], {4}, settings["group_size"]));
  return ExpectNone(settings, {"activation", "adapter", "rotation"});
}

absl::Status ReadGptq(const JsonNode& settings, Conventions& conventions) {
  for (const char* key : {"format", "checkpoint_format"}) {
    ASSIGN_OR_RETURN(const std::string format, Word(settings[key], "gptq"));
    if (format != "gptq" && format != "gptq_v2") return Refuse(settings[key], format);
    conventions.gptq_v2 |= format == "gptq_v2";
  }
  RETURN_IF_ERROR(CheckBitsAndGroup(settings["bits"], {4, 8}, settings["group_size"]));
  return ExpectNone(settings, {"activation", "adapter", "rotation"});
}

absl::Status CheckCompressed(const JsonNode& settings) {
  constexpr char kPacked[] = "pack-quantized";
  ASSIGN_OR_RETURN(const std::string format, Word(settings["format"], kPacked));
  if (format != kPacked && format != "mixed-precision") return Refuse(settings["format"], format);
  ASSIGN_OR_RETURN(const auto groups, settings["config_groups"].Members());
  for (const auto& [name, group] : groups) {
    RETURN_IF_ERROR(Expect(group["format"], kPacked));
    const JsonNode weights = group["weights"];
    RETURN_IF_ERROR(Expect(weights["type"], "int"));
    RETURN_IF_ERROR(CheckBitsAndGroup(weights["num_bits"], {4, 8}, weights["group_size"]));
    ASSIGN_OR_RETURN(const std::string strategy, Word(weights["strategy"], "group"));
    if (strategy != "group" && strategy != "channel") return Refuse(weights["strategy"], strategy);
    RETURN_IF_ERROR(ExpectNone(group, {"input_activations", "output_activations"}));
  }
  RETURN_IF_ERROR(Expect(settings["sparsity_config"]["format"], "dense"));
  RETURN_IF_ERROR(ExpectNone(settings, {"moe_sparsity_config"}));
  return ExpectNone(settings["transform_config"], {"config_groups"});
}

absl::Status Read(const JsonNode& settings, const char* usual_method, Conventions& conventions) {
  const JsonNode node = settings["quant_method"];
  ASSIGN_OR_RETURN(const std::string method, Word(node, usual_method));
  if (method.starts_with("bitsandbytes")) return CheckBitsandbytesOrMlx(settings);
  if (method == "awq") return CheckAwq(settings);
  if (method == "gptq") return ReadGptq(settings, conventions);
  if (method == "compressed-tensors") return CheckCompressed(settings);
  if (method == "modelopt") return node.Error("is \"modelopt\" (FP8 or NVFP4)", kUseAnother);
  return Refuse(node, method);
}

}  // namespace

absl::StatusOr<Conventions> ReadConventions(const JsonNode& config, const JsonNode& gptq_config) {
  Conventions conventions;
  for (const JsonNode& level : {config, config["text_config"]}) {
    // MLX names no method, and old versions of transformers named none for bitsandbytes.
    RETURN_IF_ERROR(Read(level["quantization_config"], "bitsandbytes", conventions));
    // MLX itself reads the first of these keys, and early compressed-tensors wrote the second.
    if (level["quantization"].is_object()) {
      RETURN_IF_ERROR(Read(level["quantization"], "bitsandbytes", conventions));
    }
    RETURN_IF_ERROR(Read(level["compression_config"], "compressed-tensors", conventions));
  }
  if (gptq_config.present()) RETURN_IF_ERROR(Read(gptq_config, "gptq", conventions));
  return conventions;
}

}  // namespace nibble
