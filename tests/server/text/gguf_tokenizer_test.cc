// The small tokenizers, as the keys of a GGUF file have them.
#include <nlohmann/json.hpp>

#include "backend/checkpoint/checkpoint.h"
#include "tests/backend/checkpoint/edited_gguf.h"
#include "tests/server/text/families.h"
#include "tests/support/status.h"

namespace nibble::test {
namespace {

using nlohmann::json;
using Strings = std::vector<std::string>;
using ::testing::ElementsAre;

constexpr int kNormal = 1, kSpecial = 3, kAdded = 4, kUnused = 5, kByte = 6;

EditedGguf WithTokens(const char* model, const char* pre, const Strings& tokens,
                      const std::vector<int>& kinds, const Strings& merges = {},
                      const char* base = "qwen2-gguf") {
  EditedGguf file(base);
  file.Set("tokenizer.ggml.model", model)
      .Set("tokenizer.ggml.pre", pre)
      .Set("tokenizer.ggml.tokens", tokens)
      .Set("tokenizer.ggml.token_type", kinds)
      .Set("tokenizer.ggml.merges", merges);
  for (const std::string name : {"bos", "eos", "unknown", "padding"}) {
    file.Set("tokenizer.ggml." + name + "_token_id", -1);
  }
  return file;
}

EditedGguf Converted(const std::string& family, const char* model, const char* pre) {
  const json original = json::parse(ReadFile(FamilyFolder(family) / "tokenizer.json"));
  Strings tokens, merges;
  std::vector<int> kinds;
  const auto put = [&](size_t id, const std::string& spelling, int kind) {
    tokens.resize(std::max(tokens.size(), id + 1));
    kinds.resize(tokens.size());
    tokens[id] = spelling;
    kinds[id] = kind;
  };
  for (const auto& [spelling, id] : original["model"]["vocab"].items()) {
    put(id, spelling, spelling.starts_with("<0x") ? kByte : kNormal);
  }
  for (const json& token : original["added_tokens"]) {
    put(token["id"], token["content"], token["special"] ? kSpecial : kAdded);
  }
  put(tokens.size(), "[PAD]", kUnused);
  put(tokens.size(), absl::StrCat("[PAD", tokens.size(), "]"), kAdded);
  for (const json& merge : original["model"]["merges"]) {
    merges.push_back(merge.is_string()
                         ? merge.get<std::string>()
                         : merge[0].get<std::string>() + " " + merge[1].get<std::string>());
  }
  std::vector<float> scores(tokens.size());
  for (size_t id = 0; id < scores.size(); ++id) scores[id] = -static_cast<float>(id);
  return WithTokens(model, pre, tokens, kinds, merges)
      .Set("tokenizer.ggml.scores", scores)
      .Set("tokenizer.ggml.unknown_token_id", 0)
      .Set("tokenizer.ggml.bos_token_id", kBos)
      .Set("tokenizer.ggml.eos_token_id", kEos);
}

absl::StatusOr<std::unique_ptr<Tokenizer>> Load(const EditedGguf& file) {
  const TempFolder folder;
  return Tokenizer::Load(*OpenCheckpoint(file.Write(folder)));
}

TEST(GgufTokenizer, GivesWhatTheOriginalRecorded) {
  const Strings texts = json::parse(ReadFile(DataPath("tokenizers/texts.json")))["texts"];
  const std::tuple<const char*, const char*, const char*> cases[] = {
      {"llama3", "gpt2", "llama-bpe"}, {"nemo", "gpt2", "tekken"},    {"qwen", "gpt2", "qwen2"},
      {"qwen3_5", "gpt2", "qwen35"},   {"smollm2", "gpt2", "smollm"}, {"smollm2", "gpt2", "refact"},
      {"mistral", "llama", "default"}, {"gemma", "gemma4", "default"}};
  for (const auto& [family, model, pre] : cases) {
    SCOPED_TRACE(family);
    ASSERT_OK_AND_ASSIGN(const auto tokenizer, Load(Converted(family, model, pre)));
    const json expected = json::parse(ReadFile(FamilyFolder(family) / "expected.json"));
    EXPECT_EQ(tokenizer->size(), expected["size"].get<int>());
    EXPECT_EQ(tokenizer->eos_token_id(), kEos);
    EXPECT_EQ(tokenizer->Encode(texts[1], true).value(),
              expected["first_with_special_tokens"][1].get<Ids>());
    for (size_t i = 0; i < texts.size(); ++i) {
      const Ids ids = expected["ids"][i];
      EXPECT_EQ(PlainIds(*tokenizer, texts[i]), ids) << texts[i];
      EXPECT_EQ(tokenizer->Decode(ids), expected["decoded"][i].get<std::string>());
    }
  }
}

TEST(GgufTokenizer, Gpt4oKeepsContractionsAndThreeDigitsInAWord) {
  const auto ids = [](const char* pre) {
    const EditedGguf file = WithTokens("gpt2", pre, {"a", "'", "s", "'s", "a's", "1", "11", "111"},
                                       std::vector(8, kNormal), {"' s", "a 's", "1 1", "11 1"});
    return PlainIds(*Load(file).value(), "a's1111");
  };
  EXPECT_THAT(ids("gpt-4o"), ElementsAre(4, 7, 5));
  EXPECT_THAT(ids("gpt-2"), ElementsAre(0, 3, 6, 6));
}

TEST(GgufTokenizer, GraniteDoesNotSplitDigitsAsRefactDoes) {
  const auto ids = [](const char* base) {
    const EditedGguf file =
        WithTokens("gpt2", "refact", {"Ġ", "ĠĠ", "1"}, {1, 1, 1}, {"Ġ Ġ"}, base);
    return PlainIds(*Load(file).value(), "  1");
  };
  EXPECT_THAT(ids("qwen2-gguf"), ElementsAre(1, 2));
  EXPECT_THAT(ids("granite-moe-gguf"), ElementsAre(0, 0, 2));
}

TEST(GgufTokenizer, ScoresOrderTheMerges) {
  EditedGguf file = WithTokens("llama", "default", {"a", "b", "▁", "▁▁", "▁a", "ab", "▁▁▁"},
                               std::vector(7, kNormal));
  file.Set("tokenizer.ggml.add_space_prefix", 0);
  const auto ids = [&](const std::vector<float>& scores, const char* text) {
    return PlainIds(*Load(file.Set("tokenizer.ggml.scores", scores)).value(), text);
  };
  EXPECT_THAT(ids({0, 0, 0, -9, -2, -1, -9}, " ab"), ElementsAre(2, 5));
  EXPECT_THAT(ids({0, 0, 0, -9, -1, -2, -9}, " ab"), ElementsAre(4, 1));
  EXPECT_THAT(ids({0, 0, 0, -9, -1, -2, -9}, "    "), ElementsAre(6, 2));
  EXPECT_THAT(ids(std::vector(7, -1000.f), "  ab"), ElementsAre(2, 4, 1));
}

TEST(GgufTokenizer, Gemma4sMarkersAreSpecialAgain) {
  const EditedGguf file =
      WithTokens("gemma4", "", {"<|channel>", "<channel|>", "<b>"}, std::vector(3, kAdded));
  ASSERT_OK_AND_ASSIGN(const auto tokenizer, Load(file));
  EXPECT_EQ(tokenizer->Decode(Ids{0, 1, 2}), "<b>");
}

TEST(GgufTokenizer, WhatItCannotFollowIsNamed) {
  const auto with = [](const std::string& key, const auto& value) {
    const EditedGguf file = WithTokens("gpt2", "qwen2", {"a", "b", "c"}, {1, 1, 1});
    return Load(EditedGguf(file).Set("tokenizer.ggml." + key, value)).status();
  };
  EXPECT_OK(with("add_eos_token", 0));
  EXPECT_THAT(with("add_eos_token", 1), FailsWith("eos_token_id is missing"));
  EXPECT_THAT(with("model", "t5"), FailsWith("model.gguf: key tokenizer.ggml.model is \"t5\""));
  EXPECT_THAT(with("pre", "falcon"), FailsWith("tokenizer.ggml.pre is \"falcon\""));
  EXPECT_THAT(with("normalizer.lowercase", 1), FailsWith("lowercase is not supported"));
  EXPECT_THAT(with("tokens", Strings{"a", "b", "a"}), FailsWith("has \"a\" twice"));
  EXPECT_THAT(with("tokens", Strings{"a", "b", "\xff"}), FailsWith("not UTF-8"));
  EXPECT_THAT(with("token_type", std::vector{1, 1}), FailsWith("has 2 items for 3 tokens"));
  EXPECT_THAT(with("token_type", std::vector{1, 1, 7}), FailsWith("unknown type 7"));
  EXPECT_THAT(with("eos_token_id", 3), FailsWith("eos_token_id must be an integer from 0 to 2"));
  EXPECT_THAT(with("merges", Strings{"a b"}), FailsWith("model.gguf: model.merges has \"a b\""));
  EXPECT_THAT(Load(WithTokens("llama", "", {"a", "b", std::string(257, 'a')}, {1, 1, 1})),
              FailsWith("257 bytes, but the limit is 256"));
}

}  // namespace
}  // namespace nibble::test
