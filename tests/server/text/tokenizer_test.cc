#include "server/text/tokenizer.h"

#include <algorithm>
#include <nlohmann/json.hpp>
#include <thread>

#include "backend/checkpoint/folder_checkpoint.h"
#include "tests/server/text/families.h"
#include "tests/support/status.h"

namespace nibble::test {
namespace {

using nlohmann::json;
using ::testing::ElementsAre;

std::string Repeat(std::string_view piece, int times) {
  std::string text;
  for (int i = 0; i < times; ++i) text += piece;
  return text;
}

// Compares with what the `tokenizers` library recorded.
class FamilyTest : public ::testing::TestWithParam<const char*> {
 protected:
  const std::unique_ptr<Tokenizer> tokenizer_ = LoadFamily(GetParam());
  const std::vector<std::string> texts_ =
      json::parse(ReadFile(DataPath("tokenizers/texts.json")))["texts"];
  const json expected_ = json::parse(ReadFile(FamilyFolder(GetParam()) / "expected.json"));
};
INSTANTIATE_TEST_SUITE_P(All, FamilyTest, ::testing::ValuesIn(kFamilies),
                         [](const auto& test) { return test.param; });

TEST_P(FamilyTest, EncodesAsRecorded) {
  EXPECT_EQ(tokenizer_->size(), expected_["size"].get<int>());
  ASSERT_EQ(texts_.size(), expected_["ids"].size());
  for (size_t i = 0; i < texts_.size(); ++i) {
    EXPECT_EQ(PlainIds(*tokenizer_, texts_[i]), expected_["ids"][i].get<Ids>()) << texts_[i];
  }
}

TEST_P(FamilyTest, AddsSpecialTokensAsRecorded) {
  const std::vector<Ids> expected = expected_["first_with_special_tokens"];
  for (size_t i = 0; i < expected.size(); ++i) {
    EXPECT_EQ(tokenizer_->Encode(texts_[i], true).value(), expected[i]) << texts_[i];
  }
}

TEST_P(FamilyTest, DecodesAsRecorded) {
  for (const auto& [ids, texts] : {std::pair("ids", "decoded"), {"noise", "noise_decoded"}}) {
    for (size_t i = 0; i < expected_[ids].size(); ++i) {
      EXPECT_EQ(tokenizer_->Decode(expected_[ids][i].get<Ids>()),
                expected_[texts][i].get<std::string>())
          << expected_[ids][i];
    }
  }
}

TEST_P(FamilyTest, EncodesOnManyThreadsAtOnce) {
  const std::vector<Ids> expected = expected_["ids"];
  std::vector<std::jthread> threads;
  for (int thread = 0; thread < 4; ++thread) {
    threads.emplace_back([&] {
      for (size_t i = 0; i < 10 * texts_.size(); ++i) {
        EXPECT_EQ(PlainIds(*tokenizer_, texts_[i % texts_.size()]), expected[i % texts_.size()]);
      }
    });
  }
}

// Were any of these quadratic, the test would not end for hours.
TEST_P(FamilyTest, SurvivesLongRunsAndKeepsItsBound) {
  const std::string_view pieces[] = {"a",      "A",       " ",    "\n",
                                     "7",      {"\0", 1}, "\x04", "\u0301\u0323",
                                     "\u212A", "\u3000",  "<s",   "<both> "};
  for (const std::string_view piece : pieces) {
    const std::string text = "<right>" + Repeat(piece, (1 << 18) / piece.size()) + "<left>";
    ASSERT_OK_AND_ASSIGN(const Ids ids, tokenizer_->Encode(text, false));
    EXPECT_GE(ids.size(), tokenizer_->MinTokens(text)) << piece;
  }
}

TEST(TokenizerTest, AMegabyteOfOneCharacterComesBackWhole) {
  for (const char* family : {"llama2", "llama3"}) {
    const auto tokenizer = LoadFamily(family);
    for (const char character : {'a', ' ', '\0'}) {
      const std::string text(1 << 20, character);
      EXPECT_TRUE(tokenizer->Decode(PlainIds(*tokenizer, text)) == text) << family << character;
    }
  }
}

TEST(TokenizerTest, TheBoundTellsAHugePromptFromOneThatFits) {
  const std::string text = Repeat("The ferry leaves. ", 100'000);
  for (const char* family : {"llama2", "mistral", "gemma", "llama3", "nemo", "qwen", "smollm2"}) {
    EXPECT_GT(LoadFamily(family)->MinTokens(text), 32'768) << family;
  }
}

TEST(TokenizerTest, RefusesTextThatIsNotUtf8) {
  const auto tokenizer = LoadFamily("qwen");
  for (const char* bad : {"\xFF", "\xE6\xB8", "\xED\xA0\x80", "\xC0\x80", "\xF4\x90\x80\x80"}) {
    EXPECT_THAT(tokenizer->Encode(std::string("ab") + bad, true), FailsWith("UTF-8 at byte 2"));
  }
}

TEST(TokenizerTest, TextThatSpellsBosCanHaveItOnce) {
  for (const char* family : {"llama2", "mistral", "llama3"}) {
    const auto tokenizer = LoadFamily(family);
    EXPECT_EQ(std::ranges::count(tokenizer->Encode("<s>Hello", false).value(), kBos), 1);
    EXPECT_EQ(std::ranges::count(tokenizer->Encode("Hello", true).value(), kBos), 1);
    EXPECT_EQ(std::ranges::count(tokenizer->Encode("Hello", false).value(), kBos), 0);
  }
}

TEST(TokenizerTest, PiecesAreRawBytes) {
  for (const char* family : {"gemma", "llama3"}) {
    const auto tokenizer = LoadFamily(family);
    std::string joined;
    for (const int32_t id : PlainIds(*tokenizer, "<s> the 龘\n")) joined += tokenizer->Piece(id);
    EXPECT_EQ(joined, "<s> the 龘\n");
    EXPECT_EQ(tokenizer->Piece(PlainIds(*tokenizer, "龘")[0]), "\xE9");
  }
}

TEST(TokenizerTest, PaddingIdsHaveNoText) {
  const auto tokenizer = LoadFamily("qwen");
  EXPECT_EQ(tokenizer->Piece(tokenizer->size() - 1), "</think>");
  for (const int32_t id : {tokenizer->size(), INT32_MAX, -1}) {
    EXPECT_EQ(tokenizer->Piece(id), "");
    EXPECT_EQ(tokenizer->Decode(Ids{id}), "");
  }
}

// Loads edited copies of a tokenizer.
class LoadTest : public ::testing::Test {
 protected:
  void Write(const char* name, std::string_view content) {
    WriteFile(folder_.path() / name, content);
  }
  absl::StatusOr<std::unique_ptr<Tokenizer>> Load() {
    return Tokenizer::Load(FolderCheckpoint(folder_.path()));
  }
  absl::StatusOr<std::unique_ptr<Tokenizer>> LoadWith(const char* pointer, const char* value) {
    json edited = original_;
    edited[json::json_pointer(pointer)] = json::parse(value);
    Write("tokenizer.json", edited.dump());
    return Load();
  }

  const TempFolder folder_;
  const json original_ = json::parse(ReadFile(FamilyFolder("llama2") / "tokenizer.json"));
};

TEST_F(LoadTest, FindsTheEosToken) {
  Write("tokenizer.json", original_.dump());
  EXPECT_EQ(Load().value()->eos_token_id(), std::nullopt);
  Write("special_tokens_map.json", R"({"eos_token": {"content": "</s>", "lstrip": false}})");
  Write("tokenizer_config.json", R"({"eos_token": null, "model_max_length": 1e30})");
  EXPECT_EQ(Load().value()->eos_token_id(), kEos);
  Write("tokenizer_config.json", R"({"eos_token": "[INST]"})");
  EXPECT_EQ(Load().value()->eos_token_id(), Load().value()->size() - 1);
  Write("tokenizer_config.json", R"({"eos_token": 2})");
  EXPECT_THAT(Load(), FailsWith("tokenizer_config.json: eos_token"));
}

TEST_F(LoadTest, WarnsOfAnEosTokenThatItLacks) {
  Write("tokenizer.json", original_.dump());
  Write("tokenizer_config.json", R"({"eos_token": "</s> "})");
  ::testing::internal::CaptureStdout();
  EXPECT_EQ(Load().value()->eos_token_id(), std::nullopt);
  EXPECT_THAT(::testing::internal::GetCapturedStdout(),
              ::testing::HasSubstr(R"(tokenizer_config.json: eos_token "</s> " ends no answer)"));
}

TEST_F(LoadTest, TakesAByteOrderMarkAndCrlf) {
  std::string text = "\xEF\xBB\xBF";
  for (const char byte : original_.dump(1)) text += byte == '\n' ? "\r\n" : std::string(1, byte);
  Write("tokenizer.json", text);
  ASSERT_OK_AND_ASSIGN(const auto tokenizer, Load());
  EXPECT_EQ(PlainIds(*tokenizer, "the ferry"), PlainIds(*LoadFamily("llama2"), "the ferry"));
}

// Early Llama 2 files are like this. `tokenizers` gives the same ids, but overlooks when decoding
// that such a token is special.
TEST_F(LoadTest, ANormalizedSpecialTokenStaysOutOfTheText) {
  ASSERT_OK_AND_ASSIGN(const auto tokenizer, LoadWith("/added_tokens/2/normalized", "true"));
  const Ids ids = PlainIds(*tokenizer, "the ferry </s>");
  EXPECT_EQ(ids.back(), kEos);
  EXPECT_EQ(tokenizer->Decode(ids), "the ferry");
}

TEST_F(LoadTest, NeverTruncatesAPrompt) {
  ASSERT_OK_AND_ASSIGN(const auto tokenizer, LoadWith("/truncation", R"({"max_length": 2})"));
  EXPECT_THAT(PlainIds(*tokenizer, "<s><s></s>"), ElementsAre(kBos, kBos, kEos));
}

TEST_F(LoadTest, NamesAMissingOrBrokenFile) {
  EXPECT_THAT(Load(), FailsWith("tokenizer.json is missing"));
  Write("tokenizer.json", original_.dump().substr(0, 500));
  EXPECT_THAT(Load(), FailsWith("tokenizer.json is not valid JSON"));
}

TEST_F(LoadTest, RefusesByNameWhatItCannotDo) {
  const struct {
    const char* pointer;
    const char* value;
    const char* message;
  } cases[] = {
      {"/model/type", R"("Unigram")", "model is Unigram"},
      {"/model", "null", "model.vocab"},
      {"/model/dropout", "0.1", "model.dropout"},
      {"/model/end_of_word_suffix", R"("</w>")", "model.end_of_word_suffix"},
      {"/model/vocab/a", "-1", "must be an id"},
      {"/model/vocab/a", "2000000000", "must be an id"},
      {"/model/merges", "null", "model.merges"},
      {"/model/merges/3", R"("one")", "not two tokens, at 3"},
      {"/model/merges/3", R"(["a", 1])", "not two tokens, at 3"},
      {"/model/merges/3", R"(["a", "zzz"])", "zzz"},
      {"/added_tokens/0/content", "7", "content"},
      {"/normalizer", R"({"type": "Precompiled"})", "normalizer is Precompiled"},
      {"/normalizer/normalizers/1/pattern", R"({"Regex": " +"})", "is a Regex"},
      {"/normalizer/normalizers/1/pattern", R"({"String": ""})", "pattern is empty"},
      {"/pre_tokenizer", R"({"type": "Whitespace"})", "pre_tokenizer is Whitespace"},
      {"/pre_tokenizer", R"({"type": "Split", "pattern": {"Regex": "(a"}})",
       "not a regular expression"},
      {"/pre_tokenizer", R"({"type": "Split", "pattern": {"String": "a"}, "behavior": "Odd"})",
       "behavior is Odd"},
      {"/pre_tokenizer", R"({"type": "Metaspace", "replacement": "_", "prepend_scheme": "last"})",
       "prepend_scheme is last"},
      {"/post_processor", R"({"type": "BertProcessing"})", "post_processor is BertProcessing"},
      {"/post_processor/special_tokens/<s>/ids/0", "99999", "is 99999"},
      {"/post_processor/special_tokens", "{}", "ids is missing"},
      {"/post_processor/single", "[]", "exactly one Sequence"},
      {"/decoder", "null", "decoder is missing"},
      {"/decoder", R"({"type": "WordPiece"})", "decoder is WordPiece"},
      {"/decoder/decoders/3/stop", "1", "Strip"},
  };
  for (const auto& [pointer, value, message] : cases) {
    const auto result = LoadWith(pointer, value);
    EXPECT_THAT(result, FailsWith(message)) << pointer;
    EXPECT_THAT(result, FailsWith("tokenizer.json")) << pointer;
  }
}

TEST_F(LoadTest, RefusesEndlessNesting) {
  const std::string nested =
      Repeat(R"({"type": "Sequence", "normalizers": [)", 100) + Repeat("]}", 100);
  EXPECT_THAT(LoadWith("/normalizer", nested.c_str()), FailsWith("limit of 64 steps"));
}

TEST_F(LoadTest, APatternThatMatchesNothingSplitsBetweenCharacters) {
  ASSERT_OK_AND_ASSIGN(
      const auto tokenizer,
      LoadWith("/pre_tokenizer",
               R"({"type": "Split", "pattern": {"Regex": "z*"}, "behavior": "Isolated"})"));
  const json& vocabulary = original_["model"]["vocab"];
  EXPECT_EQ(PlainIds(*tokenizer, "th"),
            (Ids{vocabulary["\u2581"], vocabulary["t"], vocabulary["h"]}));
}

}  // namespace
}  // namespace nibble::test
