// What callers and metrics see when a step gives a request several tokens.
#include <vector>

#include "tests/server/service/harness.h"

namespace nibble::test {
namespace {

using ::testing::ElementsAre;

// After the first token, each step gives eight.
class Runs : public ServiceTest {
 protected:
  Runs() {
    capacity_.draft_counts = {7};
    capacity_.drafts_are_fixed = true;
    capacity_.draft_positions = 64;
    Start();
  }

  void ExpectCounted(const Reply& reply, int tokens) {
    ASSERT_OK(reply.status);
    EXPECT_EQ(reply.answer.usage().generated_tokens(), tokens);
    EXPECT_EQ(reply.answer.logprobs_size(), tokens);
    ASSERT_TRUE(AwaitIdle());
    EXPECT_EQ(Metric("nibble_generated_tokens_total"), tokens);
    EXPECT_EQ(Metric("nibble_inter_token_seconds_count"), tokens - 1);
    EXPECT_EQ(Metric("nibble_draft_accepted_tokens_total"), tokens - 2);
  }
};

TEST_F(Runs, EndAtAStopString) {
  backend_->Script({kHello, kHello, kWorld, Byte('!'), kHello, kEos});
  const Reply reply = GenerateStream(Request("prompt: 'Hi' stop: 'ld!' logprobs: true"));
  EXPECT_EQ(reply.answer.text(), " Hello Hello wor");
  EXPECT_THAT(reply.token_ids(), ElementsAre(kHello, kHello, kWorld, Byte('!')));
  EXPECT_EQ(reply.answer.finish_reason(), v1::FINISH_REASON_STOP);
  ExpectCounted(reply, 4);
}

TEST_F(Runs, EndAtAStopTokenWhichHasNoText) {
  backend_->Script({kHello, kHello, kWorld, kEndOfStory, kHello});
  const Reply reply = Generate(Request("prompt: 'Hi' stop_token_ids: 263 logprobs: true"));
  EXPECT_EQ(reply.answer.text(), " Hello Hello world");
  EXPECT_EQ(reply.answer.finish_reason(), v1::FINISH_REASON_STOP);
  ExpectCounted(reply, 4);
}

TEST_F(Runs, EndAtTheLimit) {
  backend_->Script(std::vector<TokenId>(9, kHello));
  const Reply reply = GenerateStream(Request("prompt: 'Hi' max_tokens: 5 logprobs: true"));
  EXPECT_EQ(reply.answer.finish_reason(), v1::FINISH_REASON_LENGTH);
  ExpectCounted(reply, 5);
  EXPECT_EQ(Metric("nibble_drafts_total"), 1);
  EXPECT_EQ(Metric("nibble_draft_tokens_total"), 3);
}

TEST_F(Runs, AreOneStepEachAndShareItsWait) {
  backend_->SetStepTime(absl::Milliseconds(2));
  const v1::GenerateRequest request = Counting(0, 4, 33);
  const Reply reply = GenerateStream(request);
  ASSERT_OK(reply.status);
  EXPECT_EQ(reply.token_ids(), Expected(request).token_ids());
  EXPECT_EQ(Metric("nibble_steps_total", R"(path="qmm")"), 5);
  EXPECT_EQ(Metric("nibble_step_tokens_sum"), 4 + 32);
  EXPECT_EQ(Metric("nibble_draft_tokens_total"), 28);
  EXPECT_EQ(Metric("nibble_draft_accepted_tokens_total"), 28);

  const v1::Timings& timings = reply.answer.timings();
  EXPECT_EQ(Metric("nibble_inter_token_seconds_count"), 32);
  EXPECT_NEAR(Metric("nibble_inter_token_seconds_sum"),
              timings.total_seconds() - timings.first_token_seconds(), 1e-6);
  // A run's tokens all fall into one bucket.
  for (const char* bound : {R"(le="0.0005")", R"(le="0.001")", R"(le="0.002")"}) {
    EXPECT_EQ(static_cast<int>(Metric("nibble_inter_token_seconds_bucket", bound)) % 8, 0);
  }
}

}  // namespace
}  // namespace nibble::test
