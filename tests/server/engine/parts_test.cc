// Prefix keys, the page pool, request checks, and the fake back end's own power to find faults.
#include <functional>

#include "absl/strings/escaping.h"
#include "server/scheduler/sequence_pages.h"
#include "tests/server/engine/rig.h"
#include "tests/support/status.h"

namespace nibble::test {
namespace {

using testing::ElementsAre;
using testing::IsEmpty;

std::string Hex(const PrefixKey& key) {
  return absl::BytesToHexString(std::string(key.begin(), key.end()));
}

TEST(PrefixKeys, AreSha256OfATagTheParentAndTheTokens) {
  const auto keys = MakePrefixKeys(std::vector{1, 2, 3}, "salt", 2);
  ASSERT_EQ(keys.size(), 2);
  // From Python's hashlib. The root has the digest of the adapter, here "", and then the salt.
  EXPECT_EQ(Hex(keys[0]), "0320b9f28cafea51ab2e898071e85e92d7a25066230be3f3befdfcdecc32557e");
  EXPECT_EQ(Hex(keys[1]), "c5a17d54ad1214b51116ac3a4f77d7380f6685fab834de905a675b83fd34b904");
}

TEST(PrefixKeys, DependOnTheSaltAndEveryEarlierToken) {
  const auto keys = MakePrefixKeys(std::vector{1, 2, 3, 4}, "", 2);
  EXPECT_EQ(keys[1], MakePrefixKeys(std::vector{1, 2, 9, 9}, "", 2)[1]);
  EXPECT_NE(keys[2], MakePrefixKeys(std::vector{9, 2, 3, 4}, "", 2)[2]);
  EXPECT_NE(keys[2], MakePrefixKeys(std::vector{1, 2, 3, 4}, "salt", 2)[2]);
  EXPECT_NE(keys[2], MakePrefixKeys(std::vector{1, 2, 3, 4}, "", 2, /*adapter=*/"0")[2]);
}

TEST(PrefixKeys, CannotBeReachedThroughASalt) {
  const auto keys = MakePrefixKeys(std::vector{0}, "secret", 1);
  const std::string parent_and_page = std::string(keys[0].begin(), keys[0].end()).append(4, '\0');
  EXPECT_NE(MakePrefixKeys({}, parent_and_page, 1)[0], keys[1]);
  EXPECT_NE(MakePrefixKeys({}, '\1' + parent_and_page, 1)[0], keys[1]);
}

// With pages of one token, and no window.
const Capacity kPlain{.page_tokens = 1};

SequencePages Compute(PagePool& pool, const std::vector<PrefixKey>& keys) {
  SequencePages pages = SequencePages::Find(kPlain, pool, {});
  pages.Grow(keys.size(), pool);
  pages.Commit(keys.size(), keys, pool);
  return pages;
}

std::vector<PageId> Found(const PagePool& pool, const std::vector<PrefixKey>& keys) {
  return SequencePages::Find(kPlain, pool, keys).tables()[0].pages;
}

TEST(PagePool, TakesFreePagesThenTheEndOfTheLeastRecentSequence) {
  PagePool pool(5);
  const std::vector<PrefixKey> a = {{1}, {2}}, b = {{3}, {4}};
  Compute(pool, a).Release(pool);
  Compute(pool, b).Release(pool);
  EXPECT_EQ(pool.available(), 5);
  SequencePages hit = SequencePages::Find(kPlain, pool, a);
  hit.Share(pool);
  EXPECT_EQ(pool.available(), 3);
  hit.Release(pool);

  EXPECT_THAT((std::vector{pool.Allocate(), pool.Allocate()}), ElementsAre(4, 3));
  EXPECT_THAT(Found(pool, a), ElementsAre(0, 1));
  EXPECT_THAT(Found(pool, b), ElementsAre(2));
  EXPECT_OK(pool.Audit(std::vector{0, 0, 0, 1, 1}));
  EXPECT_THAT(pool.Audit(std::vector{0, 0, 0, 1, 0}), FailsWith("page 4"));
}

TEST(PagePool, FindsNothingPastAGap) {
  PagePool pool(2);
  Compute(pool, {{2}});
  EXPECT_THAT(Found(pool, {{1}, {2}}), IsEmpty());
}

TEST(PagePool, KeepsOnePageForAKeyAndPrefersAHeldOne) {
  PagePool pool(3);
  const std::vector<PrefixKey> keys = {{1}};
  SequencePages first = Compute(pool, keys);
  Compute(pool, keys);
  EXPECT_EQ(Found(pool, keys), first.tables()[0].pages);
  first.Release(pool);
  const SequencePages third = Compute(pool, keys);
  EXPECT_EQ(Found(pool, keys), third.tables()[0].pages);
  EXPECT_OK(pool.Audit(std::vector{0, 1, 1}));
}

absl::Status CheckChanged(const std::function<void(TokenRequest&)>& change, int pages = 8) {
  TokenRequest request = Request(1, 4, 1);
  change(request);
  return CheckRequest(request, {.pages = pages, .page_tokens = 4, .max_context = 20}, 256);
}

TEST(CheckRequest, RefusesWhatCouldNeverFit) {
  EXPECT_OK(CheckChanged([](auto& r) { r.prompt.resize(20); }));
  EXPECT_THAT(CheckChanged([](auto& r) { r.prompt.resize(21); }),
              FailsWith("21 tokens, but the context holds 20"));
  EXPECT_THAT(CheckChanged([](auto& r) { r.prompt.resize(9); }, /*pages=*/2),
              FailsWith("9 tokens, but the KV cache holds 8"));
}

TEST(CheckRequest, RefusesWhatWouldFailAStep) {
  EXPECT_THAT(CheckChanged([](auto& r) { r.prompt.clear(); }), FailsWith("empty"));
  EXPECT_THAT(CheckChanged([](auto& r) { r.prompt[3] = kLastSampled; }), FailsWith("prompt"));
  EXPECT_THAT(CheckChanged([](auto& r) { r.prompt[0] = 256; }), FailsWith("255, but is 256"));
  EXPECT_THAT(CheckChanged([](auto& r) { r.eos_tokens = {256}; }), FailsWith("EOS"));
  EXPECT_THAT(CheckChanged([](auto& r) { r.stop_tokens = {-2}; }), FailsWith("stop_token_ids"));
  EXPECT_THAT(CheckChanged([](auto& r) { r.logit_bias = {{256, 1}}; }), FailsWith("logit_bias"));
  EXPECT_THAT(CheckChanged([](auto& r) { r.top_logprobs = 21; }), FailsWith("top_logprobs"));
  EXPECT_THAT(CheckChanged([](auto& r) { r.max_tokens = -1; }), FailsWith("max_tokens"));
  EXPECT_THAT(CheckChanged([](auto& r) { r.min_tokens = -1; }), FailsWith("min_tokens"));
  EXPECT_THAT(CheckChanged([](auto& r) { r.prefix_keys.resize(1); }), FailsWith("prefix_keys"));
}

TEST(FakeBackend, KnowsEarlierTokensOnlyThroughThePageTable) {
  const TokenRequest request = Request(1, 17, 1);
  const std::vector<TokenId> head(request.prompt.begin(), request.prompt.end() - 1);
  for (const int page_read : {0, 2}) {
    FakeBackend backend;
    ASSERT_OK(backend.Forward({{SlotReset{}}, {{.tokens = head, .page_tables = {{0}}}}}));
    ASSERT_OK(backend.Wait(absl::InfiniteFuture()));
    const StepRow row{.position = 16,
                      .tokens = {request.prompt.back()},
                      .page_tables = {{page_read, 1}},
                      .sample = true,
                      .score_sample = true};
    ASSERT_OK(backend.Forward({.rows = {row}}));
    ASSERT_OK_AND_ASSIGN(const auto result, backend.Wait(absl::InfiniteFuture()));
    const Completion got{.tokens = result->rows[0].sampled, .finish = FinishReason::kLength};
    EXPECT_EQ(got == backend.Expected(request), page_read == 0);
  }
}

TEST(FakeBackend, RefusesBadPlans) {
  FakeBackend backend;
  const std::vector<SlotReset> resets = {{.slot = 0}, {.slot = 1}};
  const StepRow row{.tokens = {1}, .page_tables = {{0}}};
  EXPECT_THAT(backend.Forward({.rows = {row}}), FailsWith("never reset"));
  EXPECT_THAT(backend.Forward({resets, {}}), FailsWith("0 tokens"));
  EXPECT_THAT(backend.Forward({resets, {row, row}}), FailsWith("slot 0"));
  EXPECT_THAT(backend.Forward({resets, {{.tokens = {1}}}}), FailsWith("page table"));
  EXPECT_THAT(backend.Forward({resets, {{.tokens = {kLastSampled}, .page_tables = {{0}}}}}),
              FailsWith("did not sample"));
  EXPECT_THAT(backend.Forward({resets, {row, {.slot = 1, .tokens = {1}, .page_tables = {{0}}}}}),
              FailsWith("written and shared"));
  EXPECT_OK(backend.Forward({resets, {row}}));
  EXPECT_OK(backend.Forward({resets, {row}}));
  EXPECT_THAT(backend.Forward({resets, {row}}), FailsWith("outstanding"));
}

}  // namespace
}  // namespace nibble::test
