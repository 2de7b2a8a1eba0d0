// JSON files, the choice of weight files, and the safetensors container.
#include <cmath>
#include <string>
#include <utility>
#include <vector>

#include "backend/checkpoint/safetensors.h"
#include "backend/checkpoint/weight_files.h"
#include "base/json_file.h"
#include "tests/backend/checkpoint/container.h"
#include "tests/support/files.h"
#include "tests/support/status.h"

namespace nibble {
namespace {

using test::Container;
using test::FailsWith;
using test::TempFolder;
using test::WriteFile;
using testing::AllOf;
using testing::ElementsAre;
using testing::HasSubstr;

TEST(Json, ReadsFilesAsEditorsAndPythonSaveThem) {
  ASSERT_OK_AND_ASSIGN(const JsonNode root, JsonNode::Parse("\xef\xbb\xbf{\r\n"
                                                            R"("a": [Infinity, -Infinity, NaN],
      "b": {"__float__": "Infinity"}, "c": "\\\" NaN \\", "d": null, "e": 4096.0})",
                                                            "f"));
  ASSERT_OK_AND_ASSIGN(const std::vector<JsonNode> items, root["a"].Items());
  ASSERT_EQ(items.size(), 3);
  EXPECT_EQ(items[0].Get<double>().value(), HUGE_VAL);
  EXPECT_EQ(items[1].Get<double>().value(), -HUGE_VAL);
  EXPECT_TRUE(std::isnan(items[2].Get<double>().value()));
  EXPECT_EQ(root["b"].Get<double>().value(), HUGE_VAL);
  EXPECT_EQ(root["c"].Get<std::string>().value(), R"(\" NaN \)");
  EXPECT_EQ(root["d"]["deeper"].GetOr(3).value(), 3);
  EXPECT_TRUE(root.Has("d") && !root["d"].present());
  EXPECT_EQ(root["e"].Get<int>().value(), 4096);
}

TEST(Json, ErrorsNameThePlace) {
  ASSERT_OK_AND_ASSIGN(
      const JsonNode root,
      JsonNode::Parse(R"({"a": {"b": 1.5, "big": 18446744073709551615}, "s": "x"})", "f"));
  EXPECT_THAT(root["a"]["b"].Get<int>(), FailsWith("f: a.b must be an integer, but is 1.5"));
  EXPECT_THAT(root["a"]["big"].Get<int64_t>(), FailsWith("f: a.big"));
  EXPECT_THAT(root["a"]["c"].Get<bool>(), FailsWith("f: a.c is missing"));
  EXPECT_THAT(root["s"]["x"]["y"].GetOr(1), FailsWith("f: s must be an object"));
  EXPECT_THAT(root["a"].Items(), FailsWith("f: a must be a list"));
  EXPECT_THAT(root["s"].Members(), FailsWith("f: s must be an object"));
}

TEST(Json, RefusesOtherText) {
  EXPECT_THAT(JsonNode::Parse("{\n\"a\": 1,\n}", "f"),
              AllOf(FailsWith("f is not valid JSON"), FailsWith("line 3")));
  EXPECT_THAT(JsonNode::Parse("", "f"), FailsWith("f is not valid JSON"));
  EXPECT_THAT(JsonNode::Parse("{\"\xff\\", "f"), FailsWith("f is not valid JSON"));
  EXPECT_THAT(JsonNode::Parse(std::string(100'000, '[') + std::string(100'000, ']'), "f"),
              FailsWith("f must be a JSON object"));
  EXPECT_THAT(JsonNode::Parse("version https://git-lfs.github.com/spec/v1\n", "f"),
              FailsWith("git lfs pull"));
}

TEST(Json, OnlyAMissingFileIsAbsent) {
  const TempFolder folder;
  EXPECT_TRUE(absl::IsNotFound(JsonNode::Read(folder.path() / "none").status()));
  EXPECT_FALSE(JsonNode::ReadIfExists(folder.path() / "none").value().present());
  EXPECT_THAT(JsonNode::ReadIfExists(folder.path()), FailsWith("is a folder"));
}

constexpr char kFirst[] = "model-00001-of-00002.safetensors";
constexpr char kSecond[] = "model-00002-of-00002.safetensors";

// `indexed` are the files that an index names, if there is one.
absl::StatusOr<WeightFiles> Choose(const std::vector<std::string>& files,
                                   const std::vector<std::string>& indexed = {}) {
  if (indexed.empty()) return ChooseWeightFiles(files, std::nullopt);
  std::string entries;
  for (const std::string& file : indexed) {
    absl::StrAppend(&entries, entries.empty() ? "\"" : ", \"", entries.size(), "\": \"", file,
                    "\"");
  }
  return ChooseWeightFiles(files, R"({"weight_map": {)" + entries + "}}");
}

constexpr char kSingle[] = "model.safetensors";

TEST(WeightFiles, ASingleFileServesUnlessThereAreShardsToo) {
  EXPECT_THAT(Choose({kSingle, "consolidated.safetensors"})->names, ElementsAre(kSingle));
  EXPECT_THAT(Choose({kSingle, "consolidated.safetensors"}, {kSingle})->names,
              ElementsAre(kSingle));
  EXPECT_THAT(Choose({kSingle, "extra.safetensors"}, {kFirst, kSecond})->names,
              ElementsAre(kSingle));
  EXPECT_THAT(ChooseWeightFiles({{kSingle}}, "not JSON")->names, ElementsAre(kSingle));
  const auto names_both = AllOf(FailsWith("one with model.safetensors"), FailsWith(kFirst));
  EXPECT_THAT(Choose({kFirst, kSecond, kSingle}, {kFirst, kSecond}), names_both);
  EXPECT_THAT(Choose({kFirst, kSingle}, {kFirst, kSecond}), names_both);
  EXPECT_THAT(Choose({kFirst, kSecond, kSingle}), names_both);
  EXPECT_THAT(Choose({kFirst, kSingle}), names_both);
}

TEST(WeightFiles, AnOlderSetNeverStandsInForAMissingShard) {
  const std::string older = "model-00001-of-00001.safetensors";
  EXPECT_THAT(Choose({kFirst, older}, {kFirst, kSecond}),
              FailsWith(std::string("lacks ") + kSecond));
  EXPECT_THAT(Choose({kFirst, older}), AllOf(FailsWith(kFirst), FailsWith(older)));
}

TEST(WeightFiles, ASetMayStartAtZero) {
  const std::string zeroth = "model-00000-of-00002.safetensors";
  EXPECT_THAT(Choose({zeroth, kFirst, kSecond})->names, ElementsAre(zeroth, kFirst, kSecond));
  EXPECT_THAT(
      Choose({zeroth, kFirst, kSecond, "original/model.safetensors"}, {zeroth, kFirst, kSecond})
          ->names,
      ElementsAre(zeroth, kFirst, kSecond));
}

TEST(WeightFiles, AutoGptqsNameServesIfItIsTheOnlyOne) {
  const std::string name = "gptq_model-4bit-128g.safetensors";
  ASSERT_OK_AND_ASSIGN(const WeightFiles chosen, Choose({name, "config.json"}));
  EXPECT_THAT(chosen.names, ElementsAre(name));
  EXPECT_THAT(Choose({name, "gptq_model-8bit-32g.safetensors"}), FailsWith("under that name"));
}

TEST(WeightFiles, TheIndexLeavesOutOtherCopies) {
  ASSERT_OK_AND_ASSIGN(
      const WeightFiles chosen,
      Choose({"consolidated.safetensors", "original/model.safetensors", kSecond, kFirst},
             {kSecond, kFirst, kSecond}));
  EXPECT_THAT(chosen.names, ElementsAre(kFirst, kSecond));
  EXPECT_EQ(chosen.warning, "");
}

TEST(WeightFiles, ShardsThatTheIndexDoesNotNameAreRefusedExceptOnTheHub) {
  const std::string indexed = "model-00001-of-00001.safetensors";
  const auto names_both = AllOf(FailsWith("two sets"), FailsWith(indexed), FailsWith(kFirst));
  EXPECT_THAT(Choose({indexed, kFirst, kSecond}, {indexed}), names_both);
  EXPECT_THAT(Choose({indexed, kFirst}, {indexed}), names_both);
  EXPECT_THAT(Choose({kSingle, kFirst, kSecond}, {kSingle}), FailsWith("two sets"));
  // A shard of the indexed set may hold no tensor that the index lists.
  EXPECT_THAT(Choose({kFirst, kSecond}, {kFirst})->names, ElementsAre(kFirst));

  const std::vector<std::string> files = {indexed, kFirst, kSecond};
  const std::string index = R"({"weight_map": {"a": ")" + indexed + "\"}}";
  ASSERT_OK_AND_ASSIGN(const WeightFiles chosen,
                       ChooseWeightFiles(files, index, WeightSource::kHub));
  EXPECT_THAT(chosen.names, ElementsAre(indexed));
}

TEST(WeightFiles, ACompleteSetStandsInForAStaleOrMissingIndex) {
  ASSERT_OK_AND_ASSIGN(const WeightFiles stale,
                       Choose({kFirst, kSecond}, {"model-00001-of-00005.safetensors"}));
  EXPECT_THAT(stale.names, ElementsAre(kFirst, kSecond));
  EXPECT_THAT(stale.warning, HasSubstr("model-00001-of-00005.safetensors"));

  const std::string odd = "model.safetensors-00001-of-00001.safetensors";
  ASSERT_OK_AND_ASSIGN(const WeightFiles missing,
                       Choose({odd, "models/model-00001-of-00001.safetensors",
                               "consolidated-00001-of-00001.safetensors"}));
  EXPECT_THAT(missing.names, ElementsAre(odd));
  EXPECT_THAT(missing.warning, HasSubstr("index.json is missing"));
}

TEST(WeightFiles, Refusals) {
  EXPECT_THAT(Choose({kFirst}, {kFirst, kSecond}), FailsWith(kSecond));
  EXPECT_THAT(Choose({kSecond}), FailsWith(kFirst));
  EXPECT_THAT(Choose({"model-00001-of-00009.safetensors"}), FailsWith("and 5 more"));
  EXPECT_THAT(Choose({kFirst}, {"../elsewhere.safetensors"}), FailsWith("lacks ../elsewhere"));
  EXPECT_THAT(Choose({kFirst, kSecond, "model-00001-of-00001.safetensors"}),
              FailsWith("remove the set that is out of date"));
  EXPECT_THAT(Choose({"pytorch_model.bin"}), FailsWith("pytorch_model.bin is a PyTorch pickle"));
  EXPECT_THAT(Choose({"consolidated.safetensors"}), FailsWith("consolidated.safetensors is not"));
  EXPECT_THAT(Choose({"config.json"}), FailsWith("--random-weights"));
  EXPECT_THAT(ChooseWeightFiles({}, "{}"), FailsWith("index.json: weight_map names no tensors"));
}

// The files are named 0, 1 and so on.
absl::StatusOr<TensorTable> Open(const std::vector<std::string>& contents) {
  const TempFolder folder;
  std::vector<std::string> names;
  for (const std::string& content : contents) {
    names.push_back(std::to_string(names.size()));
    WriteFile(folder.path() / names.back(), content);
  }
  return TensorTable::Open(folder.path(), names);
}

std::string OneTensor(const std::string& shape, const std::string& offsets, const char* data) {
  return Container(
      R"({"t": {"dtype": "F16", "shape": )" + shape + R"(, "data_offsets": )" + offsets + "}}",
      data);
}

TEST(Safetensors, ReadsScalarsEmptyTensorsAndUnknownTypesAtAnyOffset) {
  ASSERT_OK_AND_ASSIGN(const TensorTable table, Open({Container(R"({"__metadata__": null,
      "odd": {"dtype": "F4", "shape": [2], "data_offsets": [0, 1]},
      "scalar": {"dtype": "F32", "shape": [], "data_offsets": [1, 5]},
      "empty": {"dtype": "BF16", "shape": [3, 0], "data_offsets": [5, 5]}}  )",
                                                                "abcde")}));
  ASSERT_EQ(table.all().size(), 3);
  EXPECT_EQ(AsText(table.Find("scalar")->bytes), "bcde");
  EXPECT_EQ(table.Find("empty")->Describe(), "BF16 [3, 0]");
  EXPECT_THAT(table.Require("other"), FailsWith("/0 has no tensor other"));
}

TEST(Safetensors, EveryTruncationIsNamed) {
  const std::string whole = OneTensor("[2]", "[0, 4]", "abcd");
  EXPECT_OK(Open({whole}));
  for (size_t size = 0; size < whole.size(); ++size) {
    EXPECT_THAT(Open({whole.substr(0, size)}), FailsWith("/0 is truncated")) << size;
  }
}

TEST(Safetensors, RefusesFaultyHeaders) {
  const std::pair<std::string, std::string> cases[] = {
      {"version https://git-lfs.github.com/spec/v1\noid sha256:00\n", "git lfs pull"},
      {"<!DOCTYPE html><html>", "is not a safetensors file"},
      {std::string(16, '\xff'), "is not a safetensors file"},
      {std::string(16, '\0'), "is not valid JSON"},
      {Container(R"({"t": 3})", ""), "t must be an object"},
      {OneTensor("[3]", "[0, 4]", "abcd"), "F16 [3], which does not match its 4 bytes"},
      {OneTensor("[4611686018427387904, 2]", "[0, 0]", ""), "does not match its 0 bytes"},
      {OneTensor("[-1, -2]", "[0, 4]", "abcd"), "t.shape[0] is negative"},
      {OneTensor("null", "[0, 2]", "ab"), "t.shape must be a short list"},
      {OneTensor("[2]", "[4, 0]", "abcd"), "not a start and an end"},
      {OneTensor("[2]", "[4]", "abcd"), "not a start and an end"},
      {OneTensor("[2]", "[-4, 0]", "abcd"), "t.data_offsets[0] is negative"},
      {OneTensor("[2]", "[9223372036854775803, 9223372036854775807]", "abcd"), "is truncated"},
  };
  for (const auto& [content, message] : cases) {
    EXPECT_THAT(Open({content}), AllOf(FailsWith("/0"), FailsWith(message)));
  }
}

TEST(Safetensors, ShardsMayRepeatATensorButNotDisagree) {
  const std::string shard = OneTensor("[1]", "[0, 2]", "ab");
  EXPECT_OK(Open({shard, shard}));
  EXPECT_THAT(Open({shard, OneTensor("[1]", "[0, 2]", "xy")}), FailsWith("/1: tensor t differs"));
}

}  // namespace
}  // namespace nibble
