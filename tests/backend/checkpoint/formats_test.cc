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
      JsonNode::Parse(beside, kGptqConfigFile).value_or(JsonNode()));
}

TEST(Formats, OthersAreRefusedByTheirConfig) {
  const std::string compressed = R"("quant_method": "compressed-tensors", )";
  const std::pair<std::string, const char*> cases[] = {
      {R"("quant_method": "fp8")", "\"fp8\", which is not supported; use a W8A16"},
      {R"("quant_method": "modelopt")", "NVFP4"},
      {R"("quant_method": "hqq")", "\"hqq\", which is not supported; use a 4-bit AWQ"},
      {R"("quant_method": "bitsandbytes", "load_in_8bit": true)", "8-bit bitsandbytes"},
      {R"("mode": "nvfp4")", "\"nvfp4\""},
      {R"("quant_method": "awq", "version": "GEMV")", "version is \"gemv\""},
      {R"("quant_method": "gptq", "checkpoint_format": "marlin")", "\"marlin\""},
      {compressed + R"("format": "float-quantized")", "(FP8)"},
      {compressed + R"("format": "nvfp4-pack-quantized")", "nvfp4"},
      {compressed + R"("config_groups": {"a": {"input_activations": {"num_bits": 8}}})",
       "input_activations"},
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
                                                      {".weight_global_scale", "NVFP4"},
                                                      {".weight_scale_inv", "FP8"},
                                                      {".weight_scale", "W8A8"},
                                                      {".weight", "FP8"}};
  for (const auto& [suffix, format] : formats) {
    EXPECT_THAT(Edited("llama-f16").Set(kKey + suffix, {"F8_E4M3", {1}, "a"}).Open(),
                AllOf(FailsWith(kKey), FailsWith(format + ", which is not supported")));
  }
  const auto widened = [](const char* model, const char* suffix, int axis, int times, int over) {
    Edited checkpoint(model);
    Edited::Entry tensor = checkpoint.Get(kKey + suffix);
    tensor.shape[axis] = tensor.shape[axis] * times / over;
    tensor.bytes.resize(tensor.bytes.size() * times / over);
    return checkpoint.Set(kKey + suffix, tensor).Open();
  };
  EXPECT_THAT(widened("llama-mxfp4", ".scales", 1, 2, 1), FailsWith("nvfp4"));
  EXPECT_THAT(widened("llama-mxfp4", ".weight", 1, 2, 1), FailsWith("mxfp8"));
  EXPECT_THAT(widened("llama-gptq", ".qweight", 0, 3, 4), FailsWith("codes of 3 bits"));
}

TEST(Formats, FaultySideTensorsAreNamed) {
  const std::pair<const char*, std::vector<const char*>> models[] = {
      {"llama-awq", {".qweight", ".qzeros", ".scales"}},
      {"llama-gptq", {".qweight", ".qzeros", ".scales", ".g_idx"}},
      {"llama-w4a16", {".weight_packed", ".weight_scale", ".weight_zero_point"}},
      {"llama-mxfp4", {".weight", ".scales"}}};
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
