// What a good request gets: text, stopping, sampling settings, scores and the cache.
#include <deque>
#include <string>
#include <vector>

#include "tests/server/service/harness.h"

namespace nibble::test {
namespace {

using ::testing::ElementsAre;
using ::testing::ElementsAreArray;
using ::testing::FieldsAre;
using ::testing::IsEmpty;
using ::testing::Pair;
using ::testing::UnorderedElementsAre;

class Answers : public ServiceTest {
 protected:
  // The text of each delta, where each step has a delta of its own.
  std::vector<std::string> TextByStep(const std::string& request, std::vector<TokenId> output) {
    backend_->Script(output);
    backend_->CloseGate();
    Stream stream(*stub_, Request(request));
    std::vector<std::string> texts;
    while (stream.so_far().answer.finish_reason() == v1::FINISH_REASON_UNSPECIFIED) {
      backend_->LetThrough(1);
      if (!stream.Read()) break;
      texts.push_back(stream.so_far().deltas.back().text());
    }
    backend_->OpenGate();
    EXPECT_OK(stream.Finish().status);
    EXPECT_TRUE(AwaitIdle());
    return texts;
  }
};

void ExpectScores(const google::protobuf::RepeatedPtrField<v1::TokenLogprob>& scores,
                  const std::vector<ScoredToken>& expected) {
  ASSERT_EQ(scores.size(), expected.size());
  for (int i = 0; i < scores.size(); ++i) {
    ASSERT_EQ(scores[i].token_id(), expected[i].token) << i;
    ASSERT_EQ(scores[i].logprob(), expected[i].logprob) << i;
    ASSERT_EQ(scores[i].top_size(), expected[i].top.size()) << i;
    for (int rank = 0; rank < scores[i].top_size(); ++rank) {
      ASSERT_EQ(scores[i].top(rank).token_id(), expected[i].top[rank].token) << i;
      ASSERT_EQ(scores[i].top(rank).logprob(), expected[i].top[rank].logprob) << i;
    }
  }
}

TEST_F(Answers, HoldTextTokensUsageAndTimings) {
  Start();
  backend_->Script({kHello, kWorld, kEos});
  const Reply reply = GenerateBothWays(Request("request_id: 'mine' model: 'alias' prompt: 'Hi'"));
  ASSERT_OK(reply.status);
  // The first word keeps its space, which a decoder drops at the start of a text.
  EXPECT_EQ(reply.answer.text(), " Hello world");
  EXPECT_THAT(reply.token_ids(), ElementsAre(kHello, kWorld, kEos));
  EXPECT_EQ(reply.answer.finish_reason(), v1::FINISH_REASON_EOS);
  EXPECT_EQ(reply.answer.usage().prompt_tokens(), 4);
  EXPECT_EQ(reply.answer.usage().generated_tokens(), 3);
  EXPECT_THAT(reply.answer.logprobs(), IsEmpty());
  const v1::Timings& timings = reply.answer.timings();
  EXPECT_GT(timings.queue_seconds(), 0);
  EXPECT_GE(timings.first_token_seconds(), timings.queue_seconds());
  EXPECT_GE(timings.total_seconds(), timings.first_token_seconds());
  for (const auto& delta : reply.deltas) {
    EXPECT_EQ(delta.request_id(), "mine");
    EXPECT_EQ(delta.has_usage(), &delta == &reply.deltas.back());
  }
}

TEST_F(Answers, GetAnIdOfTheirOwn) {
  Start();
  const std::string id = Generate(Counting(0, 1, 1)).answer.request_id();
  EXPECT_NE(id, "");
  EXPECT_NE(id, Generate(Counting(0, 1, 1)).answer.request_id());
}

TEST_F(Answers, StreamedEqualUnaryWhateverTheBytes) {
  Start();
  for (TokenId first = 0; first < 20; ++first) {
    v1::GenerateRequest request = Counting(first, 100, 200);
    request.MergeFrom(Request("logprobs: true prompt_logprobs: true top_logprobs: 3"));
    const Reply reply = GenerateBothWays(request);
    ASSERT_OK(reply.status);
    EXPECT_EQ(reply.token_ids(), Expected(request).token_ids());
    ExpectScores(reply.answer.logprobs(), Expected(request).tokens);
    ExpectScores(reply.answer.prompt_logprobs(), Expected(request).prompt_scores);
  }
}

TEST_F(Answers, ACharacterWaitsForItsLastByte) {
  Start();
  EXPECT_THAT(TextByStep("prompt: 'x'", {Byte(0xe2), Byte(0x82), Byte(0xac), kHello, kEos}),
              ElementsAre("", "", "€", " Hello", ""));
  EXPECT_THAT(TextByStep("prompt: 'x' max_tokens: 2", {kHello, Byte(0xe2)}),
              ElementsAre(" Hello", "\uFFFD"));
}

TEST_F(Answers, NoPartOfAStopStringIsSent) {
  Start();
  EXPECT_THAT(TextByStep("prompt: 'x' stop: 'lo world the e'", {kHello, kWorld, kEndOfStory}),
              ElementsAre(" Hel", "", ""));
  EXPECT_THAT(TextByStep("prompt: 'x' stop: ['zz', 'end']", {kHello, kEndOfStory}),
              ElementsAre(" Hello", " the "));
}

TEST_F(Answers, HeldTextIsSentOnce) {
  Start();
  EXPECT_THAT(TextByStep("prompt: 'x' stop: 'lo!'", {kHello, kWorld, kHello, kEos}),
              ElementsAre(" Hel", "lo world", " Hel", "lo"));
  EXPECT_THAT(TextByStep("prompt: 'x' stop: 'lo!' max_tokens: 2", {kWorld, kHello}),
              ElementsAre(" world", " Hello"));
}

TEST_F(Answers, TokensAfterAStopStringAreDropped) {
  Start();
  backend_->Script({kHello, kWorld, kHello, kHello});
  const Reply reply = GenerateBothWays(Request("prompt: 'x' stop: 'wor' logprobs: true"));
  EXPECT_EQ(reply.answer.text(), " Hello ");
  EXPECT_EQ(reply.answer.finish_reason(), v1::FINISH_REASON_STOP);
  EXPECT_THAT(reply.token_ids(), ElementsAre(kHello, kWorld));
  EXPECT_EQ(reply.answer.logprobs_size(), 2);
  EXPECT_EQ(reply.answer.usage().generated_tokens(), 2);
  ASSERT_TRUE(AwaitIdle());
  EXPECT_EQ(Metric("nibble_generated_tokens_total"), 4);
  EXPECT_EQ(Requests("ok"), 2);
  EXPECT_EQ(Requests("cancelled"), 0);
}

TEST_F(Answers, EndForTheRightReason) {
  Start();
  backend_->Script({kHello, kSecondEos, kWorld, kEos, kHello});
  const auto ending = [&](const std::string& fields) {
    const Reply reply = GenerateBothWays(Request("prompt: 'x' " + fields));
    return std::tuple(reply.answer.text(), reply.token_ids().size(), reply.answer.finish_reason());
  };
  EXPECT_THAT(ending(""), FieldsAre(" Hello", 2, v1::FINISH_REASON_EOS));
  EXPECT_THAT(ending("max_tokens: 1"), FieldsAre(" Hello", 1, v1::FINISH_REASON_LENGTH));
  EXPECT_THAT(ending("max_tokens: 0"), FieldsAre("", 0, v1::FINISH_REASON_LENGTH));
  EXPECT_THAT(ending("max_tokens: 1 stop: 'll'"), FieldsAre(" He", 1, v1::FINISH_REASON_STOP));
  EXPECT_THAT(ending("ignore_eos: true max_tokens: 5"),
              FieldsAre(" Hello world Hello", 5, v1::FINISH_REASON_LENGTH));
  EXPECT_THAT(ending("ignore_eos: true stop_token_ids: 262"),
              FieldsAre(" Hello", 3, v1::FINISH_REASON_STOP));
  // The fake samples the next id, the byte 0, in place of a banned one.
  EXPECT_THAT(ending("min_tokens: 2"),
              FieldsAre(std::string(" Hello\0 world", 13), 4, v1::FINISH_REASON_EOS));
}

TEST_F(Answers, FillTheContextAtMost) {
  Start();
  const Reply reply = GenerateBothWays(Counting(0, capacity_.max_context - 3, 100));
  EXPECT_EQ(reply.answer.finish_reason(), v1::FINISH_REASON_LENGTH);
  EXPECT_EQ(reply.answer.usage().generated_tokens(), 3);
  EXPECT_OK(Generate(Counting(0, capacity_.max_context, 0)).status);
}

TEST_F(Answers, PiecesAreRawBytesAndPaddingHasNoText) {
  Start();
  backend_->Script({kHello, kPadding, Byte(0xff), kEos});
  const Reply reply = GenerateBothWays(Request("prompt: 'x' logprobs: true"));
  EXPECT_EQ(reply.answer.text(), " Hello\uFFFD");
  std::vector<std::string> pieces;
  for (const auto& score : reply.answer.logprobs()) pieces.push_back(score.piece());
  EXPECT_THAT(pieces, ElementsAre(" Hello", "", "\xff", "</s>"));
}

TEST_F(Answers, UnsetSamplingFieldsHaveNoEffectWithoutDefaults) {
  Start();
  const Reply reply = Generate(Request("prompt: 'x' max_tokens: 1"));
  EXPECT_THAT(backend_->last_reset().sampling, FieldsAre(1, 0, 1, 0, 1, 0, 0, reply.answer.seed()));
}

TEST_F(Answers, ZeroIsAValueAndNotTheDefault) {
  config_.sampling = {
      .temperature = 0.5, .top_k = 20, .top_p = 0.75, .min_p = 0.25, .repetition_penalty = 2};
  Start();
  const auto settings = [&](const std::string& fields) {
    EXPECT_OK(Generate(Request("prompt: 'x' max_tokens: 1 " + fields)).status);
    return backend_->last_reset().sampling;
  };
  EXPECT_THAT(settings("seed: 7"), FieldsAre(0.5, 20, 0.75, 0.25, 2, 0, 0, 7));
  EXPECT_THAT(settings("seed: 0 temperature: 0 top_k: 0 top_p: 1 min_p: 0 repetition_penalty: 1"),
              FieldsAre(0, 0, 1, 0, 1, 0, 0, 0));
  EXPECT_THAT(settings("seed: 1 temperature: 1e-30 top_k: -1 min_p: 1 presence_penalty: -2 "
                       "frequency_penalty: 2 logit_bias {key: 0 value: -100} "
                       "logit_bias {key: 271 value: 5}"),
              FieldsAre(1e-30f, 0, 0.75, 1, 2, -2, 2, 1));
  EXPECT_THAT(backend_->last_reset().logit_bias, UnorderedElementsAre(Pair(0, -100), Pair(271, 5)));
}

TEST_F(Answers, TheReturnedSeedRepeatsThemInAnyBatch) {
  Start();
  v1::GenerateRequest request = Request("prompt: 'x' max_tokens: 30 ignore_eos: true");
  const Reply first = Generate(request);
  EXPECT_NE(Generate(request).token_ids(), first.token_ids());

  request.set_seed(first.answer.seed());
  backend_->CloseGate();
  const Stream other(*stub_, Counting(0, 10, 500));
  Stream again(*stub_, request);
  ASSERT_TRUE(Eventually(
      [&] { return Metric("nibble_requests_running") + Metric("nibble_requests_waiting") == 2; }));
  backend_->OpenGate();
  EXPECT_EQ(again.Finish().token_ids(), first.token_ids());
}

TEST_F(Answers, LongPromptScoresStreamInSmallDeltasButDoNotFitAUnaryAnswer) {
  capacity_ = {.pages = 1300,
               .page_tokens = 16,
               .slots = 2,
               .max_context = 20'000,
               .max_batch_tokens = 8192};
  Start();
  v1::GenerateRequest request = Counting(0, 19'000, 0);
  request.MergeFrom(Request("prompt_logprobs: true top_logprobs: 20"));
  const Reply reply = GenerateStream(request);
  ASSERT_OK(reply.status);
  for (const auto& delta : reply.deltas) EXPECT_LT(delta.ByteSizeLong(), 1'000'000);
  ExpectScores(reply.answer.prompt_logprobs(), Expected(request).prompt_scores);

  const absl::Status unary = Generate(request).status;
  EXPECT_THAT(unary, HasCode(absl::StatusCode::kResourceExhausted));
  EXPECT_THAT(unary, FailsWith("GenerateStream"));
  EXPECT_EQ(Requests("refused"), 1);
  EXPECT_TRUE(AwaitIdle());
}

TEST_F(Answers, APrefixHitNeedsTheSameSaltAndChangesNothing) {
  Start();
  v1::GenerateRequest request = Counting(0, 40, 5);
  const auto cached_tokens = [&](const std::string& salt) {
    request.set_cache_salt(salt);
    const Reply reply = Generate(request);
    EXPECT_EQ(reply.token_ids(), Expected(request).token_ids());
    return reply.answer.usage().cached_tokens();
  };
  EXPECT_EQ(cached_tokens("a"), 0);
  EXPECT_EQ(cached_tokens("a"), 32);
  EXPECT_EQ(cached_tokens("b"), 0);
  EXPECT_EQ(Metric("nibble_cached_tokens_total"), 32);
}

TEST_F(Answers, ThePrefixCacheCanBeTurnedOff) {
  options_.generator.prefix_cache = false;
  Start();
  EXPECT_OK(Generate(Counting(0, 40, 1)).status);
  EXPECT_EQ(Generate(Counting(0, 40, 1)).answer.usage().cached_tokens(), 0);
}

TEST_F(Answers, PreemptionChangesNeitherTokensNorScores) {
  capacity_ = {
      .pages = 12, .page_tokens = 16, .slots = 4, .max_context = 192, .max_batch_tokens = 16};
  Start();
  backend_->CloseGate();
  std::vector<v1::GenerateRequest> requests;
  std::deque<Stream> streams;
  for (TokenId first = 0; first < 4; ++first) {
    requests.push_back(Counting(first, 30, 100));
    requests.back().MergeFrom(Request("logprobs: true prompt_logprobs: true"));
    streams.emplace_back(*stub_, requests.back());
  }
  ASSERT_TRUE(Eventually(
      [&] { return Metric("nibble_requests_running") + Metric("nibble_requests_waiting") == 4; }));
  backend_->OpenGate();
  for (int i = 0; i < 4; ++i) {
    const Reply reply = streams[i].Finish();
    ExpectScores(reply.answer.logprobs(), Expected(requests[i]).tokens);
    ExpectScores(reply.answer.prompt_logprobs(), Expected(requests[i]).prompt_scores);
  }
  EXPECT_GT(Metric("nibble_preemptions_total"), 0);
  EXPECT_EQ(Metric("nibble_prompt_tokens_total"), 120);
}

TEST_F(Answers, ALowerPriorityValueRunsFirst) {
  capacity_.slots = 1;
  Start();
  backend_->CloseGate();
  Stream running(*stub_, Counting(0, 1, 5));
  ASSERT_TRUE(AwaitMetric("nibble_requests_running", 1));
  v1::GenerateRequest request = Counting(1, 1, 1);
  request.set_seed(11);
  Stream earlier(*stub_, request);
  ASSERT_TRUE(AwaitMetric("nibble_requests_waiting", 1));
  request.MergeFrom(Request("seed: 22 priority: -1"));
  Stream urgent(*stub_, request);
  ASSERT_TRUE(AwaitMetric("nibble_requests_waiting", 2));
  backend_->OpenGate();
  for (Stream* stream : {&running, &earlier, &urgent}) EXPECT_OK(stream->Finish().status);
  EXPECT_EQ(backend_->last_reset().sampling.seed, 11);
}

TEST_F(Answers, TokenizeGivesTheIdsThatGenerateRunsWithOneBos) {
  Start();
  v1::TokenizeRequest text;
  text.set_prompt("é b");
  v1::TokenizeResponse tokens;
  grpc::ClientContext tokenize;
  ASSERT_OK(FromGrpc(stub_->Tokenize(&tokenize, text, &tokens)));
  EXPECT_THAT(tokens.token_ids(),
              ElementsAre(kBos, kSpace, Byte(0xc3), Byte(0xa9), kSpace, Byte('b')));

  // A penalty makes the slot hold the prompt.
  v1::GenerateRequest request = Request("prompt: 'é b' max_tokens: 1 repetition_penalty: 2");
  ASSERT_OK(Generate(request).status);
  EXPECT_THAT(backend_->last_reset().prompt, ElementsAreArray(tokens.token_ids()));
  request.clear_prompt();
  *request.mutable_token_ids() = tokens.token_ids();
  ASSERT_OK(Generate(request).status);
  EXPECT_THAT(backend_->last_reset().prompt, ElementsAreArray(tokens.token_ids()));

  v1::DetokenizeRequest ids;
  *ids.mutable_token_ids() = tokens.token_ids();
  v1::DetokenizeResponse decoded;
  grpc::ClientContext detokenize;
  ASSERT_OK(FromGrpc(stub_->Detokenize(&detokenize, ids, &decoded)));
  EXPECT_EQ(decoded.text(), "é b");
}

TEST_F(Answers, ModelInfoDescribesTheModel) {
  config_.eos_tokens = {kSecondEos, 9999};
  Start();
  v1::ModelInfo info;
  grpc::ClientContext context;
  ASSERT_OK(FromGrpc(stub_->GetModelInfo(&context, {}, &info)));
  EXPECT_EQ(info.name(), "tiny");
  EXPECT_EQ(info.architecture(), "fake");
  EXPECT_EQ(info.device(), "fake");
  EXPECT_THAT(info.weight_formats(), ElementsAre("f32"));
  EXPECT_EQ(info.max_context(), 1024);
  EXPECT_EQ(info.vocabulary_size(), kVocabularySize);
  EXPECT_EQ(info.kv_cache_tokens(), 4096);
  // An id that the model cannot produce is left out, or every request would be refused for it.
  EXPECT_THAT(info.eos_token_ids(), ElementsAre(kEos, kSecondEos));
  EXPECT_OK(Generate(Counting(0, 1, 1)).status);
}

}  // namespace
}  // namespace nibble::test
