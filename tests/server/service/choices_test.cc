// Several answers to one prompt.
#include <set>

#include "tests/server/service/harness.h"

namespace nibble::test {
namespace {

using Choices = ServiceTest;

v1::GenerateRequest Sampled(int n, int prompt_tokens, int max_tokens) {
  v1::GenerateRequest request = Counting(0, prompt_tokens, max_tokens);
  request.set_temperature(1);
  request.set_seed(7);
  request.set_n(n);
  return request;
}

TEST_F(Choices, DifferAndEachSeedRepeatsItsOwn) {
  Start();
  v1::GenerateRequest request = Sampled(12, 40, 20);  // More than there are slots.
  request.set_logprobs(true);
  const Reply reply = GenerateBothWays(request);
  ASSERT_EQ(reply.answer.other_choices_size(), 11);
  EXPECT_EQ(reply.answer.seed(), 7);
  EXPECT_TRUE(AwaitRequests("ok", 2));

  std::set<std::string> texts;
  request.clear_n();
  for (int index = 0; index < 12; ++index) {
    const auto& choice = index == 0 ? reply.answer : reply.answer.other_choices(index - 1);
    request.set_seed(choice.seed());
    EXPECT_EQ(choice.index(), index);
    EXPECT_EQ(choice.usage().generated_tokens(), 20);
    EXPECT_EQ(choice.logprobs_size(), 20);
    EXPECT_THAT(choice.token_ids(), ::testing::ElementsAreArray(Generate(request).token_ids()));
    texts.insert(choice.text());
  }
  EXPECT_EQ(texts.size(), 12);
}

TEST_F(Choices, ShareThePromptsWholePagesAndItsScores) {
  Start();
  v1::GenerateRequest request = Sampled(4, 10 * 16 + 3, 1);
  request.set_prompt_logprobs(true);
  const Reply reply = Generate(request);
  EXPECT_EQ(backend_->tokens_computed(), 10 * 16 + 4 * 3);
  EXPECT_EQ(reply.answer.prompt_logprobs_size(), 162);
  EXPECT_EQ(reply.answer.other_choices(2).prompt_logprobs_size(), 0);
}

TEST_F(Choices, NeedNoPrefixCacheAndNoTokens) {
  options_.generator.prefix_cache = false;
  Start();
  for (const int max_tokens : {0, 5}) {
    const Reply reply = GenerateBothWays(Sampled(2, 40, max_tokens));
    ASSERT_EQ(reply.answer.other_choices_size(), 1);
    EXPECT_EQ(reply.answer.other_choices(0).token_ids_size(), max_tokens);
    EXPECT_EQ(reply.answer.other_choices(0).finish_reason(), v1::FINISH_REASON_LENGTH);
  }
}

TEST_F(Choices, EachTakesAPlaceAndAllLeaveWithTheCaller) {
  options_.generator.limits.max_waiting = 2;
  Start();
  EXPECT_THAT(Generate(Sampled(11, 5, 5)).status, FailsWith("n must be at most 10"));
  backend_->CloseGate();
  Stream stream(*stub_, Sampled(10, 5, 500));
  backend_->LetThrough(1);
  ASSERT_TRUE(stream.Read());
  EXPECT_THAT(Generate(Sampled(1, 5, 5)).status, HasCode(absl::StatusCode::kResourceExhausted));
  stream.Cancel();
  ASSERT_TRUE(AwaitRequests("cancelled", 1));
  backend_->OpenGate();
  EXPECT_TRUE(AwaitIdle());
  EXPECT_LT(backend_->tokens_computed(), 100);
  EXPECT_OK(Generate(Sampled(10, 5, 5)).status);
}

}  // namespace
}  // namespace nibble::test
