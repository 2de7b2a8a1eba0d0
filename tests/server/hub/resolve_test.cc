// What is fetched, where it is put, and what the user is told.
#include "server/hub/resolve.h"

#include <algorithm>

#include "tests/server/hub/fixture.h"

namespace nibble::test {
namespace {

namespace fs = std::filesystem;
using ::testing::ElementsAre;
using ::testing::IsEmpty;
using ::testing::SizeIs;
using ::testing::UnorderedElementsAre;

std::vector<std::string> NamesIn(const fs::path& folder) {
  std::vector<std::string> names;
  for (const fs::path& path : fs::directory_iterator(folder)) names.push_back(path.filename());
  return names;
}

TEST_F(HubTest, AFolderIsUsedAsItIs) {
  const fs::path folder = cache_.path() / "my modèl@2";
  fs::create_directory(folder);
  for (const char* suffix : {"", "/", "/."}) {
    ASSERT_OK_AND_ASSIGN(const fs::path found, Resolve(folder.string() + suffix));
    EXPECT_TRUE(fs::equivalent(found, folder));
    EXPECT_EQ(DefaultModelName(folder.string() + suffix), "my modèl@2");
  }
  EXPECT_EQ(DefaultModelName("tests/data"), "data");
  EXPECT_EQ(DefaultModelName("owner/model@v2"), "owner/model");
  EXPECT_THAT(hub_.TakeRequests(), IsEmpty());
}

TEST_F(HubTest, ADrafterIsItsConfigAndItsWeights) {
  options_.drafter = true;
  ASSERT_OK_AND_ASSIGN(const fs::path folder, Resolve());
  EXPECT_THAT(NamesIn(folder), UnorderedElementsAre("config.json", kWeights));
  files_.erase("tokenizer.json");
  hub_.Commit(files_);
  ExpectWholeModel();
  options_.hub.offline = true;
  ExpectWholeModel();
}

TEST_F(HubTest, AMistypedPathIsNotSentToTheHub) {
  for (const char* model :
       {"/no/such", "./nothing", "../nothing", "~/model", "a/b/c", "a b", "", "owner/model@",
        "owner/model@../../x", "owner/..", "a--b/c", "owner/model:"}) {
    EXPECT_THAT(Resolve(model), FailsWith("is not a folder")) << model;
  }
  EXPECT_THAT(Resolve("m-Q4_K_M.gguf"), FailsWith("there is no file m-Q4_K_M.gguf"));
  const std::filesystem::path before = std::filesystem::current_path();
  std::filesystem::current_path("/");
  EXPECT_THAT(Resolve("usr/m.gguf"), FailsWith("there is no file usr/m.gguf"));
  std::filesystem::current_path(before);
  EXPECT_THAT(hub_.TakeRequests(), IsEmpty());
}

TEST_F(HubTest, WritesThePythonClientsLayout) {
  files_["config.json"] = "hello\n";
  files_["generation_config.json"] = "";
  files_[kWeights] = "abc";
  const std::string commit = hub_.Commit(files_);
  ASSERT_OK_AND_ASSIGN(const fs::path folder, Resolve());
  EXPECT_EQ(DefaultModelName("owner/model"), "owner/model");
  EXPECT_EQ(folder, Repository() / "snapshots" / commit);
  EXPECT_EQ(ReadFile(Repository() / "refs/main"), commit);
  // As `git hash-object` and `sha256sum` give them.
  EXPECT_EQ(fs::read_symlink(folder / "config.json"),
            "../../blobs/ce013625030ba8dba906f756967f9e9ca394464a");
  EXPECT_EQ(fs::read_symlink(folder / kWeights),
            "../../blobs/ba7816bf8f01cfea414140de5dae2223b00361a396177a9cb410ff61f20015ad");
  EXPECT_THAT(NamesIn(Repository()), UnorderedElementsAre("blobs", "refs", "snapshots"));
  EXPECT_THAT(NamesIn(Repository() / "blobs"), SizeIs(4));
  ExpectWholeModel();
}

TEST_F(HubTest, FetchesOnlyTheShardsOfTheIndex) {
  files_.erase(kWeights);
  files_["model.safetensors.index.json"] =
      R"({"weight_map": {"a": "one.safetensors", "b": "more/part two.safetensors"}})";
  files_["one.safetensors"] = "1";
  files_["more/part two.safetensors"] = "2";
  MockHub::Files all = files_;
  all.insert({{"consolidated.safetensors", "3"}, {"pytorch_model.bin", "4"}, {"a.gguf", "5"}});
  all["model-00001-of-00001.safetensors"] = "6";
  hub_.Commit(all);
  ExpectWholeModel();
  EXPECT_THAT(NamesIn(Repository() / "blobs"), SizeIs(files_.size()));
  options_.hub.offline = true;
  ExpectWholeModel();
}

TEST_F(HubTest, FetchesAnMtpLayerThatNoIndexNames) {
  files_["model_mtp.safetensors"] = "1";
  hub_.Commit(files_);
  options_.mtp = false;
  ASSERT_OK(Resolve());
  options_.mtp = true;
  EXPECT_THAT(NamesIn(Repository() / "blobs"), SizeIs(files_.size() - 1));
  ExpectWholeModel();
  EXPECT_THAT(NamesIn(Repository() / "blobs"), SizeIs(files_.size()));
}

TEST_F(HubTest, ConfigOnlyFetchesOneFileAndKeepsTheOfflineModel) {
  options_.config_only = true;
  ASSERT_OK_AND_ASSIGN(const fs::path folder, Resolve());
  EXPECT_THAT(NamesIn(folder), ElementsAre("config.json"));
  options_.hub.offline = true;
  EXPECT_OK(Resolve());
  options_.config_only = false;
  EXPECT_THAT(Resolve(), FailsWith("offline mode"));

  options_.hub.offline = false;
  ExpectWholeModel();
  hub_.Commit({{"config.json", "newer"}});
  options_.config_only = true;
  EXPECT_EQ(ReadFile(Resolve().value() / "config.json"), "newer");
  EXPECT_EQ(ReadFile(Repository() / "refs/main"), commit_);
}

TEST_F(HubTest, TheCallersCheckComesBeforeTheWeights) {
  options_.check_before_weights = [](const fs::path& folder) {
    EXPECT_THAT(NamesIn(folder), UnorderedElementsAre("config.json", "tokenizer.json"));
    return Invalid("an unknown family");
  };
  EXPECT_EQ(Resolve().status(), Invalid("an unknown family"));
  EXPECT_THAT(TakeWeightRanges(), IsEmpty());
}

TEST_F(HubTest, TakesABranchOrACommit) {
  files_["config.json"] = "proposed";
  const std::string proposal = hub_.Commit(files_, "refs/pr/1");
  for (const bool offline : {false, true}) {
    options_.hub.offline = offline;
    ASSERT_OK_AND_ASSIGN(const fs::path folder, Resolve("owner/model@refs/pr/1"));
    EXPECT_EQ(folder.filename(), proposal);
    EXPECT_EQ(DefaultModelName("owner/model@refs/pr/1"), "owner/model");
    EXPECT_EQ(Resolve("owner/model@" + commit_).value().filename(), commit_);
  }
  EXPECT_THAT(TakeWeightRanges(), SizeIs(1));  // The commits share that blob.
}

TEST_F(HubTest, ACompleteSnapshotCostsOneRequestAndNoneOffline) {
  ExpectWholeModel();
  hub_.TakeRequests();
  ExpectWholeModel();
  EXPECT_THAT(hub_.TakeRequests(), SizeIs(1));
  options_.hub.offline = true;
  ExpectWholeModel();
  EXPECT_THAT(hub_.TakeRequests(), IsEmpty());
}

TEST_F(HubTest, UsesPlainFilesThatAnotherClientLeft) {
  fs::create_directories(Repository() / "snapshots" / commit_);
  for (const auto& [name, content] : files_) {
    WriteFile(Repository() / "snapshots" / commit_ / name, content);
  }
  ExpectWholeModel();
  EXPECT_THAT(hub_.TakeRequests(), SizeIs(1));
}

TEST_F(HubTest, ReplacesADeletedBlob) {
  ExpectWholeModel();
  fs::remove(WeightsBlob());
  ExpectWholeModel();
}

TEST_F(HubTest, FallsBackToTheCacheAtOnceWhenTheHubIsDown) {
  ExpectWholeModel();
  hub_.TakeRequests();
  hub_.SetTamper([](const Request&, Reply& reply) { reply = {503}; });
  ExpectWholeModel();
  EXPECT_THAT(hub_.TakeRequests(), SizeIs(1));
}

TEST_F(HubTest, KeepsTheOldSnapshotUntilTheNewOneIsWhole) {
  ExpectWholeModel();
  MockHub::Files newer = files_;
  newer[kWeights] = "retrained";
  hub_.Commit(newer);
  hub_.SetTamper([](const Request& request, Reply& reply) {
    if (request.Fetches(kWeights)) reply.cut_after = 0;
  });
  ExpectWholeModel();
  EXPECT_EQ(ReadFile(Repository() / "refs/main"), commit_);
  hub_.SetTamper(nullptr);
  files_ = newer;
  ExpectWholeModel();
}

TEST_F(HubTest, ACachedCopyServesOnlyIfWhatItLacksChangesNoAnswer) {
  files_["generation_config.json"] = "defaults";
  files_["chat_template.json"] = "template";
  hub_.Commit(files_);
  const fs::path folder = Resolve().value();
  hub_.SetTamper([](const Request& request, Reply& reply) {
    if (!request.IsListing()) reply = {403};
  });
  fs::remove(folder / "chat_template.json");
  EXPECT_OK(Resolve());
  fs::remove(folder / "generation_config.json");
  EXPECT_THAT(Resolve(), FailsWith("the cached copy lacks generation_config.json"));
  hub_.SetTamper(nullptr);
  ExpectWholeModel();
}

TEST_F(HubTest, ANewerCommitThatIsRefusedIsAnError) {
  ExpectWholeModel();
  hub_.Commit(files_);
  hub_.SetTamper([](const Request& request, Reply& reply) {
    if (!request.IsListing()) reply = {403};
  });
  EXPECT_THAT(Resolve(), FailsWith("config.json: the Hub lists this file but does not send it"));
}

TEST_F(HubTest, TheTokenGoesToTheHubAlone) {
  options_.hub.token = "hf_secret";
  ExpectWholeModel();
  const std::vector<Request> requests = hub_.TakeRequests();
  EXPECT_EQ(std::ranges::count(requests, true, &Request::to_storage), 1);
  for (const Request& request : requests) {
    EXPECT_EQ(request.authorization, request.to_storage ? "" : "Bearer hf_secret") << request.path;
  }
}

TEST_F(HubTest, AnExpiredTokenIsTriedOnceAndAPublicModelStillComes) {
  options_.hub.token = "hf_expired";
  hub_.SetTamper([](const Request& request, Reply& reply) {
    if (!request.authorization.empty()) reply = {401};
  });
  ExpectWholeModel();
  EXPECT_EQ(std::ranges::count(hub_.TakeRequests(), "Bearer hf_expired", &Request::authorization),
            1);
}

TEST_F(HubTest, ARefusalSaysWhereTheTokenCameFrom) {
  options_.hub.token = "hf_expired";
  options_.hub.token_source = "the file /home/token";
  const auto names_the_file = FailsWith("replace the token from the file /home/token");
  EXPECT_THAT(Resolve("owner/private"), names_the_file);
  EXPECT_THAT(hub_.TakeRequests(), SizeIs(2));
  hub_.SetTamper([](const Request& request, Reply& reply) {
    if (!request.IsListing()) reply = {401, {{"X-Error-Code", "GatedRepo"}}};
  });
  EXPECT_THAT(Resolve(), names_the_file);
  EXPECT_THAT(Resolve(), ::testing::Not(FailsWith("hf_expired")));
  // A 401 from storage, which never sees the token, says nothing about it.
  hub_.SetTamper([](const Request& request, Reply& reply) {
    if (request.to_storage) reply = {401};
  });
  EXPECT_THAT(Resolve(), FailsWith("check that the token from the file /home/token"));
}

TEST_F(HubTest, FollowsARenamedModel) {
  hub_.SetTamper([](const Request& request, Reply& reply) {
    std::string path = request.path;
    const size_t at = path.find("/legacy/");
    if (at != path.npos) reply = {307, {{"Location", path.replace(at, 7, "/owner/model")}}};
  });
  ASSERT_OK_AND_ASSIGN(const fs::path folder, Resolve("legacy"));
  EXPECT_TRUE(ReadFile(folder / kWeights) == weights_);
}

TEST_F(HubTest, ExplainsRefusals) {
  EXPECT_THAT(Resolve("owner/typo"), FailsWith("owner/typo: not found, as a folder here or on"));
  EXPECT_THAT(Resolve("owner/model@v9"), FailsWith("no branch, tag or commit 'v9'"));
  EXPECT_THAT(hub_.TakeRequests(), SizeIs(2));  // Neither is tried again.
  hub_.SetTamper([](const Request& request, Reply& reply) {
    if (!request.IsListing()) reply = {401, {{"X-Error-Code", "GatedRepo"}}};
  });
  EXPECT_THAT(Resolve(), FailsWith("gated. Ask for access at " + hub_.endpoint() + "/owner/model"));
  EXPECT_THAT(Resolve(), FailsWith("set HF_TOKEN"));
  hub_.SetTamper([](const Request&, Reply& reply) { reply = {403}; });
  EXPECT_THAT(Resolve(), FailsWith("access is refused"));
}

TEST_F(HubTest, ExplainsRepositoriesThatItCannotServe) {
  hub_.Commit({{"model-Q2_K.gguf", "1"}, {"model-Q6_K.gguf", "2"}});
  EXPECT_THAT(Resolve(), FailsWith("several GGUF models"));
  hub_.Commit({{"config.json", "{}"}, {"tokenizer.json", "{}"}, {"pytorch_model.bin", "1"}});
  EXPECT_THAT(Resolve(), FailsWith("safetensors"));
  hub_.Commit({{"config.json", "{}"}, {kWeights, "1"}});
  EXPECT_THAT(Resolve(), FailsWith("no tokenizer.json"));
  hub_.Commit({{"tokenizer.json", "{}"}, {kWeights, "1"}});
  EXPECT_THAT(Resolve(), FailsWith("no config.json"));
  EXPECT_THAT(TakeWeightRanges(), IsEmpty());
}

TEST_F(HubTest, ExplainsACacheThatCannotBeWritten) {
  WriteFile(cache_.path() / "file", "");
  options_.hub.cache = cache_.path() / "file";
  EXPECT_THAT(Resolve(), FailsWith("Set HF_HOME to a folder"));
  options_.hub.cache = "";
  EXPECT_THAT(Resolve(), FailsWith("set HF_HOME"));
}

TEST_F(HubTest, NamesFromTheServerStayInsideTheCache) {
  options_.hub.cache = cache_.path() / "hub";
  hub_.SetTamper([](const Request& request, Reply& reply) {
    if (request.IsListing()) reply.body = R"({"sha": "../../../escaped", "siblings": []})";
  });
  EXPECT_THAT(Resolve(), FailsWith("sha is not a commit"));

  hub_.SetTamper([](const Request&, Reply& reply) { reply.headers["ETag"] = "../../../escaped"; });
  EXPECT_THAT(Resolve(), FailsWith("is not a hash"));

  hub_.SetTamper(nullptr);
  files_.erase(kWeights);
  for (const std::string& name : {std::string("../../../../escaped.safetensors"),
                                  (cache_.path() / "escaped.safetensors").string()}) {
    files_[name] = "1";
    files_["model.safetensors.index.json"] = R"({"weight_map": {"a": ")" + name + R"("}})";
    hub_.Commit(files_);
    EXPECT_THAT(Resolve(), FailsWith("lacks " + name));
  }
  EXPECT_THAT(NamesIn(cache_.path()), ElementsAre("hub"));
}

}  // namespace
}  // namespace nibble::test
