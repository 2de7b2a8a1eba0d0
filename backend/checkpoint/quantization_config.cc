#include "backend/checkpoint/quantization_config.h"

#include <algorithm>
#include <string>
#include <vector>

#include "absl/strings/ascii.h"
#include "absl/strings/match.h"

namespace nibble {
namespace {

absl::StatusOr<std::string> Word(const JsonNode& node, const char* fallback) {
  ASSIGN_OR_RETURN(const std::string text, node.GetOr<std::string>(fallback));
  return absl::AsciiStrToLower(text);
}

absl::Status Refuse(const JsonNode& node, const std::string& value) {
  const bool eight_bits = absl::StrContains(value, "fp8") || absl::StrContains(value, "e5m2");
  return node.Error("is \"", value, "\"", eight_bits ? kUseEightBits : kUseAnother);
}

// Returns the value in lower case, and refuses any but `supported`. An absent key is the first.
absl::StatusOr<std::string> OneOf(const JsonNode& node,
                                  std::initializer_list<const char*> supported) {
  ASSIGN_OR_RETURN(std::string value, Word(node, *supported.begin()));
  if (std::ranges::count(supported, value) == 0) return Refuse(node, value);
  return value;
}

absl::Status Expect(const JsonNode& node, const char* usual) {
  return OneOf(node, {usual}).status();
}

// Refuses a bit width or a group size that the kernels lack. Absent keys pass. A group of -1 is a
// whole row, and any other must be a multiple of `unit`.
absl::Status CheckBitsAndGroup(const JsonNode& bits, std::initializer_list<int> supported_bits,
                               const JsonNode& group, int unit = 32) {
  ASSIGN_OR_RETURN(const int width, bits.GetOr(4));
  if (std::ranges::count(supported_bits, width) == 0) return bits.Error("is ", width, kUseAnother);
  ASSIGN_OR_RETURN(const int size, group.GetOr(-1));
  return size <= 0 || size % unit == 0 ? absl::OkStatus() : group.Error("is ", size, kUseAnother);
}

// Reads a list of a block's rows and columns, if it is there.
absl::Status ReadBlock(const JsonNode& node, Conventions& conventions) {
  if (!node.present()) return absl::OkStatus();
  ASSIGN_OR_RETURN(const std::vector<JsonNode> sizes, node.Items());
  if (sizes.size() != 2) return node.Error("must be a number of rows and a number of columns");
  ASSIGN_OR_RETURN(const int rows, sizes[0].Get<int>());
  ASSIGN_OR_RETURN(const int columns, sizes[1].Get<int>());
  if (rows < 1 || columns < 1 || columns % 32 != 0) {
    return node.Error("is ", rows, " x ", columns, kUseEightBits);
  }
  conventions.blocks.insert({rows, columns});
  return absl::OkStatus();
}

absl::Status CheckMlxFormat(const JsonNode& settings) {
  ASSIGN_OR_RETURN(const std::string mode,
                   OneOf(settings["mode"], {"affine", "mxfp4", "mxfp8", "nvfp4"}));
  return CheckBitsAndGroup(settings["bits"], {2, 3, 4, 5, 6, 8}, settings["group_size"],
                           mode == "nvfp4" ? 16 : 32);
}

absl::Status ReadBitsandbytesOrMlx(const JsonNode& settings, Conventions& conventions) {
  for (const char* key : {"load_in_8bit", "_load_in_8bit"}) {
    ASSIGN_OR_RETURN(const bool eight_bits, settings[key].GetOr(false));
    if (eight_bits) return settings[key].Error("means 8-bit bitsandbytes", kUseEightBits);
  }
  RETURN_IF_ERROR(CheckMlxFormat(settings));
  // MLX gives a module a format of its own under that module's name.
  ASSIGN_OR_RETURN(const auto members, settings.Members());
  for (const auto& [name, member] : members) {
    if (!member.is_object()) continue;
    RETURN_IF_ERROR(CheckMlxFormat(member));
    ASSIGN_OR_RETURN(const bool has_global_scale, member["global_scale"].GetOr(false));
    if (has_global_scale) conventions.modules_with_global_scale.insert(name);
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
    ASSIGN_OR_RETURN(const std::string format, OneOf(settings[key], {"gptq", "gptq_v2"}));
    conventions.gptq_v2 |= format == "gptq_v2";
  }
  RETURN_IF_ERROR(CheckBitsAndGroup(settings["bits"], {4, 8}, settings["group_size"]));
  return ExpectNone(settings, {"activation", "adapter", "rotation"});
}

absl::Status CheckAutoRoundLayer(const JsonNode& settings) {
  ASSIGN_OR_RETURN(const int bits, settings["bits"].GetOr(4));
  if (bits >= 16) return absl::OkStatus();
  RETURN_IF_ERROR(OneOf(settings["data_type"], {"int", "int_sym", "int_asym"}).status());
  return CheckBitsAndGroup(settings["bits"], {4, 8}, settings["group_size"]);
}

absl::Status ReadAutoRound(const JsonNode& settings, Conventions& conventions) {
  ASSIGN_OR_RETURN(const std::string packing,
                   OneOf(settings["packing_format"],
                         {"auto_round:auto_gptq", "auto_round:gptq", "auto_round:auto_awq",
                          "auto_round:awq", "auto_round", "auto_round:gptqmodel"}));
  conventions.gptq_v2 |= packing == "auto_round" || packing == "auto_round:gptqmodel";
  RETURN_IF_ERROR(CheckAutoRoundLayer(settings));
  ASSIGN_OR_RETURN(const auto layers, settings["extra_config"].Members());
  for (const auto& [name, layer] : layers) RETURN_IF_ERROR(CheckAutoRoundLayer(layer));
  return ExpectNone(settings, {"rotation_config", "spinquant_config", "hadamard_config"});
}

absl::Status ReadFp8(const JsonNode& settings, Conventions& conventions) {
  RETURN_IF_ERROR(Expect(settings["fmt"], "e4m3"));
  RETURN_IF_ERROR(Expect(settings["expert_dtype"], "fp8"));
  conventions.has_only_blocks |= settings["weight_block_size"].present();
  return ReadBlock(settings["weight_block_size"], conventions);
}

// A fault in these keys is no error, since only an FP8 cache depends on them.
void ReadCacheFormat(const JsonNode& settings, Conventions& conventions) {
  const JsonNode scheme = settings["kv_cache_scheme"];
  const auto differs = [](const JsonNode& node, const char* word) {
    return Word(node, word).value_or("") != word;
  };
  conventions.has_other_cache |= differs(settings["kv_cache_quant_algo"], "fp8");
  if (scheme.is_object()) {
    conventions.has_other_cache |=
        differs(scheme["type"], "float") || scheme["num_bits"].GetOr(8).value_or(0) != 8;
  } else {
    conventions.has_other_cache |= differs(scheme, "fp8");
  }
}

// Reads the settings of a whole model, or of one of its `quantized_layers`.
absl::Status ReadModelOptAlgorithm(const JsonNode& settings, Conventions& conventions) {
  ASSIGN_OR_RETURN(
      const std::string algorithm,
      OneOf(settings["quant_algo"], {"mixed_precision", "fp8", "fp8_per_channel_per_token",
                                     "fp8_pb_wo", "mxfp8", "w8a16", "w8a8_sq_per_channel", "nvfp4",
                                     "w4a16_nvfp4", "mxfp4", "w4a16_mxfp4", "w4a8_mxfp4_fp8"}));
  const JsonNode group = settings["group_size"];
  if (algorithm == "fp8_pb_wo") {
    ASSIGN_OR_RETURN(const int size, group.GetOr(128));
    if (size < 1 || size % 32 != 0) return group.Error("is ", size, kUseEightBits);
    conventions.blocks.insert({size, size});
  } else if (algorithm.ends_with("nvfp4")) {
    ASSIGN_OR_RETURN(const int size, group.GetOr(16));
    if (size != 16) return group.Error("is ", size, kUseAnother);
  }
  return absl::OkStatus();
}

// Its config_groups are not read, since they may contradict the rest.
absl::Status ReadModelOpt(const JsonNode& outer, Conventions& conventions) {
  const JsonNode settings = outer["quantization"].is_object() ? outer["quantization"] : outer;
  ReadCacheFormat(settings, conventions);
  ASSIGN_OR_RETURN(const auto layers, settings["quantized_layers"].Members());
  for (const auto& [name, layer] : layers) {
    RETURN_IF_ERROR(ReadModelOptAlgorithm(layer, conventions));
  }
  return ReadModelOptAlgorithm(settings, conventions);
}

absl::StatusOr<std::string> CompressedFormat(const JsonNode& node) {
  return OneOf(
      node, {"mixed-precision", "pack-quantized", "int-quantized", "float-quantized",
             "naive-quantized", "mxfp8-quantized", "nvfp4-pack-quantized", "mxfp4-pack-quantized"});
}

// Reads the `weights` of one config group.
absl::Status ReadCompressedWeights(const JsonNode& weights, const std::string& format,
                                   Conventions& conventions) {
  ASSIGN_OR_RETURN(const std::string type, OneOf(weights["type"], {"int", "float"}));
  ASSIGN_OR_RETURN(const int bits, weights["num_bits"].GetOr(4));
  RETURN_IF_ERROR(CheckBitsAndGroup(weights["num_bits"], {4, 8}, weights["group_size"],
                                    type == "float" && bits == 4 ? 16 : 32));
  if (format == "pack-quantized") {
    RETURN_IF_ERROR(Expect(weights["type"], "int"));
    return OneOf(weights["strategy"], {"group", "channel"}).status();
  }
  ASSIGN_OR_RETURN(const bool symmetric, weights["symmetric"].GetOr(true));
  if (!symmetric && format != "mixed-precision") {
    return weights["symmetric"].Error("is false in the format ", format, kUseEightBits);
  }
  RETURN_IF_ERROR(
      OneOf(weights["strategy"], {"group", "channel", "tensor", "block", "tensor_group"}).status());
  ASSIGN_OR_RETURN(const int group, weights["group_size"].GetOr(-1));
  if (bits == 8 && group > 0) conventions.blocks.insert({1, group});
  return ReadBlock(weights["block_structure"], conventions);
}

absl::Status ReadCompressed(const JsonNode& settings, Conventions& conventions) {
  RETURN_IF_ERROR(CompressedFormat(settings["format"]).status());
  ReadCacheFormat(settings, conventions);
  ASSIGN_OR_RETURN(const auto groups, settings["config_groups"].Members());
  for (const auto& [name, group] : groups) {
    ASSIGN_OR_RETURN(const std::string format,
                     CompressedFormat((group["format"].present() ? group : settings)["format"]));
    RETURN_IF_ERROR(ReadCompressedWeights(group["weights"], format, conventions));
  }
  RETURN_IF_ERROR(Expect(settings["sparsity_config"]["format"], "dense"));
  RETURN_IF_ERROR(ExpectNone(settings, {"moe_sparsity_config"}));
  return ExpectNone(settings["transform_config"], {"config_groups"});
}

absl::Status Read(const JsonNode& settings, const char* usual_method, Conventions& conventions) {
  const JsonNode node = settings["quant_method"];
  // Some versions of ModelOpt name no method.
  const bool has_algorithm =
      settings["quant_algo"].present() || settings["quantization"].is_object();
  ASSIGN_OR_RETURN(const std::string method, Word(node, has_algorithm ? "modelopt" : usual_method));
  if (method.starts_with("bitsandbytes")) return ReadBitsandbytesOrMlx(settings, conventions);
  if (method == "awq") return CheckAwq(settings);
  if (method == "gptq") return ReadGptq(settings, conventions);
  if (method == "auto-round") return ReadAutoRound(settings, conventions);
  if (method == "fp8" || method == "mxfp8") return ReadFp8(settings, conventions);
  if (method == "mxfp4") return absl::OkStatus();  // The tensors tell everything.
  if (method == "compressed-tensors") return ReadCompressed(settings, conventions);
  if (method.starts_with("modelopt")) return ReadModelOpt(settings, conventions);
  return Refuse(node, method);
}

}  // namespace

absl::StatusOr<Conventions> ReadConventions(const JsonNode& config, const JsonNode& gptq_config,
                                            const JsonNode& modelopt_config) {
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
  RETURN_IF_ERROR(ReadModelOpt(modelopt_config, conventions));
  return conventions;
}

}  // namespace nibble
