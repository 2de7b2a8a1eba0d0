// GGUF files with one thing changed. weights_test.cc checks the tensors of the whole ones.
#include <cmath>
#include <numbers>
#include <set>

#include "backend/checkpoint/checkpoint.h"
#include "backend/checkpoint/drafter_weights.h"
#include "backend/checkpoint/generation_config.h"
#include "backend/checkpoint/gguf/file_names.h"
#include "backend/checkpoint/gguf/files.h"
#include "backend/checkpoint/weight_files.h"
#include "kernels/spec/gguf_blocks.h"
#include "tests/backend/checkpoint/edited.h"
#include "tests/backend/checkpoint/edited_gguf.h"
#include "tests/support/status.h"

namespace nibble::test {
namespace {

namespace fs = std::filesystem;
using testing::AllOf;
using testing::ElementsAre;
using Strings = std::vector<std::string>;

constexpr auto kAsStored = MatrixSource::Quantize::kNo;

absl::StatusOr<std::unique_ptr<Weights>> OpenModel(const CheckpointSource& source) {
  const std::unique_ptr<Checkpoint> checkpoint = OpenCheckpoint(source);
  ASSIGN_OR_RETURN(const ModelSpec spec, LoadModelSpec(*checkpoint));
  RETURN_IF_ERROR(checkpoint->CheckQuantization());
  return checkpoint->OpenWeights(spec, kAsStored);
}

class Gguf : public testing::Test {
 protected:
  static EditedGguf Qwen2() { return EditedGguf("qwen2-gguf"); }

  absl::Status Open(const std::string& bytes) const {
    WriteFile(path_, bytes);
    return OpenModel(path_).status();
  }
  absl::Status Open(const EditedGguf& file) const { return Open(file.Bytes()); }
  absl::StatusOr<ModelSpec> SpecOf(const EditedGguf& file, const char* overrides = "") const {
    return LoadModelSpec(*OpenCheckpoint({file.Write(folder_), overrides}));
  }
  // The message names the file too.
  auto Refused(const std::string& text) const {
    return AllOf(FailsWith(path_.string()), FailsWith(text));
  }

  const TempFolder folder_;
  const fs::path path_ = folder_.path() / "model.gguf";
};

TEST_F(Gguf, EveryTypeOfBlockDecodesAsInGgufPy) {
  ASSERT_OK_AND_ASSIGN(const gguf::Files files, gguf::Files::Open(DataPath("blocks.gguf")));
  std::set<GgufType> types;
  for (const auto& [name, tensor] : files.tensors()) {
    EXPECT_EQ(tensor.type_name(), name);
    const auto rows = static_cast<int>(tensor.shape[0]), size = static_cast<int>(tensor.shape[1]);
    const MatrixSource source = GgufMatrix(GgufType(tensor.type), rows, size, tensor.bytes);
    ASSERT_OK(source.Validate());
    const std::vector<float> weights = Decode(source);
    const std::vector<double> expected = files.KeysUnder("fingerprints.").Numbers(name);
    ASSERT_EQ(expected.size(), rows);
    for (int row = 0; row < rows; ++row) {
      const std::span<const float> values = std::span(weights).subspan(row * size, size);
      EXPECT_NEAR(Fingerprint(values), expected[row], 1e-3) << name << ", row " << row;
    }
    types.insert(source.gguf_type);
  }
  EXPECT_EQ(types.size(), GgufTypes().size());
}

TEST_F(Gguf, AFileThatIsCutAnywhereIsTruncated) {
  const std::string whole = Qwen2().Bytes();
  ASSERT_OK(Open(whole));
  for (size_t size = 0; size + 32 < whole.size(); size += 1 + size / 8) {
    EXPECT_THAT(Open(whole.substr(0, size)), Refused("is truncated")) << size;
  }
  EXPECT_THAT(Open(whole.substr(0, whole.size() - 33)), Refused("end before tensor token_embd"));
}

TEST_F(Gguf, AHeaderThatIsFaultyOrPastALimitIsNamed) {
  const auto count = [](uint64_t value) { return Field(value); };
  const auto start = [&](uint64_t tensors, uint64_t keys) {
    return "GGUF" + Field(3) + count(tensors) + count(keys);
  };
  const std::string key = start(0, 1) + Field("a\n"), list = key + Field(EditedGguf::kList);
  const auto tensor = [&](const char* name, uint64_t size, int type, uint64_t offset) {
    return Field(name) + Field(1) + count(size) + Field(type) + count(offset);
  };
  const std::string data(256, 0), byte_key = Field("a") + Field(0) + "x";
  const std::pair<std::string, const char*> cases[] = {
      {"{}", "is not a GGUF file"},
      {"version https://git-lfs.github.com/spec/v1", "Git LFS pointer"},
      {"GGUF" + Field(1), "GGUF version 1"},
      {"GGUF" + Field(3 << 24), "big-endian"},
      {start(65537, 0), "65537 tensors, but the limit is 65536"},
      {start(0, UINT64_MAX), "keys, but the limit is 65536"},
      {start(0, 1) + count(1025), "bytes in one name, but the limit is 1024"},
      {key + Field(8) + count(UINT64_MAX), "more than 64 MiB"},
      {list + Field(0) + count(1 << 30), "items in one list, but the limit is 4194304"},
      {list + Field(EditedGguf::kList) + count(1), "key a\\n is a list of lists"},
      {key + Field(13), "unknown type 13"},
      {start(0, 2) + byte_key + byte_key, "has key a twice"},
      {start(0, 1) + Field("general.alignment") + Field(4) + Field(0), "power of two"},
      {start(1, 0) + Field("t") + Field(5), "5 dimensions"},
      {start(1, 0) + tensor("t", uint64_t{1} << 62, 0, 0), "impossible size"},
      {start(1, 0) + tensor("t", 32, 12, 0), "not whole blocks of Q4_K"},
      {start(1, 0) + tensor("t", 1, 0, UINT64_MAX - 31) + data, "end before tensor t"},
      {start(1, 0) + tensor("t", 1, 0, 4) + data, "tensor t is not aligned"},
      {start(2, 0) + tensor("t", 9, 0, 0) + tensor("u", 1, 0, 32) + data, "u overlaps"},
      {start(2, 0) + tensor("t", 1, 0, 0) + tensor("t", 1, 0, 32) + data, "tensor t twice"},
  };
  for (const auto& [bytes, text] : cases) EXPECT_THAT(Open(bytes), Refused(text));
}

TEST_F(Gguf, WhatIsNotBuiltIsRefusedByName) {
  EXPECT_THAT(Open(Qwen2().Set("general.architecture", "mamba2")), Refused("is \"mamba2\""));
  EXPECT_THAT(Open(Qwen2().Set("general.type", "adapter")), Refused("is \"adapter\""));
  EXPECT_THAT(Open(Qwen2().Set("prism.hadamard.version", 1)), Refused("prism.hadamard.version"));
  EXPECT_THAT(Open(Qwen2().Set("qwen2.rope.scaling.type", "longrope")), Refused("\"longrope\""));
  EXPECT_THAT(Open(Qwen2().Set("qwen2.attention.head_count", std::vector{2, 1})),
              Refused("head_count must be one number"));
  for (const std::string key :
       {"attn_logit_softcapping", "rope.dimension_count", "attention.value_length", "expert_count",
        "attention.sliding_window", "rope.scaling.attn_factor"}) {
    EXPECT_THAT(Open(Qwen2().Set("qwen2." + key, 8)), Refused("key qwen2." + key));
  }
  EXPECT_THAT(Open(Qwen2().Set("qwen2.attention.causal", 0)), Refused("attention.causal"));
  EXPECT_THAT(Open(Qwen2().Set("qwen2.rope.scaling.yarn_attn_factor", 0.9f)), Refused("below 1"));
  EXPECT_OK(Open(Qwen2().Set("qwen2.attention.causal", 1).Set("uploader.note", "Hello")));

  EXPECT_THAT(Open(Qwen2().SetFloats("blk.0.ffn_up.scale", {2})),
              Refused("tensor blk.0.ffn_up.scale has no place"));
  EditedGguf file = Qwen2();
  file.tensors["blk.1.ffn_up.weight"].type = EditedGguf::kIq2S;
  EXPECT_THAT(Open(file), Refused("tensor blk.1.ffn_up.weight has type IQ2_S"));
  EXPECT_OK(SpecOf(file));  // Random weights need no more.
}

TEST_F(Gguf, KeysAndTensorsMustAgree) {
  EXPECT_THAT(Open(Qwen2().Remove("qwen2.context_length")), Refused("context_length is missing"));
  EXPECT_THAT(Open(Qwen2().Set("qwen2.block_count", "two")), Refused("must hold finite numbers"));
  EXPECT_THAT(Open(Qwen2().Set("qwen2.rope.freq_base", NAN)), Refused("must hold finite numbers"));
  EXPECT_THAT(Open(Qwen2().Set("qwen2.block_count", 3)), Refused("has no tensor blk.2."));
  EXPECT_THAT(Open(Qwen2().Set("qwen2.block_count", 1)), Refused("has no place"));
  EXPECT_THAT(Open(Qwen2().Set("qwen2.feed_forward_length", 96)), Refused("imply [96, 64]"));
  EXPECT_THAT(Open(Qwen2().Remove("blk.1.attn_qkv.bias")), Refused("has no tensor blk.1.attn_q"));
  EXPECT_THAT(Open(Qwen2().SetFloats("output_norm.weight", std::vector(64, INFINITY))),
              Refused("holds inf"));
}

TEST_F(Gguf, AnyShardOpensTheModelAndAFaultyOneIsNamed) {
  const auto shard = [&](int number) {
    return folder_.path() / absl::StrCat("model-0000", number, "-of-00003.gguf");
  };
  fs::copy(ModelFolder("llama-gguf"), folder_.path());
  for (const int number : {1, 2, 3}) EXPECT_OK(OpenModel(shard(number)));
  fs::copy(shard(1), path_);
  EXPECT_THAT(OpenModel(path_), Refused("is shard 1 of 3, but its name says that it is whole"));

  const std::string name = shard(2).filename();
  const EditedGguf second("llama-gguf", name);
  const auto with_second = [&](const EditedGguf& file) {
    file.Write(folder_, name);
    return OpenModel(shard(3)).status();
  };
  EXPECT_OK(with_second(second));
  EXPECT_THAT(with_second(EditedGguf(second).Set("split.no", 2)),
              FailsWith(name + " is shard 3 of 3"));
  EXPECT_THAT(with_second(EditedGguf(second).Set("split.tensors.count", 99)),
              FailsWith(name + " is a shard of another model"));
  EXPECT_THAT(with_second(EditedGguf(second).SetFloats("output_norm.weight", {1})),
              AllOf(FailsWith("tensor output_norm.weight is in"), FailsWith(name)));
  EXPECT_THAT(with_second(EditedGguf(second).Remove(second.tensors.begin()->first)),
              FailsWith("tensors, but it states"));
  fs::remove(shard(2));
  EXPECT_THAT(OpenModel(shard(1)), FailsWith(name + " is missing"));
}

TEST_F(Gguf, AFileThatIsTruncatedDuringTheLoadIsNoticed) {
  ASSERT_OK_AND_ASSIGN(const ModelSpec spec, SpecOf(Qwen2()));
  ASSERT_OK_AND_ASSIGN(const auto weights, OpenModel(path_));
  ASSERT_OK_AND_ASSIGN(const MatrixSource embedding, weights->Matrix(spec.embedding));
  EXPECT_OK(weights->CheckUnchanged());
  fs::resize_file(path_, 100);
  EXPECT_EQ(Fingerprint(Decode(embedding)), 0);
  EXPECT_THAT(weights->CheckUnchanged(), Refused("during the load"));
}

TEST_F(Gguf, RopeFactorsGiveTheFrequenciesThatTheyDivide) {
  struct Case {
    int dim;
    float theta, factor, context, low, high;
  };
  // After Llama 3.1 and 3.2 come scalings with one pair in between, with none, with no pair that
  // is left alone, and with none that is fully divided.
  const Case cases[] = {{128, 5e5, 8, 8192, 1, 4}, {64, 5e5, 32, 8192, 1, 4},
                        {16, 5e5, 8, 8192, 1, 4},  {128, 5e5, 16, 8192, 1, 1},
                        {64, 1e4, 8, 16, 1, 4},    {64, 100, 8, 1024, 1, 4}};
  EditedGguf file = Qwen2().Set("qwen2.rope.scaling.type", "none");
  for (const auto& [dim, theta, factor, context, low, high] : cases) {
    std::vector<float> factors;  // In fp32, as the converter has them.
    for (int pair = 0; pair < dim / 2; ++pair) {
      const float turns =
          context / std::pow(theta, 2.f * pair / dim) / 2 / std::numbers::pi_v<float>;
      const float share = (turns - low) / (high - low);
      factors.push_back(turns > high  ? 1
                        : turns < low ? factor
                                      : 1 / ((1 - share) / factor + share));
    }
    file.Set("qwen2.attention.key_length", dim).Set("qwen2.attention.value_length", dim);
    file.Set("qwen2.rope.freq_base", theta).SetFloats("rope_freqs.weight", factors);
    ASSERT_OK_AND_ASSIGN(const ModelSpec spec, SpecOf(file));
    EXPECT_EQ(spec.max_context, 2048);
    const std::vector<double> frequencies = spec.layers[1].attention().rotation.Frequencies();
    ASSERT_EQ(frequencies.size(), factors.size());
    for (int pair = 0; pair < dim / 2; ++pair) {
      EXPECT_NEAR(frequencies[pair] * factors[pair] * std::pow(theta, 2.0 * pair / dim), 1, 3e-6);
    }
    factors[1] *= 1.001f;
    EXPECT_THAT(SpecOf(file.SetFloats("rope_freqs.weight", factors)),
                Refused("rope_freqs.weight holds a RoPE scaling that is neither"))
        << dim << " " << theta;
  }
  EXPECT_THAT(SpecOf(Qwen2().SetFloats("rope_freqs.weight", std::vector(16, 2.f))),
              Refused("together with the key rope.scaling.factor"));
}

TEST_F(Gguf, WhatTheConverterLeavesOutIsFilledIn) {
  EditedGguf gemma("gemma3-gguf");
  gemma.Set("gemma3.block_count", 62).Set("gemma3.attention.head_count", 4);
  ASSERT_OK_AND_ASSIGN(const ModelSpec largest, SpecOf(gemma));
  EXPECT_EQ(largest.layers[0].attention().scale, 0.25f);  // A head has 32 elements, and not 64 / 4.

  EditedGguf qwen("qwen3.5-gguf");
  qwen.Set("qwen35.full_attention_interval", 1);
  EXPECT_TRUE(SpecOf(qwen).value().layers[0].has_recurrence());  // The list wins.
  qwen.Remove("qwen35.attention.recurrent_layers");
  EXPECT_FALSE(SpecOf(qwen).value().layers[0].has_recurrence());

  EditedGguf mixtral("mixtral-gguf");
  const auto window = [&](const char* overrides) {
    return SpecOf(mixtral, overrides).value().layers[0].attention().window;
  };
  EXPECT_EQ(window(""), 0);
  EXPECT_EQ(window(R"({"sliding_window": 7})"), 7);
  mixtral.Set("llama.attention.sliding_window", 9);
  EXPECT_EQ(window(""), 9);

  mixtral.Remove("llama.attention.sliding_window");
  mixtral.Set("llama.block_count", 32).Set("llama.feed_forward_length", 14336);
  mixtral.Set("llama.context_length", 32768).Set("llama.rope.freq_base", 1e4f);
  EXPECT_EQ(window(""), 4096);
  mixtral.Set("llama.rope.freq_base", 1e6f);
  EXPECT_EQ(window(""), 0);
}

TEST_F(Gguf, ATemplateGetsTheTokenizersBosOnce) {
  const auto read = [&](const char* model, bool adds_bos, const char* text) {
    EditedGguf file(model);
    file.SetFlag("tokenizer.ggml.add_bos_token", adds_bos).Set("tokenizer.chat_template", text);
    return OpenCheckpoint(file.Write(folder_))->Templates().value().usual.text;
  };
  EXPECT_EQ(read("gemma3-gguf", true, "turns"), "{{ bos_token }}turns");
  EXPECT_EQ(read("gemma3-gguf", true, "{{- bos_token }}turns"), "{{- bos_token }}turns");
  EXPECT_EQ(read("gemma3-gguf", false, "turns"), "turns");
  EXPECT_EQ(read("gemma4-gguf", false, "turns"), "{{ bos_token }}turns");
}

TEST_F(Gguf, TheKeysOfATowerAreSkipped) {
  EXPECT_OK(
      Open(Qwen2().Set("qwen2.vision.block_count", 27).Set("qwen2.mm.tokens_per_image", 256)));
}

TEST_F(Gguf, Mistral3IsReadAsLlamaIs) {
  EditedGguf file("mixtral-gguf");
  const auto queries = [&] {
    const MatrixSpec spec = SpecOf(file).value().layers[0].attention().query.weight;
    const std::unique_ptr<Weights> weights = OpenModel(file.Write(folder_)).value();
    return Decode(weights->Matrix(spec).value());
  };
  const std::vector<float> as_llama = queries();
  file.RenameKeys("llama.", "mistral3.").Set("general.architecture", "mistral3");
  EXPECT_EQ(queries(), as_llama);
  file.Set("mistral3.attention.temperature_scale", 0.1f);
  EXPECT_THAT(SpecOf(file), Refused("temperature_scale"));
}

TEST_F(Gguf, GptOssDoesNotTruncateYarnThoughItsFileIsOlderThanTheKey) {
  EditedGguf file("gpt-oss-gguf");
  file.Remove("gpt-oss.rope.scaling.yarn_truncate");
  EXPECT_FALSE(SpecOf(file).value().layers[0].attention().rotation.scaling.truncate);
}

TEST_F(Gguf, TheDefaultsAndTheTemplatesComeFromTheKeys) {
  EditedGguf file = Qwen2();
  EXPECT_TRUE(absl::IsNotFound(OpenCheckpoint(file.Write(folder_))->Templates().status()));
  file.Set("tokenizer.ggml.tokens", Strings{"<|im_end|>", "<s>", "</s>", "<eos>", "<e>", "<|a|>"})
      .Set("tokenizer.ggml.token_type", std::vector{4, 3, 3, 1, 3, 3})
      .Set("tokenizer.ggml.eot_token_id", 4)
      .Set("tokenizer.ggml.padding_token_id", -1)
      .Set("tokenizer.ggml.suppress_tokens", std::vector{1, 5})
      .Set("tokenizer.chat_template", "usual")
      .Set("tokenizer.chat_template.tool_use", "tools")
      .Set("general.sampling.temp", 0.6f)
      .Set("general.sampling.top_k", 20)
      .Set("general.sampling.penalty_repeat", 1.1f)
      .Set("general.sampling.mirostat", 2);
  const std::unique_ptr<Checkpoint> checkpoint = OpenCheckpoint(file.Write(folder_));
  ASSERT_OK_AND_ASSIGN(const GenerationConfig config, LoadGenerationConfig(*checkpoint));
  EXPECT_THAT(config.eos_tokens, ElementsAre(0, 2, 4));
  EXPECT_THAT(config.suppress_tokens, ElementsAre(1, 5));
  EXPECT_EQ(config.sampling.temperature, 0.6f);
  EXPECT_EQ(config.sampling.top_k, 20);
  EXPECT_EQ(config.sampling.repetition_penalty, 1.1f);
  EXPECT_EQ(config.sampling.top_p, std::nullopt);
  EXPECT_THAT(config.ignored_keys, ElementsAre("mirostat"));
  ASSERT_OK_AND_ASSIGN(const TemplateSources templates, checkpoint->Templates());
  EXPECT_EQ(templates.usual.text, "usual");
  EXPECT_EQ(templates.with_tools.value().text, "tools");
  ASSERT_OK_AND_ASSIGN(const auto named, checkpoint->SpecialTokens());
  EXPECT_EQ(named.at("bos_token"), "<s>");
  EXPECT_EQ(named.at("eos_token"), "</s>");
  EXPECT_FALSE(named.contains("pad_token"));
}

// Returns the squared distance between two vectors, over the squared length of the second.
double Error(const std::vector<float>& actual, const std::vector<float>& expected) {
  double errors = 0, squares = 0;
  for (size_t i = 0; i < expected.size(); ++i) {
    errors += std::pow(actual.at(i) - expected[i], 2);
    squares += std::pow(expected[i], 2);
  }
  return errors / squares;
}

TEST_F(Gguf, TheMtpLayerIsTheOneThatWasConverted) {
  // The second is quantized to 5 bits or more.
  for (const auto& [model, layer, tolerance] :
       {std::tuple("qwen3.5-gguf-bf16", "mtp", 0.0), {"qwen3.5-moe-gguf", "mtp-moe", 0.01}}) {
    const auto checkpoint = OpenCheckpoint(ModelFolder(model) / "model.gguf");
    ASSERT_OK_AND_ASSIGN(const DrafterSpec spec, MtpOf(LoadModelSpec(*checkpoint).value()));
    ASSERT_OK_AND_ASSIGN(const auto ours, checkpoint->OpenDrafterWeights(spec));
    ASSERT_OK_AND_ASSIGN(TensorTable tensors,
                         TensorTable::Open(DataPath("drafters") / layer, Strings{kMtpFile}));
    ASSERT_OK_AND_ASSIGN(const auto original, OpenStoredDrafter(std::move(tensors), {}, spec, ""));
    for (const MatrixSpec& each : spec.Matrices()) {
      EXPECT_LE(Error(Decode(ours->Matrix(each).value()), Decode(original->Matrix(each).value())),
                tolerance)
          << each.name;
    }
    for (const BankSpec& each : spec.decoder.Banks()) {
      EXPECT_LE(Error(Decode(ours->Bank(each).value().experts.back()),
                      Decode(original->Bank(each).value().experts.back())),
                tolerance);
    }
    for (const VectorSpec& each : spec.Vectors()) {
      EXPECT_EQ(ours->Vector(each).value(), original->Vector(each).value()) << each.name;
    }
  }
  const auto without = OpenCheckpoint(ModelFolder("qwen3.5-gguf") / "model.gguf");
  const DrafterSpec spec = MtpOf(LoadModelSpec(*without).value()).value();
  EXPECT_TRUE(absl::IsNotFound(without->OpenDrafterWeights(spec).status()));
}

TEST(GgufNames, ATagIsAWordOfOneModelsPath) {
  Strings files = {"README.md",
                   "m-UD-Q4_K_M.gguf",
                   "m-Q4_0_4_4.gguf",
                   "m.BF16.gguf",
                   "mmproj-F16.gguf",
                   "mtp-m-Q8_0.gguf",
                   "imatrix_unsloth.gguf",
                   "Q8_0/m-00002-of-00002.gguf",
                   "Q8_0/m-00001-of-00002.gguf"};
  const auto choose = [&](const char* tag) { return gguf::ChooseByTag(files, tag); };
  EXPECT_THAT(choose("").value(), ElementsAre("m-UD-Q4_K_M.gguf"));
  EXPECT_THAT(choose("q8_0").value(), ElementsAre(files[8], files[7]));
  EXPECT_THAT(choose("m.BF16.gguf").value(), ElementsAre("m.BF16.gguf"));
  EXPECT_THAT(choose("F16"), AllOf(FailsWith("has the tag F16"), FailsWith("m.BF16.gguf")));
  EXPECT_THAT(choose("Q4_0"), FailsWith("has the tag Q4_0"));
  files.back() = "m-Q4_K_M.gguf";
  EXPECT_THAT(choose("Q8_0"), FailsWith("Q8_0/m-00001-of-00002.gguf is missing"));
  EXPECT_THAT(choose("Q4_K_M").value(), ElementsAre("m-Q4_K_M.gguf"));
  EXPECT_THAT(choose("UD-Q4_K_M").value(), ElementsAre("m-UD-Q4_K_M.gguf"));
  files.emplace_back("other-Q4_K_M.gguf");
  EXPECT_THAT(choose(""), FailsWith("among m-Q4_K_M.gguf, other-Q4_K_M.gguf"));
  files = {"a-Q2_K.gguf", "a-Q8_0.gguf"};
  EXPECT_THAT(choose("").value(), ElementsAre("a-Q8_0.gguf"));
  EXPECT_THAT(gguf::ChooseOnlyModel(files), FailsWith("several GGUF models"));
  files.back() = "mmproj.gguf";
  EXPECT_THAT(choose("").value(), ElementsAre("a-Q2_K.gguf"));
  files = {"a_q4_0-it.gguf",
           "a-Q5_K_M-imatrix.gguf",
           "a-imatrix.gguf",
           "mtp-a-Q8_0.gguf",
           "a-q6_k.gguf",
           "a-q6_k-00001-of-00002.gguf",
           "a-q6_k-00002-of-00002.gguf"};
  EXPECT_THAT(choose("Q4_0").value(), ElementsAre(files[0]));
  EXPECT_THAT(choose("imatrix").value(), ElementsAre(files[1]));
  EXPECT_THAT(choose("mtp-a-Q8_0.gguf").value(), ElementsAre(files[3]));
  EXPECT_THAT(choose("Q6_K").value(), ElementsAre(files[4]));
}

}  // namespace
}  // namespace nibble::test
