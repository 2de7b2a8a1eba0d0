// What is refused of the formats that vLLM serves, and why.
#include "backend/checkpoint/quantization_config.h"
#include "tests/backend/checkpoint/edited.h"
#include "tests/support/status.h"

namespace nibble::test {
namespace {

using testing::AllOf;

const std::string kKey = "model.layers.1.self_attn.k_proj";

absl::StatusOr<Conventions> ConventionsOf(const std::string& settings,
                                          const std::string& beside = "") {
  return ReadConventions(
      JsonNode::Parse(R"({"quantization_config": {)" + settings + "}}", "config.json").value(),
      JsonNode::Parse(beside, kGptqConfigFile).value_or(JsonNode()), JsonNode());
}

TEST(Formats, OthersAreRefusedByTheirConfig) {
  const std::string compressed = R"("quant_method": "compressed-tensors", )";
  const std::string fp8 = R"("quant_method": "fp8", )";
  const std::string modelopt = R"("quant_method": "modelopt", )";
  const std::string auto_round = R"("quant_method": "auto-round", )";
  const std::pair<std::string, const char*> cases[] = {
      {fp8 + R"("fmt": "e5m2")", "\"e5m2\", which is not supported; use an FP8 (E4M3)"},
      {fp8 + R"("expert_dtype": "fp4")", "expert_dtype"},
      {fp8 + R"("weight_block_size": [128, 0])", "weight_block_size is 128 x 0"},
      {fp8 + R"("weight_block_size": [16, 16])", "weight_block_size is 16 x 16"},
      {fp8 + R"("weight_block_size": [128])", "weight_block_size must be"},
      {modelopt + R"("quant_algo": "W4A16_AWQ")", "w4a16_awq"},
      {modelopt + R"("quant_algo": "NVFP4", "group_size": 32)", "group_size is 32"},
      {R"("quant_algo": "MIXED_PRECISION", "quantized_layers": {"a": {"quant_algo": "NVFP4_SVD"}})",
       "nvfp4_svd"},
      {auto_round + R"("bits": 2)", "bits is 2"},
      {auto_round + R"("extra_config": {"lm_head": {"bits": 3}})", "lm_head.bits is 3"},
      {auto_round + R"("data_type": "mx_fp")", "mx_fp"},
      {auto_round + R"("packing_format": "auto_round:fake")", "packing_format"},
      {auto_round + R"("rotation_config": {"block_size": 32})", "rotation_config"},
      {R"("quant_method": "hqq")", "\"hqq\", which is not supported; use an FP8, NVFP4"},
      {R"("quant_method": "bitsandbytes", "load_in_8bit": true)", "8-bit bitsandbytes"},
      {R"("mode": "mxfp6")", "\"mxfp6\""},
      {R"("quant_method": "awq", "version": "GEMV")", "version is \"gemv\""},
      {R"("quant_method": "gptq", "checkpoint_format": "marlin")", "\"marlin\""},
      {compressed + R"("format": "mxfp6-pack-quantized")", "mxfp6"},
      {compressed +
           R"("format": "int-quantized", "config_groups": {"a": {"weights": {"symmetric": false}}})",
       "symmetric is false"},
      {compressed + R"("sparsity_config": {"format": "sparse-24-bitmask"})", "sparse-24"},
      {compressed + R"("transform_config": {"config_groups": {"u": {}}})", "transform_config"},
  };
  for (const auto& [settings, text] : cases) {
    EXPECT_THAT(ConventionsOf(settings).status(),
                AllOf(FailsWith("config.json: "), FailsWith(text)));
  }
}

TEST(Formats, GptqsSecondVersionMayBeNamedInEitherFile) {
  EXPECT_FALSE(ConventionsOf(R"("quant_method": "gptq")", R"({"bits": 4})")->gptq_v2);
  EXPECT_TRUE(ConventionsOf(R"("quant_method": "gptq", "format": "gptq_v2")")->gptq_v2);
  EXPECT_TRUE(ConventionsOf("", R"({"checkpoint_format": "gptq_v2"})")->gptq_v2);
}

TEST(Formats, OthersAreRefusedByTheirTensors) {
  const std::map<std::string, std::string> formats = {{".SCB", "8-bit bitsandbytes"},
                                                      {".pre_quant_scale", "AWQ or SmoothQuant"},
                                                      {".svdquant_lora_a", "SVDQuant"},
                                                      {".weight_g_idx", "activation order"}};
  for (const auto& [suffix, format] : formats) {
    EXPECT_THAT(Edited("qwen3-fp8").Set(kKey + suffix, {"F16", {1}, "ab"}).Open(),
                AllOf(FailsWith(kKey), FailsWith(format + ", which is not supported")));
  }
  for (const char* type : {"F8_E5M2", "F8_E4M3FNUZ"}) {
    Edited::Entry codes = Edited("qwen3-fp8").Get(kKey + ".weight");
    codes.dtype = type;
    EXPECT_THAT(Edited("qwen3-fp8").Set(kKey + ".weight", codes).Open(),
                FailsWith(codes.dtype + " [64, 192], which is not supported"));
  }
  const Edited::Entry int4{"U8", {32, 128}, std::string(32 * 128, 0)};
  EXPECT_THAT(Edited("llama-fp8").Set("model.layers.0.self_attn.k_proj.weight", int4).Open(),
              FailsWith("ModelOpt's INT4"));
  EXPECT_THAT(Edited("llama-f16").Set(kKey + ".weight_scale", {"F16", {1}, "ab"}).Open(),
              FailsWith(kKey + ".weight_scale is beside weights in F16"));
  const auto widened = [](const char* model, const char* suffix, int axis, int times, int over) {
    Edited checkpoint(model);
    Edited::Entry tensor = checkpoint.Get(kKey + suffix);
    tensor.shape[axis] = tensor.shape[axis] * times / over;
    tensor.bytes.resize(tensor.bytes.size() * times / over);
    return checkpoint.Set(kKey + suffix, tensor).Open();
  };
  EXPECT_THAT(widened("llama-mxfp4", ".scales", 1, 4, 1), FailsWith(".scales has shape"));
  EXPECT_THAT(widened("llama-gptq", ".qweight", 0, 3, 4), FailsWith("codes of 3 bits"));
}

TEST(Formats, FaultySideTensorsAreNamed) {
  const std::pair<const char*, std::vector<const char*>> models[] = {
      {"llama-awq", {".qweight", ".qzeros", ".scales"}},
      {"llama-gptq", {".qweight", ".qzeros", ".scales", ".g_idx"}},
      {"llama-w4a16", {".weight_packed", ".weight_scale", ".weight_zero_point"}},
      {"llama-mxfp4", {".weight", ".scales"}},
      {"llama-fp8", {".weight", ".weight_scale"}},
      {"qwen3-fp8", {".weight", ".weight_scale_inv"}},
      {"qwen3-moe-nvfp4", {".weight_packed", ".weight_scale"}}};
  for (const auto& [model, suffixes] : models) {
    for (const char* suffix : suffixes) {
      Edited checkpoint(model);
      const Edited::Entry empty{checkpoint.Get(kKey + suffix).dtype, {0, 0}, ""};
      EXPECT_THAT(checkpoint.Set(kKey + suffix, empty).Open(), FailsWith(kKey + suffix));
    }
  }
  Edited::Entry scales = Edited("llama-gptq").Get(kKey + ".scales");
  scales.shape[0] = 5;
  scales.bytes.resize(scales.shape[1] * 5 * 2);
  EXPECT_THAT(Edited("llama-gptq").Set(kKey + ".scales", scales).Open(),
              FailsWith("5 unequal groups"));
  EXPECT_THAT(Edited("llama-awq").Remove(kKey + ".qzeros").Open(), FailsWith(kKey + ".qzeros"));
  for (const char filler : {'\0', '\x7f', '\xff'}) {
    Edited::Entry groups = Edited("llama-gptq").Get(kKey + ".g_idx");
    std::ranges::fill(groups.bytes, filler);
    EXPECT_THAT(Edited("llama-gptq").Set(kKey + ".g_idx", groups).Open(), FailsWith("its g_idx"));
  }
}

}  // namespace
}  // namespace nibble::test
