#include "server/load_model.h"

#include "absl/strings/str_replace.h"
#include "server/check_model.h"
#include "tests/server/hub/fixture.h"
#include "tests/support/environment.h"

namespace nibble::test {
namespace {

using ::testing::HasSubstr;
using ::testing::IsEmpty;
using ::testing::SizeIs;

class HubModel : public HubTest {
 protected:
  void Publish(const std::string& folder, const std::string& revision = "main") {
    files_.clear();
    for (const auto& file : std::filesystem::directory_iterator(DataPath(folder))) {
      files_[file.path().filename()] = ReadFile(file.path());
    }
    hub_.Commit(files_, revision);
  }

  const ScopedVariable variables_[6] = {{"HF_ENDPOINT", hub_.endpoint()},
                                        {"HF_HUB_CACHE", cache_.path()},
                                        {"HF_HUB_DISABLE_IMPLICIT_TOKEN", "1"},
                                        {"HF_HUB_ETAG_TIMEOUT", "120"},
                                        {"HF_HUB_OFFLINE", "0"},
                                        {"TRANSFORMERS_OFFLINE", "0"}};
};

TEST_F(HubModel, CheckReadsOnlyConfigsAndHeadersAndSaysWhatTheFilesWould) {
  for (const std::string name : {"llama-nf4", "mistral-fp4", "qwen2-nf4", "llama-bf16",
                                 "llama-gptq", "qwen3-moe-nf4-blob", "qwen3-moe-awq"}) {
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

TEST_F(HubModel, AFormatThatIsNotSupportedIsFoundBeforeTheWeights) {
  Publish("models/llama-nf4");
  absl::StrReplaceAll({{"\"bitsandbytes\"", "\"fp8\""}}, &files_["config.json"]);
  hub_.Commit(files_);
  EXPECT_THAT(LoadModel({.model = "owner/model"}).status(), FailsWith("fp8"));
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
