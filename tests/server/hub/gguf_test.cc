#include <set>

#include "server/app/check_model.h"
#include "server/app/load_model.h"
#include "tests/backend/checkpoint/edited_gguf.h"
#include "tests/server/hub/fixture.h"

namespace nibble::test {
namespace {

namespace fs = std::filesystem;
using ::testing::AllOf;
using ::testing::ElementsAre;
using ::testing::IsEmpty;

// A repository with a split Llama and a Gemma 4, both of which have RoPE factors.
class HubGguf : public HubModel {
 protected:
  HubGguf() {
    files_ = {{"config.json", "{}"}, {"mmproj-Q4_K_M.gguf", "1"}};
    files_["m-Q5_1.gguf"] = ReadFile(DataPath("models/gemma4-gguf/model.gguf"));
    for (const int number : {1, 2, 3}) {
      files_["Q4_K_M/" + Shard(number)] = ReadFile(DataPath("models/llama-gguf") / Shard(number));
    }
    commit_ = hub_.Commit(files_);
  }

  static std::string Shard(int number) {
    return absl::StrCat("model-0000", number, "-of-00003.gguf");
  }
  static absl::StatusOr<ServedModel> Load(const std::string& model, bool random = false) {
    return LoadModel({.model = model, .backend = {.device = "cpu", .random_weights = random}});
  }

  // Returns the files that were fetched whole since the last call. The ranges must be small.
  Strings TakeDownloads() {
    Strings names;
    for (const Request& request : hub_.TakeRequests()) {
      for (const auto& [name, content] : files_) {
        if (!request.Fetches(name)) continue;
        if (request.range.empty()) {
          names.push_back(name);
          continue;
        }
        const int last = std::stoi(request.range.substr(request.range.find('-') + 1));
        EXPECT_LT(last - std::stoi(request.range), 64 << 10);
      }
    }
    return names;
  }
  Strings RepositoryEntries() const {
    std::set<std::string> names;
    for (const auto& entry : fs::directory_iterator(Repository())) {
      names.insert(entry.path().filename());
    }
    return {names.begin(), names.end()};
  }
};

TEST_F(HubGguf, ATagDownloadsOnlyItsFilesAndThenWorksOffline) {
  hub_.Commit({{"m-Q5_1.gguf", files_["m-Q5_1.gguf"]}}, "v1");
  ASSERT_OK_AND_ASSIGN(const ServedModel gemma, Load("owner/model:q5_1@v1"));
  EXPECT_THAT(gemma.names, ElementsAre("owner/model:q5_1"));
  EXPECT_THAT(TakeDownloads(), ElementsAre("m-Q5_1.gguf"));
  ASSERT_OK_AND_ASSIGN(const ServedModel llama, Load("owner/model"));
  EXPECT_THAT(llama.names, ElementsAre("owner/model"));
  EXPECT_THAT(TakeDownloads(),
              ElementsAre("Q4_K_M/" + Shard(1), "Q4_K_M/" + Shard(2), "Q4_K_M/" + Shard(3)));
  EXPECT_THAT(RepositoryEntries(), ElementsAre("blobs", "refs", "snapshots"));
  EXPECT_EQ(Resolve("owner/model:Q4_K_M").value(),
            Repository() / "snapshots" / commit_ / "Q4_K_M" / Shard(1));
  EXPECT_EQ(hub_.TakeRequests().size(), 1);

  const ScopedVariable offline("HF_HUB_OFFLINE", "1");
  for (const char* model : {"owner/model:Q4_K_M", "owner/model", "owner/model@v1:Q5_1"}) {
    EXPECT_OK(Load(model)) << model;
  }
  EXPECT_THAT(Load("owner/model:Q5_1"), FailsWith("offline mode is on"));
  EXPECT_THAT(hub_.TakeRequests(), IsEmpty());
}

TEST_F(HubGguf, TheBestTowerComesWithAModelThatTakesOne) {
  const fs::path folder = DataPath("vision/gemma4");
  files_ = {{"m-BF16.gguf", ReadFile(folder / "model.gguf")},
            {"mmproj-F16.gguf", ReadFile(folder / "mmproj.gguf")},
            {"mmproj-Q8_0.gguf", "1"}};
  hub_.Commit(files_);
  Flags flags{.model = "owner/model", .backend = {.device = "cpu"}};
  flags.backend.images.max_tokens = 70;
  ASSERT_OK_AND_ASSIGN(const std::string report, CheckModel(flags));
  EXPECT_THAT(report, testing::HasSubstr("images          yes"));
  EXPECT_THAT(TakeDownloads(), IsEmpty());

  flags.backend.images.enabled = false;
  EXPECT_THAT(LoadModel(flags).value().Images(), FailsWith("--no-images"));
  EXPECT_THAT(TakeDownloads(), ElementsAre("m-BF16.gguf"));
  flags.backend.images.enabled = true;
  EXPECT_OK(LoadModel(flags).value().Images());
  EXPECT_THAT(TakeDownloads(), ElementsAre("mmproj-F16.gguf"));
}

TEST_F(HubGguf, OnlyATagTakesGgufOverSafetensors) {
  const std::string gguf = files_["m-Q5_1.gguf"];
  Publish("models/llama-nf4");
  files_["m-Q5_1.gguf"] = gguf;
  hub_.Commit(files_);
  EXPECT_EQ(Load("owner/model:Q5_1").value().backend->info().architecture, "gemma4_text");
  EXPECT_EQ(Load("owner/model").value().backend->info().architecture, "llama");
  EXPECT_THAT(Load("owner/model:Q2_K"), FailsWith("has the tag Q2_K; there are m-Q5_1.gguf"));
}

TEST_F(HubGguf, CheckAndRandomWeightsNeedOnlyTheHeaders) {
  // This header takes several ranges.
  files_["long-Q8_0.gguf"] =
      EditedGguf("qwen3.5-moe-gguf").Set("general.description", std::string(70'000, 'a')).Bytes();
  hub_.Commit(files_);
  for (const auto& [tag, folder] :
       {std::pair("Q4_K_M", "llama-gguf"), {"Q5_1", "gemma4-gguf"}, {"Q8_0", "qwen3.5-moe-gguf"}}) {
    const std::string model = absl::StrCat("owner/model:", tag);
    ASSERT_OK_AND_ASSIGN(const std::string local,
                         CheckModel({.model = DataPath("models") / folder}));
    ASSERT_OK_AND_ASSIGN(const std::string remote, CheckModel({.model = model}));
    EXPECT_EQ(remote, local);
    EXPECT_OK(Load(model, /*random=*/true));
    EXPECT_THAT(TakeDownloads(), IsEmpty());
    EXPECT_THAT(RepositoryEntries(), IsEmpty());
  }
  hub_.SetTamper([&](const Request& request, Reply& reply) {
    if (request.Fetches("m-Q5_1.gguf")) reply = {.body = files_["m-Q5_1.gguf"]};
  });
  EXPECT_OK(CheckModel({.model = "owner/model:Q5_1"}));  // The Hub disregards the ranges.
}

TEST_F(HubGguf, WhatIsNotSupportedIsNamedBeforeTheDownload) {
  EditedGguf last("llama-gguf", Shard(3));
  last.tensors.begin()->second.type = EditedGguf::kIq2S;
  files_["Q4_K_M/" + Shard(3)] = last.Bytes();
  files_["m-Q5_1.gguf"].resize(20'000);
  files_["a.gguf"] = EditedGguf("qwen2-gguf").Set("general.architecture", "mamba").Bytes();
  files_["b.gguf"] = EditedGguf("qwen2-gguf").Set("tokenizer.ggml.pre", "falcon").Bytes();
  hub_.Commit(files_);
  const std::tuple<const char*, std::string, const char*> cases[] = {
      {"Q4_K_M", "Q4_K_M/" + Shard(3), "has type IQ2_S"},
      {"Q5_1", "m-Q5_1.gguf", "is truncated"},
      {"a", "a.gguf", "\"mamba\""},
      {"b", "b.gguf", "\"falcon\""}};
  for (const auto& [tag, file, cause] : cases) {
    const std::string model = absl::StrCat("owner/model:", tag);
    EXPECT_THAT(Load(model), AllOf(FailsWith("owner/model/" + file), FailsWith(cause)));
    const absl::Status checked = CheckModel({.model = model}).status();
    EXPECT_THAT(checked, FailsWith(cause));
    EXPECT_EQ(FailedCheckReport(checked), "supported       no\n");
  }
  const Flags drafted{.model = DataPath("models/qwen3.5-gguf"),
                      .drafter = "owner/model:Q4_K_M",
                      .backend = {.device = "cpu", .draft = {DraftOptions::Source::kFolder}}};
  EXPECT_THAT(LoadModel(drafted), FailsWith("has type IQ2_S"));
  EXPECT_THAT(TakeDownloads(), IsEmpty());
}

TEST_F(HubGguf, APathIsAFileOrAFolderWithOneModel) {
  const TempFolder folder;
  const fs::path first = folder.path() / Shard(1), other = folder.path() / "other-Q8_0.gguf";
  fs::copy(DataPath("models/llama-gguf"), folder.path());
  WriteFile(folder.path() / "config.json", "{}");
  EXPECT_EQ(Resolve(folder.path().string()).value(), first);
  WriteFile(other, "GGUF");
  EXPECT_THAT(Resolve(folder.path().string()), FailsWith("several GGUF models"));
  EXPECT_EQ(Resolve(other.string()).value(), other);
  EXPECT_EQ(DefaultModelName(other.string()), "other-Q8_0");
  EXPECT_EQ(DefaultModelName(first.string()), "model");
  options_.adapter = true;
  EXPECT_THAT(Resolve(other.string()), FailsWith("is a file. Give the folder"));
  EXPECT_THAT(hub_.TakeRequests(), IsEmpty());
}

}  // namespace
}  // namespace nibble::test
