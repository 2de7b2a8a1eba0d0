#include "server/app/load_model.h"

#include <sys/stat.h>

#include <fstream>
#include <nlohmann/json.hpp>
#include <thread>

#include "absl/strings/str_replace.h"
#include "backend/open/load.h"
#include "server/app/check_model.h"
#include "tests/server/hub/fixture.h"
#include "tests/support/environment.h"

namespace nibble::test {
namespace {

using ::testing::HasSubstr;
using ::testing::IsEmpty;
using ::testing::SizeIs;

TEST_F(HubModel, CheckReadsOnlyConfigsAndHeadersAndSaysWhatTheFilesWould) {
  for (const std::string name :
       {"llama-nf4", "mistral-fp4", "qwen2-nf4", "llama-bf16", "llama-gptq", "qwen3-moe-nf4-blob",
        "qwen3-moe-awq", "qwen3-fp8", "qwen3.5-moe-fp8", "qwen3.5-moe-nvfp4", "qwen3.5-nvfp4",
        "gemma4-moe-nvfp4", "llama-fp8", "mixtral-w8a8", "qwen3-autoround"}) {
    Publish("models/" + name);
    ASSERT_OK_AND_ASSIGN(const std::string local,
                         CheckModel({.model = DataPath("models/" + name)}));
    ASSERT_OK_AND_ASSIGN(const std::string remote, CheckModel({.model = "owner/model"}));
    EXPECT_EQ(remote, local);
    for (const Request& request : hub_.TakeRequests()) {
      EXPECT_FALSE(request.Fetches("tokenizer.json"));
      if (!request.Fetches(kWeights)) continue;
      ASSERT_THAT(request.range, ::testing::StartsWith("0-"));
      EXPECT_LT(std::stoi(request.range.substr(2)), files_[kWeights].size() / 5);
    }
  }
}

TEST_F(HubModel, CheckNeedsNoRangesAndNamesAFaultyHeader) {
  Publish("models/llama-nf4");
  hub_.SetTamper([&](const Request& request, Reply& reply) {
    if (request.Fetches(kWeights)) reply = {.body = files_[kWeights]};
  });
  EXPECT_OK(CheckModel({.model = "owner/model"}).status());
  hub_.SetTamper({});
  for (const size_t size : {100'000, 100, 3}) {
    files_[kWeights].resize(size);
    hub_.Commit(files_);
    EXPECT_THAT(CheckModel({.model = "owner/model"}).status(), FailsWith("is truncated"));
  }
}

TEST_F(HubModel, CheckSaysNoOnlyOfFilesThatItHasSeen) {
  const auto verdict = [](const std::string& model) {
    return FailedCheckReport(CheckModel({.model = model}).status());
  };
  const auto unknown = [](const std::string& cause) {
    return "supported       unknown\ncause           " + cause + "\n";
  };
  const TempFolder empty;
  EXPECT_EQ(verdict("owner/typo"), unknown("not found"));
  EXPECT_EQ(verdict("owner/model@v9"), unknown("not found"));
  EXPECT_EQ(verdict(empty.path() / "absent"), unknown("not found"));
  {
    const ScopedVariable offline("HF_HUB_OFFLINE", "1");
    EXPECT_EQ(verdict("owner/model"), unknown("not found"));
  }
  for (const auto& [answer, cause] : std::vector<std::pair<Reply, std::string>>{
           {{403}, "access refused"},
           {{401, {{"X-Error-Code", "GatedRepo"}}}, "access refused"},
           {{.body = "<html>Sign in to this network</html>"}, "the files cannot be fetched"}}) {
    hub_.SetTamper([answer = answer](const Request&, Reply& reply) { reply = answer; });
    EXPECT_EQ(verdict("owner/model"), unknown(cause));
  }
  hub_.SetTamper([](const Request&, Reply& reply) { reply = {503}; });
  EXPECT_EQ(FailedCheckReport(Resolve().status()), unknown("the Hub cannot be reached"));
  hub_.SetTamper({});

  const std::string no = "supported       no\n";
  EXPECT_EQ(verdict("owner/model"), no);  // Its config.json is empty.
  hub_.Commit({{"model-Q4_K_M.gguf", "1"}});
  EXPECT_EQ(verdict("owner/model"), no);
  WriteFile(empty.path() / "model-Q4_K_M.gguf", "1");
  EXPECT_EQ(verdict(empty.path()), no);
}

TEST_F(HubModel, AnAdapterFindsItsBaseAndAMisfitIsFoundBeforeTheWeights) {
  Publish("models/llama-nf4", "base");
  Publish("models/llama-affine-all", "other");
  Publish("adapters/llama-nf4-all");
  absl::StrReplaceAll({{"tests/data/models/llama-nf4", "owner/model"},
                       {"\"revision\": null", "\"revision\": \"base\""}},
                      &files_["adapter_config.json"]);
  hub_.Commit(files_);
  const BackendOptions cpu{.device = "cpu"};
  EXPECT_THAT(
      LoadModel({.model = "owner/model@other", .adapters = {{"a", "owner/model"}}, .backend = cpu})
          .status(),
      FailsWith("another base"));
  for (const Request& request : hub_.TakeRequests())
    EXPECT_FALSE(request.path.ends_with(std::string("/") + kWeights));
  ASSERT_OK_AND_ASSIGN(const std::string report, CheckModel({.model = "owner/model"}));
  EXPECT_THAT(report, HasSubstr("adapters"));
  ASSERT_OK_AND_ASSIGN(
      const ServedModel model,
      LoadModel({.model = "owner/model", .served_names = {"tuned"}, .backend = cpu}));
  EXPECT_EQ(model.adapter, 0);
  EXPECT_EQ(model.Find("owner/model").value()->adapter, kNoAdapter);
}

TEST_F(HubModel, ADrafterIsCheckedByItsHeadersAndDownloadedLast) {
  Publish("drafters/eagle3-narrow");
  Flags flags{.model = DataPath("models/llama-bf16"),
              .drafter = DataPath("drafters/eagle3-narrow"),
              .backend = {.device = "cpu", .draft = {.source = DraftOptions::Source::kFolder}}};
  ASSERT_OK_AND_ASSIGN(const std::string local, CheckModel(flags));
  EXPECT_THAT(local, HasSubstr("drafter         eagle3\n"));
  flags.drafter = "owner/model";
  ASSERT_OK_AND_ASSIGN(const std::string remote, CheckModel(flags));
  EXPECT_EQ(remote, local);
  EXPECT_THAT(TakeWeightRanges(), ::testing::Each(::testing::StartsWith("0-")));

  Flags other = flags;
  other.backend.device = "gpu";
  EXPECT_THAT(LoadModel(other).status(), FailsWith("--device"));
  other = flags;
  other.backend.random_weights = true;
  EXPECT_OK(LoadModel(other).status());
  other.drafter = "owner/typo";
  EXPECT_THAT(LoadModel(other).status(), FailsWith("--draft: owner/typo"));
  EXPECT_THAT(TakeWeightRanges(), IsEmpty());

  ASSERT_OK_AND_ASSIGN(const ServedModel model, LoadModel(flags));
  EXPECT_EQ(model.backend->info().drafter, "eagle3");
  EXPECT_THAT(TakeWeightRanges(), SizeIs(1));
}

TEST_F(HubModel, AFormatThatIsNotSupportedIsFoundBeforeTheWeights) {
  Publish("models/llama-nf4");
  absl::StrReplaceAll({{"\"bitsandbytes\"", "\"hqq\""}}, &files_["config.json"]);
  hub_.Commit(files_);
  EXPECT_THAT(LoadModel({.model = "owner/model"}).status(), FailsWith("hqq"));
  EXPECT_THAT(TakeWeightRanges(), IsEmpty());
}

TEST_F(HubModel, ModelOptsOwnConfigIsFetchedAndJudgedBeforeTheWeights) {
  Publish("models/llama-fp8");
  nlohmann::json config = nlohmann::json::parse(files_["config.json"]);
  ASSERT_EQ(config.erase("quantization_config"), 1);
  files_["config.json"] = config.dump();
  hub_.Commit(files_);
  EXPECT_OK(CheckModel({.model = "owner/model"}));  // Only that file now gives the size of a block.

  files_["hf_quant_config.json"] = R"({"quantization": {"quant_algo": "NVFP4_AWQ"}})";
  hub_.Commit(files_);
  TakeWeightRanges();
  EXPECT_THAT(LoadModel({.model = "owner/model"}).status(),
              FailsWith("hf_quant_config.json: quantization.quant_algo is \"nvfp4_awq\""));
  EXPECT_THAT(TakeWeightRanges(), IsEmpty());
}

TEST_F(HubModel, ADeviceThatCannotBeHadIsFoundBeforeTheWeights) {
  for (const char* name : {"config.json", "tokenizer.json"}) {
    files_[name] = ReadFile(DataPath("models/llama-bf16") / name);
  }
  hub_.Commit(files_);
  Flags flags{.model = "owner/model"};
  for (const char* device : {"gpu", "cuda:99"}) {
    flags.backend.device = device;
    EXPECT_THAT(LoadModel(flags).status(), FailsWith("--device"));
    EXPECT_THAT(TakeWeightRanges(), IsEmpty());
  }
  flags.backend.device = "cpu";
  EXPECT_THAT(LoadModel(flags).status(), FailsWith(kWeights));  // The mock's are only digits.
  EXPECT_THAT(TakeWeightRanges(), SizeIs(1));
}

TEST_F(HubModel, CheckRefusesAnUnusedTensorFromItsHeader) {
  Publish("models/qwen2-nf4");
  absl::StrReplaceAll({{R"("qwen2")", R"("llama")"}}, &files_["config.json"]);
  hub_.Commit(files_);
  EXPECT_THAT(CheckModel({.model = "owner/model"}), FailsWith("k_proj.bias has no place"));
}

TEST_F(HubModel, CheckWithRandomWeightsStillJudgesTheQuantization) {
  Publish("models/llama-bf16");
  const std::string config = files_["config.json"].substr(1);
  const Flags flags{.model = "owner/model", .backend = {.random_weights = true}};
  EXPECT_OK(CheckModel(flags));
  for (const auto& [settings, cause] : std::vector<std::pair<std::string, std::string>>{
           {R"("quantization_config": {"quant_method": "hqq"})", "hqq"},
           {R"("quantization_config": {"quant_method": "gptq", "bits": 3})", "bits is 3"},
           {R"("quantization_config": {"quant_method": "awq", "group_size": 16})", "size is 16"},
           {R"("quantization_config": {"_load_in_8bit": true})", "8-bit bitsandbytes"},
           {R"("quantization": {"mode": "nvfp6"})", "nvfp6"},
           {R"("quantization": {"bits": 4, "lm_head": {"mode": "mxfp6"}})", "mxfp6"},
           {R"("compression_config": {"config_groups": {"a": {"weights": {"num_bits": 2}}}})",
            "num_bits is 2"}}) {
    hub_.Commit({{"config.json", absl::StrCat("{", settings, ",", config)}});
    const absl::Status verdict = CheckModel(flags).status();
    EXPECT_THAT(verdict, FailsWith(cause));
    EXPECT_EQ(FailedCheckReport(verdict), "supported       no\n");
  }
  hub_.Commit({{"config.json", "{" + config}, {"quantize_config.json", R"({"bits": 2})"}});
  EXPECT_THAT(CheckModel(flags), FailsWith("quantize_config.json: bits is 2"));
}

// A copy of a tiny model, to spoil.
class LocalModel : public ::testing::Test {
 protected:
  LocalModel() { std::filesystem::copy(DataPath("models/llama-nf4"), folder_.path()); }

  void Write(const char* name, std::string_view content) {
    WriteFile(folder_.path() / name, content);
  }
  void Edit(const char* name, const char* from, const char* to) {
    std::string text = ReadFile(folder_.path() / name);
    ASSERT_GT(absl::StrReplaceAll({{from, to}}, &text), 0);
    Write(name, text);
  }
  void ExpectRefusedAtStartAndByCheck(const std::string& cause) const {
    EXPECT_THAT(LoadModel(flags_).status(), FailsWith(cause));
    const absl::Status verdict = CheckModel(flags_).status();
    EXPECT_THAT(verdict, FailsWith(cause));
    EXPECT_EQ(FailedCheckReport(verdict), "supported       no\n");
  }

  const TempFolder folder_;
  Flags flags_{.model = folder_.path(), .backend = {.device = "cpu", .threads = 2}};
};

TEST_F(LocalModel, TooFewLayersAreRefused) {
  Edit("config.json", R"("num_hidden_layers": 2)", R"("num_hidden_layers": 1)");
  ExpectRefusedAtStartAndByCheck("model.layers.1.input_layernorm.weight has no place");
}

TEST_F(LocalModel, ASecondSetOfWeightsIsRefused) {
  Write("model-1-of-1.safetensors", ReadFile(folder_.path() / "model.safetensors"));
  Write("model.safetensors.index.json", R"({"weight_map": {"a": "model-1-of-1.safetensors"}})");
  ExpectRefusedAtStartAndByCheck("two sets of weights");
}

TEST_F(LocalModel, ATokenizerThatLosesTextIsRefused) {
  const auto original =
      nlohmann::json::parse(ReadFile(DataPath("tokenizers/llama3/tokenizer.json")));
  for (const char* stage : {"pre_tokenizer", "decoder"}) {
    nlohmann::json spoiled = original;
    spoiled[stage] = {{"type", "Metaspace"}, {"replacement", "\u2581"}};
    Write("tokenizer.json", spoiled.dump());
    ExpectRefusedAtStartAndByCheck(R"(tokenizer.json turns "a b\n" into)");
  }
}

TEST_F(LocalModel, AChatModelNeedsAnEndOfTextIdThatItCanSample) {
  Edit("config.json", R"("eos_token_id": 2)", R"("eos_token_id": null)");
  Write("generation_config.json", R"({"eos_token_id": 384})");
  Write("tokenizer_config.json", R"({"eos_token": "</s> "})");
  EXPECT_OK(LoadModel(flags_).status());  // A base model may run to max_tokens.
  Write("chat_template.jinja", "{{ messages[0].content }}");
  ExpectRefusedAtStartAndByCheck("no usable end-of-text id");
  Write("tokenizer_config.json", R"({"eos_token": "</s>"})");
  EXPECT_OK(LoadModel(flags_).status());
  Write("generation_config.json", R"({"suppress_tokens": [2]})");
  ExpectRefusedAtStartAndByCheck("no usable end-of-text id");
}

// An adapter's config is read after the weights are opened and before they are loaded. Here it is a
// pipe, whose writer truncates the weights first.
void ExpectTruncationToBeNamed(const std::string& model, const std::string& adapter_name) {
  const TempFolder folder, adapter;
  std::filesystem::copy(DataPath("models") / model, folder.path());
  std::filesystem::copy(DataPath("adapters") / adapter_name, adapter.path());
  const std::filesystem::path pipe = adapter.path() / "adapter_config.json";
  const std::string config = ReadFile(pipe);
  std::filesystem::remove(pipe);
  ASSERT_EQ(mkfifo(pipe.c_str(), 0600), 0);
  const std::jthread writer([&] {
    std::ofstream stream(pipe);
    std::filesystem::resize_file(folder.path() / "model.safetensors", 100);
    stream << config;
  });
  const BackendOptions options{
      .folder = folder.path(), .adapters = {adapter.path()}, .device = "cpu", .threads = 2};
  EXPECT_THAT(LoadBackend(options).status(),
              FailsWith("model.safetensors was truncated during the load"));
}

TEST(LoadModel, NamesWeightsThatAreTruncatedDuringTheLoad) {
  ExpectTruncationToBeNamed("llama-nf4", "llama-nf4-all");
  ExpectTruncationToBeNamed("llama-gptq", "llama-gptq-all");
  ExpectTruncationToBeNamed("qwen3.5-nf4", "qwen3.5-all");
}

TEST(LoadModel, WarnsOfAnEosIdPastTheVocabulary) {
  const TempFolder folder;
  std::filesystem::copy(DataPath("models/llama-bf16"), folder.path());
  WriteFile(folder.path() / "generation_config.json", R"({"eos_token_id": [383, 384]})");
  ::testing::internal::CaptureStdout();
  const auto model = LoadModel({.model = folder.path(), .backend = {.device = "cpu"}});
  EXPECT_THAT(::testing::internal::GetCapturedStdout(), HasSubstr("eos_token_id 384 ends no"));
  ASSERT_OK(model.status());
  EXPECT_THAT(model->EosTokens(), ::testing::ElementsAre(2, 383));
}

}  // namespace
}  // namespace nibble::test
