#include "server/load_model.h"

#include "tests/server/hub/fixture.h"
#include "tests/support/environment.h"

namespace nibble::test {
namespace {

using ::testing::HasSubstr;
using ::testing::IsEmpty;
using ::testing::SizeIs;

TEST_F(HubTest, ADeviceThatCannotBeHadIsFoundBeforeTheWeights) {
  for (const char* name : {"config.json", "tokenizer.json"}) {
    files_[name] = ReadFile(DataPath("models/llama-bf16") / name);
  }
  hub_.Commit(files_);
  const ScopedVariable variables[] = {{"HF_ENDPOINT", hub_.endpoint()},
                                      {"HF_HUB_CACHE", cache_.path()},
                                      {"HF_HUB_DISABLE_IMPLICIT_TOKEN", "1"},
                                      {"HF_HUB_ETAG_TIMEOUT", "120"},
                                      {"HF_HUB_OFFLINE", "0"},
                                      {"TRANSFORMERS_OFFLINE", "0"}};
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
