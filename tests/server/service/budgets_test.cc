// What requests and answers are charged for their memory, and what happens when they do not fit.
#include <grpcpp/generic/generic_stub.h>

#include <deque>
#include <optional>
#include <string>
#include <thread>

#include "absl/strings/str_join.h"
#include "server/generation/answer_budget.h"
#include "server/generation/request_memory.h"
#include "tests/server/service/openai_harness.h"

namespace nibble::test {
namespace {

using absl::StatusCode;
using ::testing::AllOf;
using ::testing::HasSubstr;
using ::testing::StartsWith;

std::string JsonList(const std::string& item, int count) {
  return "[" + absl::StrJoin(std::vector(count, item), ",") + "]";
}

TEST(RequestMemory, CountsEachListThatACallerCanMakeLong) {
  constexpr int kItems = 1000;
  const auto bytes_per_item = [](const GenerationRequest& request) {
    return static_cast<size_t>(ParsedBytes(request, /*wire_bytes=*/0) / kItems);
  };
  const auto chat_of = [](ChatMessage message) {
    return GenerationRequest{.chat = Conversation{.messages = {std::move(message)}}};
  };
  EXPECT_GE(bytes_per_item({.chat = Conversation{.messages = std::vector<ChatMessage>(kItems)}}),
            sizeof(ChatMessage));
  EXPECT_GE(bytes_per_item(chat_of({.tool_calls = std::vector<ToolCall>(kItems)})),
            sizeof(ToolCall));
  EXPECT_GE(bytes_per_item(chat_of({.content = ChatMessage::Parts(kItems)})), sizeof(std::string));
  EXPECT_GE(bytes_per_item({.chat = Conversation{.tools = std::string(kItems, ' ')}}), 1);
  EXPECT_GE(bytes_per_item({.output_format = ChoiceFormat{std::vector<std::string>(kItems)}}),
            sizeof(std::string));
  GenerationRequest biased;
  for (TokenId token = 0; token < kItems; ++token) biased.logit_bias[token] = 1;
  EXPECT_GE(bytes_per_item(biased), sizeof(TokenId) + sizeof(float));
}

TEST(RequestMemory, CountsTheTokensThatTextMayBecomeUpToTheContext) {
  EXPECT_EQ(PeakBytes(100, /*max_context=*/1000), 600);
  EXPECT_EQ(PeakBytes(2000, /*max_context=*/1000), 6000);
  EXPECT_EQ(PeakBytes(9000, /*max_context=*/1000), 9000);
}

using QueueMemory = OpenAiTest;

TEST_F(QueueMemory, EmptyMessagesAreChargedWhatTheyTakeOnceParsed) {
  constexpr int kMessages = 600;
  options_.generator.limits.max_in_flight_bytes = kMessages * sizeof(ChatMessage) * 3 / 2;
  chat_template_ = "Hello";
  Start();
  v1::GenerateRequest request = Request("max_tokens: 1");
  for (int i = 0; i < kMessages; ++i) request.mutable_chat()->add_messages()->set_role("user");
  ASSERT_LT(request.ByteSizeLong() * 10, options_.generator.limits.max_in_flight_bytes);

  backend_->CloseGate();
  Stream first(*stub_, request);
  ASSERT_TRUE(AwaitMetric("nibble_requests_running", 1));
  EXPECT_THAT(Generate(request).status, HasCode(StatusCode::kResourceExhausted));
  const std::string messages = JsonList(R"({"role":"user","content":""})", kMessages);
  EXPECT_EQ(Post(kChat, R"({"messages":)" + messages + "}").status, 429);
  backend_->OpenGate();
  EXPECT_OK(first.Finish().status);
  EXPECT_OK(Generate(request).status);
}

TEST_F(QueueMemory, ManyItemsAreNotEvenParsedWhileTheQueueIsFull) {
  capacity_.slots = 1;
  options_.generator.limits.max_waiting = 0;
  Start();
  v1::GenerateRequest request = Request("chat {tool_choice {mode: MODE_NONE name: 'f'}}");
  for (int i = 0; i < 10'000; ++i) request.mutable_chat()->add_messages();
  // Only parsing finds the mistake in tool_choice.
  EXPECT_THAT(Generate(request).status, FailsWith("tool_choice"));
  backend_->CloseGate();
  const Stream only_place(*stub_, Counting(0, 1, 1));
  ASSERT_TRUE(AwaitMetric("nibble_requests_running", 1));
  EXPECT_THAT(Generate(request).status, FailsWith("the queue is full"));
}

TEST_F(QueueMemory, AListThatCanNeverFitIsInvalidAndStartsNothing) {
  capacity_.slots = 2;
  options_.generator.limits = {.max_waiting = 4, .max_in_flight_bytes = 15'000};
  Start();
  const auto post = [&](int prompts, int n, int prompt_bytes = 1) {
    const std::string list = JsonList('"' + std::string(prompt_bytes, 'x') + '"', prompts);
    return Post(kCompletions,
                absl::StrCat(R"({"max_tokens":1,"n":)", n, R"(,"prompt":)", list, "}"));
  };
  const auto expect_invalid = [](const HttpReply& reply, const std::string& message) {
    EXPECT_EQ(reply.status, 400);
    EXPECT_THAT(reply.body, HasSubstr(message));
  };
  expect_invalid(post(7, 1), "at most 6 prompts when n is 1, but has 7");
  expect_invalid(post(4, 2), "at most 3 prompts when n is 2, but has 4");
  expect_invalid(post(3, 1, 900), "prompt may take at most 15000 bytes");
  expect_invalid(post(1, 1, 20'000), "a request may take at most 15000 bytes");
  EXPECT_EQ(Metric("nibble_refusals_total", R"(reason="invalid")"), 4);
  EXPECT_EQ(Requests("cancelled"), 0);
  EXPECT_EQ(backend_->steps_started(), 0);

  EXPECT_EQ(post(6, 1).status, 200);
  EXPECT_EQ(post(3, 2).status, 200);
  EXPECT_EQ(post(2, 1, 900).status, 200);
}

TEST(AnswerBudget, KeepsAnEighthForSmallAnswersAndTakesChargesBack) {
  constexpr int64_t kSmall = AnswerBudget::kSmallAnswerBytes;
  AnswerBudget budget(8 * kSmall);
  std::optional<AnswerBudget::Charge> large(budget);
  AnswerBudget::Charge small(budget), last(budget);
  EXPECT_OK(large->TrySet(7 * kSmall));
  EXPECT_TRUE(IsAnswerBudgetFull(large->TrySet(7 * kSmall + 1)));
  EXPECT_OK(small.TrySet(kSmall));
  EXPECT_THAT(last.TrySet(1), FailsWith("holds 524288 of at most 524288 bytes"));
  small.Set(2 * kSmall);
  EXPECT_OK(large->TrySet(7 * kSmall - 1));  // Shrinking succeeds even over the budget.
  large.reset();
  EXPECT_OK(last.TrySet(5 * kSmall));
  EXPECT_FALSE(last.TrySet(5 * kSmall + 1).ok());
}

TEST(AnswerBudget, StreamsTakeAtMostHalfOfItFromWholeAnswers) {
  using Pressure = AnswerBudget::Pressure;
  constexpr int64_t kSmall = AnswerBudget::kSmallAnswerBytes;
  AnswerBudget budget(8 * kSmall);
  std::optional<AnswerBudget::StreamCharge> stream(budget);
  AnswerBudget::Charge whole(budget);
  stream->Set(4 * kSmall);
  EXPECT_EQ(budget.pressure(), Pressure::kNone);
  EXPECT_FALSE(whole.TrySet(3 * kSmall + 1).ok());
  stream->Set(4 * kSmall + 1);
  EXPECT_EQ(budget.pressure(), Pressure::kLaggingConnections);
  stream->Set(9 * kSmall);
  EXPECT_EQ(budget.pressure(), Pressure::kEveryone);
  EXPECT_OK(whole.TrySet(3 * kSmall));
  stream.reset();
  EXPECT_EQ(budget.pressure(), Pressure::kNone);
  EXPECT_OK(whole.TrySet(7 * kSmall));
}

// A unary call whose answer is never read. Its connection takes only HTTP/2's least window.
class UnreadCall {
 public:
  UnreadCall(const std::shared_ptr<grpc::Channel>& channel, const std::string& method,
             const google::protobuf::Message& request)
      : stub_(channel),
        call_(stub_.PrepareCall(&context_, "/nibble.v1.Inference/" + method, &queue_)) {
    call_->StartCall(this);
    Await();
    const grpc::Slice bytes(request.SerializeAsString());
    call_->WriteLast(grpc::ByteBuffer(&bytes, 1), {}, this);
    Await();
    call_->ReadInitialMetadata(this);  // It comes with the answer.
    Await();
  }
  ~UnreadCall() {
    context_.TryCancel();
    grpc::Status ignored;
    call_->Finish(&ignored, this);
    Await();
  }

 private:
  void Await() {
    void* tag = nullptr;
    bool ok = false;
    EXPECT_TRUE(queue_.Next(&tag, &ok));
  }

  grpc::GenericStub stub_;
  grpc::CompletionQueue queue_;
  grpc::ClientContext context_;
  std::unique_ptr<grpc::GenericClientAsyncReaderWriter> call_;
};

class UnreadAnswers : public OpenAiTest {
 protected:
  std::shared_ptr<grpc::Channel> NarrowChannel() const {
    grpc::ChannelArguments arguments;
    arguments.SetInt(GRPC_ARG_HTTP2_BDP_PROBE, 0);
    return Connect(arguments);
  }

  // About 600 KB each, of which the budget of 1 MiB holds one.
  static v1::GenerateRequest LargeGeneration() {
    v1::GenerateRequest request = Counting(0, 1000, 0);
    request.MergeFrom(Request("prompt_logprobs: true top_logprobs: 20 logprobs: true n: 2"));
    request.set_max_tokens(700);
    return request;
  }
  static v1::DetokenizeRequest LargeText() {
    v1::DetokenizeRequest request;
    request.mutable_token_ids()->Resize(70'000, kEndOfStory);
    return request;
  }
  absl::Status DetokenizeLargeText() {
    return CallRaw("/nibble.v1.Inference/Detokenize", LargeText().SerializeAsString()).status();
  }

  void StartWithBudget(int mib) {
    capacity_.max_context = 2048;
    options_.generator.limits.answer_mib = mib;
    Start();
  }
};

TEST_F(UnreadAnswers, OverHttpHoldTheBudgetUntilTheyAreReadOrLeft) {
  StartWithBudget(16);
  // Echoing 1,000 scored tokens 24 times takes about 10 MB, more than the kernel holds for a
  // socket.
  const std::string large =
      R"({"max_tokens":0,"echo":true,"logprobs":20,"n":24,"prompt":)" + JsonList("5", 1000) + "}";
  std::optional<Connection> unread(port());
  unread->Send(PostRequest(kCompletions, large));
  ASSERT_TRUE(AwaitRequests("ok", 1));

  const HttpReply refused = Post(kCompletions, large);
  EXPECT_THAT(refused.head, AllOf(StartsWith("HTTP/1.1 429"), HasSubstr("Retry-After")));
  EXPECT_THAT(refused.body, HasSubstr("--answer-memory-mib"));
  EXPECT_EQ(Metric("nibble_refusals_total", R"(reason="queue_full")"), 1);
  EXPECT_EQ(Post(kCompletions, R"({"prompt":"x"})").status, 200);

  EXPECT_EQ(unread->ReadReply().status, 200);
  ASSERT_TRUE(Eventually([&] {
    unread->Send(PostRequest(kCompletions, large));
    if (unread->ReadHead().starts_with("HTTP/1.1 200")) return true;
    unread.emplace(port());
    return false;
  }));
  unread.reset();
  EXPECT_TRUE(Eventually([&] { return Post(kCompletions, large).status == 200; }));
}

TEST_F(UnreadAnswers, OverGrpcHoldTheBudgetUntilTheyAreLeft) {
  StartWithBudget(1);
  const auto is_refusal =
      AllOf(HasCode(StatusCode::kResourceExhausted), FailsWith("memory for unread answers"));
  for (const bool generates : {true, false}) {
    std::optional<UnreadCall> unread;
    if (generates) {
      unread.emplace(NarrowChannel(), "Generate", LargeGeneration());
    } else {
      unread.emplace(NarrowChannel(), "Detokenize", LargeText());
    }
    EXPECT_THAT(Generate(LargeGeneration()).status, is_refusal);
    EXPECT_THAT(DetokenizeLargeText(), is_refusal);
    EXPECT_OK(Generate(Counting(0, 5, 5)).status);
    EXPECT_OK(GenerateStream(LargeGeneration()).status);
    unread.reset();
    EXPECT_TRUE(Eventually([&] { return DetokenizeLargeText().ok(); }));
  }
}

class UnreadStreams : public UnreadAnswers {
 protected:
  static constexpr int kPrompts = 160;  // Their scores take about 40 MB.
  static constexpr int kPromptTokens = 1000;

  UnreadStreams() {
    options_.generator.limits.stall_timeout = std::chrono::minutes(10);
    StartWithBudget(16);
    backend_->SetStepTime(absl::Milliseconds(1));
  }

  static v1::GenerateRequest Scoring() {
    v1::GenerateRequest request = Counting(0, kPromptTokens, 1);
    request.MergeFrom(Request("prompt_logprobs: true top_logprobs: 20"));
    return request;
  }

  // Once the unread streams are throttled, another request has the steps to itself.
  void ExpectThrottled() {
    ASSERT_TRUE(Eventually([&] {
      const int64_t before = backend_->tokens_computed();
      EXPECT_OK(GenerateStream(Counting(100, 1, 50)).status);
      return before > 10 * kPromptTokens && backend_->tokens_computed() == before + 50;
    }));
    EXPECT_LT(backend_->tokens_computed(), kPrompts * kPromptTokens / 2);
  }
};

TEST_F(UnreadStreams, OverGrpcAreThrottledUntilTheyAreRead) {
  const auto narrow_stub = v1::Inference::NewStub(NarrowChannel());
  std::deque<Stream> streams;
  for (int i = 0; i < kPrompts; ++i) streams.emplace_back(*narrow_stub, Scoring());
  ExpectThrottled();
  EXPECT_OK(GenerateStream(Scoring()).status);  // Another connection is not held up.
  EXPECT_OK(Generate(Scoring()).status);

  std::vector<std::jthread> readers;
  for (Stream& stream : streams) {
    readers.emplace_back([&stream] {
      const Reply reply = stream.Finish();
      EXPECT_OK(reply.status);
      EXPECT_EQ(reply.answer.prompt_logprobs_size(), kPromptTokens - 1);
    });
  }
}

TEST_F(UnreadStreams, OverHttpAreThrottledUntilTheyAreRead) {
  Connection unread(port());
  unread.Send(PostRequest(kCompletions,
                          R"({"stream":true,"max_tokens":1,"echo":true,"logprobs":20,"prompt":)" +
                              JsonList(JsonList("5", kPromptTokens), kPrompts) + "}"));
  ExpectThrottled();
  const double others = Requests("ok");
  ASSERT_THAT(unread.ReadHead(), StartsWith("HTTP/1.1 200"));
  std::string last;
  for (std::string chunk; !(chunk = unread.ReadChunk()).empty();) last = chunk;
  EXPECT_TRUE(last.ends_with("data: [DONE]\n\n"));
  EXPECT_GE(Requests("ok"), others + kPrompts / 2.0);
  EXPECT_EQ(Requests("refused") + Requests("cancelled"), 0);
}

TEST_F(UnreadAnswers, OverGrpcAreCancelledAfterTheStallTimeout) {
  options_.generator.limits.stall_timeout = std::chrono::milliseconds(300);
  StartWithBudget(1);
  const UnreadCall generation(NarrowChannel(), "Generate", LargeGeneration());
  EXPECT_TRUE(Eventually([&] { return DetokenizeLargeText().ok(); }));
  const UnreadCall text(NarrowChannel(), "Detokenize", LargeText());
  EXPECT_TRUE(Eventually([&] { return DetokenizeLargeText().ok(); }));
}

}  // namespace
}  // namespace nibble::test
