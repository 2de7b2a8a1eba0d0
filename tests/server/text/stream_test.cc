// Text as it streams: the detokenizer, and then the stop strings.
#include <algorithm>
#include <random>

#include "server/text/detokenizer.h"
#include "server/text/stop_strings.h"
#include "server/text/utf8.h"
#include "tests/server/text/families.h"
#include "tests/support/status.h"

namespace nibble::test {
namespace {

using ::testing::ElementsAre;
using Strings = std::vector<std::string>;

// One delta for each token, and one for the flush.
Strings Deltas(const Tokenizer& tokenizer, const Ids& prompt, const Ids& generated) {
  Detokenizer detokenizer(tokenizer, prompt);
  Strings deltas;
  for (const int32_t id : generated) deltas.push_back(detokenizer.Push(id));
  deltas.push_back(detokenizer.Flush());
  return deltas;
}

std::string Join(const Strings& pieces) {
  std::string text;
  for (const std::string& piece : pieces) text += piece;
  return text;
}

// One token for each byte: <0xNN>, where the vocabulary has those.
Ids ByteIds(const Tokenizer& tokenizer, std::string_view bytes) {
  Ids ids;
  for (const char& byte : bytes) {
    int32_t id = 0;
    while (tokenizer.Piece(id) != std::string_view(&byte, 1)) ++id;
    ids.push_back(id);
  }
  return ids;
}

TEST(DetokenizerTest, HoldsBackAnUnfinishedCharacter) {
  for (const char* family : {"llama2", "qwen"}) {
    const auto tokenizer = LoadFamily(family);
    EXPECT_THAT(Deltas(*tokenizer, {}, ByteIds(*tokenizer, "🙂\né")),
                ElementsAre("", "", "", "🙂", "\n", "", "é", ""));
  }
}

TEST(DetokenizerTest, ACharacterSurvivesSkippedTokensInsideIt) {
  for (const char* family : {"llama2", "qwen"}) {
    const auto tokenizer = LoadFamily(family);
    const Ids bytes = ByteIds(*tokenizer, "é");
    EXPECT_EQ(Join(Deltas(*tokenizer, {}, {bytes[0], kEos, tokenizer->size(), -1, bytes[1]})), "é");
  }
}

TEST(DetokenizerTest, FlushReplacesAnUnfinishedCharacter) {
  const auto byte_level = LoadFamily("qwen");
  EXPECT_THAT(Deltas(*byte_level, {}, ByteIds(*byte_level, "\xF0\x9F")),
              ElementsAre("", "", "\uFFFD"));
  const auto byte_fallback = LoadFamily("llama2");
  EXPECT_THAT(Deltas(*byte_fallback, {}, ByteIds(*byte_fallback, "\xF0\x9F")),
              ElementsAre("", "", "\uFFFD\uFFFD"));
}

TEST(DetokenizerTest, AnInvalidByteSpoilsTheRestOfItsRunOnly) {
  const auto tokenizer = LoadFamily("llama2");
  Ids ids = ByteIds(*tokenizer, "\n\xFF\n");
  for (const int32_t id : PlainIds(*tokenizer, "the\n")) ids.push_back(id);
  EXPECT_EQ(Join(Deltas(*tokenizer, {}, ids)), "\n\uFFFD\uFFFD the\n");
}

TEST(DetokenizerTest, TheFirstWordKeepsItsSpaceAfterAPrompt) {
  for (const char* family : {"llama2", "mistral", "unknowns"}) {
    const auto tokenizer = LoadFamily(family);
    const Ids word = PlainIds(*tokenizer, "ferry");
    Ids prompt = PlainIds(*tokenizer, "The");
    EXPECT_EQ(Join(Deltas(*tokenizer, prompt, word)), " ferry") << family;
    prompt.insert(prompt.end(), 100, kEos);
    EXPECT_EQ(Join(Deltas(*tokenizer, prompt, word)), " ferry") << family;
    EXPECT_EQ(Join(Deltas(*tokenizer, {kBos}, word)), "ferry") << family;
  }
}

TEST(DetokenizerTest, ContinuesThePromptWhereverItIsCut) {
  const std::string text = "  The ferry 渡船龘 leaves\n\n at 🙂👍 noon <think> ";
  for (const char* family : kFamilies) {
    const auto tokenizer = LoadFamily(family);
    const Ids ids = tokenizer->Encode(text, true).value();
    for (auto cut = ids.begin(); cut != ids.end(); ++cut) {
      const Ids prompt(ids.begin(), cut);
      if (tokenizer->Decode(prompt).ends_with(kReplacementCharacter)) continue;
      EXPECT_EQ(tokenizer->Decode(prompt) + Join(Deltas(*tokenizer, prompt, {cut, ids.end()})),
                tokenizer->Decode(ids))
          << family << " after " << prompt.size();
    }
  }
}

TEST(DetokenizerTest, RandomTokensGiveValidText) {
  std::mt19937 random(1);
  for (const char* family : kFamilies) {
    const auto tokenizer = LoadFamily(family);
    const bool byte_fallback = tokenizer->Piece(3 + 0xFF) == "\xFF";
    for (int trial = 0; trial < 1000; ++trial) {
      Ids ids(random() % 12);
      for (int32_t& id : ids) id = random() % (tokenizer->size() + 20);
      const Strings deltas = Deltas(*tokenizer, {}, ids);
      for (const std::string& delta : deltas) ASSERT_EQ(ValidUtf8Bytes(delta), delta.size());
      const std::string whole = tokenizer->Decode(ids);
      // The one case in which they differ has its own test above.
      if (byte_fallback && whole.find("\uFFFD\uFFFD") != whole.npos) continue;
      ASSERT_EQ(Join(deltas), whole) << family << ::testing::PrintToString(ids);
    }
  }
}

// One result for each piece, then "[stop]" or the flush.
Strings Filter(const Strings& stops, const Strings& pieces) {
  StopStrings filter(stops);
  Strings results;
  for (const std::string& piece : pieces) results.push_back(filter.Push(piece));
  results.push_back(filter.Flush() + (filter.stopped() ? "[stop]" : ""));
  EXPECT_EQ(filter.Flush(), "");
  return results;
}

TEST(StopStringsTest, PassesTextWithoutStops) {
  EXPECT_THAT(Filter({}, {"a", "b"}), ElementsAre("a", "b", ""));
  EXPECT_THAT(Filter({""}, {"a", "b"}), ElementsAre("a", "b", ""));
}

TEST(StopStringsTest, FindsAStopThatSpansTokensAndEndsInsideOne) {
  EXPECT_THAT(Filter({"\nUser:"}, {"Yes.\n", "Us", "er: more", "later"}),
              ElementsAre("Yes.", "", "", "", "[stop]"));
}

TEST(StopStringsTest, ReleasesAFalseStartOnce) {
  EXPECT_THAT(Filter({"END"}, {"THE", "N", "!", "E", "", "EN"}),
              ElementsAre("TH", "", "EN!", "", "", "E", "EN"));
}

TEST(StopStringsTest, FindsAStopThatOverlapsItsFalseStart) {
  EXPECT_THAT(Filter({"aab"}, {"a", "a", "a", "b"}), ElementsAre("", "", "a", "", "[stop]"));
}

TEST(StopStringsTest, TheEarliestWinsInAnyOrder) {
  EXPECT_THAT(Filter({"c", "bcd"}, {"abcde"}), ElementsAre("a", "[stop]"));
  EXPECT_THAT(Filter({"bcd", "c"}, {"abcde"}), ElementsAre("a", "[stop]"));
  EXPECT_THAT(Filter({"bcd", "c"}, {"ab", "c"}), ElementsAre("a", "b", "[stop]"));
}

TEST(StopStringsTest, NeverSplitsACharacter) {
  EXPECT_THAT(Filter({"éé"}, {"è", "é", "è"}), ElementsAre("è", "", "éè", ""));
}

TEST(StopStringsTest, HoldsBackAMegabyteAByteAtATime) {
  constexpr int kBytes = 1 << 20;
  StopStrings filter({std::string(kBytes, 'a') + "b"});
  size_t sent = 0;
  for (int i = 0; i < 2 * kBytes; ++i) sent += filter.Push("a").size();
  EXPECT_EQ(sent, kBytes);
  EXPECT_EQ(filter.Push("b"), "");
  EXPECT_TRUE(filter.stopped());
}

TEST(StopStringsTest, AgreesWithSearchingTheWholeText) {
  std::mt19937 random(2);
  const auto random_strings = [&](int count, int min_bytes) {
    Strings strings(count);
    for (std::string& text : strings) {
      text.resize(min_bytes + random() % 5);
      for (char& byte : text) byte = "aab"[random() % 3];
    }
    return strings;
  };
  for (int trial = 0; trial < 3000; ++trial) {
    const Strings stops = random_strings(1 + random() % 3, 2);
    const Strings pieces = random_strings(6, 0);
    std::string expected;
    for (const std::string& piece : pieces) {
      expected += piece;
      size_t first = expected.npos;
      for (const std::string& stop : stops) first = std::min(first, expected.find(stop));
      if (first == expected.npos) continue;
      expected = expected.substr(0, first) + "[stop]";
      break;
    }
    ASSERT_EQ(Join(Filter(stops, pieces)), expected) << ::testing::PrintToString(stops);
  }
}

}  // namespace
}  // namespace nibble::test
