// Callers who leave, lag, or come in too great numbers.
#include <sys/resource.h>

#include <atomic>
#include <chrono>
#include <deque>
#include <future>
#include <latch>
#include <thread>
#include <vector>

#include "tests/server/service/harness.h"
#include "tests/server/service/http_client.h"

namespace nibble::test {
namespace {

using absl::StatusCode;
using std::chrono::microseconds;
using std::chrono::milliseconds;
using ::testing::AllOf;
using ::testing::AnyOf;
using ::testing::SizeIs;

enum class Kind { kUnary, kStream };

class Cancellation : public ServiceTest, public ::testing::WithParamInterface<Kind> {
 protected:
  // Makes the call, and cancels it once `state` has been reached.
  void CancelWhen(const v1::GenerateRequest& request, const std::function<bool()>& state) {
    grpc::ClientContext context;
    auto call = std::async(std::launch::async, [&] { return Call(request, context); });
    EXPECT_TRUE(Eventually(state));
    context.TryCancel();
    EXPECT_THAT(call.get(), HasCode(StatusCode::kCancelled));
    EXPECT_TRUE(AwaitRequests("cancelled", 1));
  }

  absl::Status Call(const v1::GenerateRequest& request, grpc::ClientContext& context) {
    if (GetParam() == Kind::kUnary) return Generate(request, context).status;
    const auto reader = stub_->GenerateStream(&context, request);
    for (v1::GenerateResponse delta; reader->Read(&delta);) continue;
    return FromGrpc(reader->Finish());
  }

  // With the gate still closed the request holds nothing, and once it opens no work follows.
  void ExpectFreed() {
    EXPECT_TRUE(AwaitIdle());
    const int steps = backend_->steps_started();
    backend_->OpenGate();
    EXPECT_OK(Generate(Counting(200, 1, 1)).status);
    EXPECT_EQ(backend_->steps_started(), steps + 1);
    EXPECT_EQ(Requests("cancelled"), 1);
  }
};

INSTANTIATE_TEST_SUITE_P(Both, Cancellation, ::testing::Values(Kind::kUnary, Kind::kStream),
                         [](const auto& kind) { return kind.index == 0 ? "Unary" : "Stream"; });

TEST_P(Cancellation, BeforeTokenizing) {
  options_.generator.tokenizer_threads = 0;  // So that whatever is admitted stays in their queue.
  options_.generator.limits.max_waiting = 0;
  capacity_.slots = 1;
  Start();
  // Of two calls, the one that is refused shows that the other has been admitted.
  for (int round = 1; round <= 2; ++round) {
    grpc::ClientContext contexts[2];
    std::vector<std::future<absl::Status>> calls;
    for (grpc::ClientContext& context : contexts) {
      calls.push_back(
          std::async(std::launch::async, [&] { return Call(Request("prompt: 'x'"), context); }));
    }
    EXPECT_TRUE(AwaitRequests("refused", round));
    for (grpc::ClientContext& context : contexts) context.TryCancel();
    EXPECT_TRUE(AwaitRequests("cancelled", round));
  }
  EXPECT_EQ(backend_->steps_started(), 0);
}

TEST_P(Cancellation, WhileQueued) {
  capacity_.slots = 1;
  Start();
  backend_->CloseGate();
  Stream running(*stub_, Counting(0, 3, 5));
  ASSERT_TRUE(AwaitMetric("nibble_requests_running", 1));
  CancelWhen(Counting(1, 100, 5), [&] { return Metric("nibble_requests_waiting") == 1; });
  EXPECT_TRUE(AwaitMetric("nibble_requests_waiting", 0));
  backend_->OpenGate();
  EXPECT_OK(running.Finish().status);
  EXPECT_EQ(Metric("nibble_prompt_tokens_total"), 3);
  ExpectFreed();
}

TEST_P(Cancellation, InPrefill) {
  Start();
  backend_->CloseGate();
  CancelWhen(Counting(0, 1000, 5), [&] { return backend_->steps_started() > 0; });
  ExpectFreed();
  EXPECT_LT(backend_->tokens_computed(), 200);
}

TEST_P(Cancellation, InDecode) {
  Start();
  backend_->CloseGate();
  backend_->LetThrough(20);
  CancelWhen(Counting(0, 5, 500), [&] { return Metric("nibble_generated_tokens_total") == 20; });
  ExpectFreed();
}

TEST_P(Cancellation, ByADeadline) {
  Start();
  backend_->CloseGate();
  // On a busy machine a short deadline may pass before the call arrives.
  for (milliseconds time(50); backend_->steps_started() == 0; time *= 2) {
    grpc::ClientContext context;
    context.set_deadline(std::chrono::system_clock::now() + time);
    ASSERT_THAT(Call(Counting(0, 5, 500), context), HasCode(StatusCode::kDeadlineExceeded));
  }
  EXPECT_TRUE(Eventually([&] { return Requests("cancelled") > 0; }));
  EXPECT_TRUE(AwaitIdle());
}

TEST_P(Cancellation, ADeadlineRacesTheFinish) {
  Start();
  backend_->SetStepTime(absl::Microseconds(200));
  backend_->Script({kHello, kHello, kHello, kWorld});
  std::atomic<int> answered = 0;
  std::vector<std::jthread> callers;
  for (int caller = 0; caller < 4; ++caller) {
    callers.emplace_back([&, caller] {
      const auto request =
          Request(caller % 2 ? "prompt: 'x' stop: 'w'" : "prompt: 'x' max_tokens: 4");
      // Homes in on the time that a call takes, whatever the machine.
      microseconds time(2000);
      for (int i = 0; i < 100; ++i) {
        grpc::ClientContext context;
        context.set_deadline(std::chrono::system_clock::now() + time);
        const absl::Status status = Call(request, context);
        EXPECT_THAT(status,
                    AnyOf(HasCode(StatusCode::kOk), HasCode(StatusCode::kDeadlineExceeded)));
        answered += status.ok();
        time = status.ok() ? time * 4 / 5 : time * 5 / 4 + microseconds(10);
      }
    });
  }
  callers.clear();
  EXPECT_TRUE(AwaitIdle());
  EXPECT_GE(Requests("ok"), answered);
  EXPECT_LE(Requests("ok") + Requests("cancelled"), 400);
  EXPECT_EQ(Requests("error") + Requests("refused"), 0);
}

using Overload = ServiceTest;

TEST_F(Overload, EachRequestEndsOnceWhenACancellationRacesTheFinish) {
  Start();
  backend_->SetStepTime(absl::Microseconds(100));
  backend_->Script({kHello, kHello, kHello, kHello, kWorld});
  std::vector<std::jthread> callers;
  for (int caller = 0; caller < 4; ++caller) {
    callers.emplace_back([&, caller] {
      for (int i = 0; i < 100; ++i) {
        Stream stream(*stub_,
                      Request(caller % 2 ? "prompt: 'x' stop: 'w'" : "prompt: 'x' max_tokens: 5"));
        EXPECT_TRUE(stream.Read());
        std::this_thread::sleep_for(microseconds(10 * i));
      }
    });
  }
  callers.clear();
  EXPECT_TRUE(Eventually([&] { return Requests("ok") + Requests("cancelled") >= 400; }));
  EXPECT_TRUE(AwaitIdle());
  EXPECT_EQ(Requests("ok") + Requests("cancelled"), 400);
  EXPECT_EQ(Requests("error") + Requests("refused"), 0);
}

TEST_F(Overload, AFullQueueRefusesAtOnceAndFinishesWhatItTook) {
  capacity_.slots = 2;
  options_.generator.limits.max_waiting = 1;
  Start();
  backend_->CloseGate();
  std::deque<Stream> accepted;
  for (TokenId first = 0; first < 3; ++first) accepted.emplace_back(*stub_, Counting(first, 5, 5));
  ASSERT_TRUE(Eventually(
      [&] { return Metric("nibble_requests_running") + Metric("nibble_requests_waiting") == 3; }));
  EXPECT_THAT(GenerateBothWays(Counting(9, 5, 5)).status,
              AllOf(HasCode(StatusCode::kResourceExhausted), FailsWith("--max-waiting")));
  EXPECT_OK(CallRaw("/nibble.v1.Inference/Tokenize", "\x0a\x01x"));

  backend_->OpenGate();
  for (Stream& stream : accepted) EXPECT_THAT(stream.Finish().token_ids(), SizeIs(5));
  EXPECT_OK(Generate(Counting(9, 5, 5)).status);
  EXPECT_EQ(Requests("refused"), 2);
  EXPECT_EQ(Requests("ok"), 4);
}

TEST_F(Overload, AdmissionCountsBytes) {
  options_.generator.limits.max_in_flight_bytes = 6000;  // A token takes 6 bytes.
  Start();
  backend_->CloseGate();
  const v1::GenerateRequest large =
      Request("max_tokens: 1 prompt: '" + std::string(600, 'x') + "'");
  Stream first(*stub_, large);
  ASSERT_TRUE(AwaitMetric("nibble_requests_running", 1));
  EXPECT_THAT(Generate(large).status,
              AllOf(HasCode(StatusCode::kResourceExhausted), FailsWith("at most 6000 bytes")));
  backend_->OpenGate();
  EXPECT_OK(first.Finish().status);
  EXPECT_OK(Generate(large).status);
}

TEST_F(Overload, ConnectionsPastTheSoftLimitOnFilesDoNotCloseThePort) {
  constexpr int kSoftLimit = 100;
  rlimit limit{};
  ASSERT_EQ(getrlimit(RLIMIT_NOFILE, &limit), 0);
  limit.rlim_cur = kSoftLimit;
  ASSERT_EQ(setrlimit(RLIMIT_NOFILE, &limit), 0);
  Start();
  std::deque<Connection> idle;
  for (int i = 0; i < kSoftLimit; ++i) idle.emplace_back(server_->grpc_address().port);
  EXPECT_OK(Generate(Counting(0, 1, 1)).status);
}

TEST(TextPools, LongTextsTakeTurnsAndHoldUpNoShortOne) {
  constexpr int kLongTasks = 8;
  std::atomic<int> long_tasks_begun = 0;
  std::latch first_has_begun(1), short_is_done(1), may_end(1);
  Metrics metrics("tiny", "0", /*for_vllm=*/false);
  Generator generator({}, metrics, [](const absl::Status&) {});
  generator.Serve({.names = {"tiny"}, .backend = std::make_unique<FakeBackend>()});
  for (int i = 0; i < kLongTasks; ++i) {
    EXPECT_OK(generator.PostTextTask(kMaxShortTextBytes + 1, [&](const auto&) {
      if (++long_tasks_begun == 1) first_has_begun.count_down();
      may_end.wait();
    }));
  }
  first_has_begun.wait();
  EXPECT_OK(
      generator.PostTextTask(kMaxShortTextBytes, [&](const auto&) { short_is_done.count_down(); }));
  EXPECT_TRUE(Eventually([&] { return short_is_done.try_wait(); }));
  EXPECT_EQ(long_tasks_begun, 1);
  may_end.count_down();
  EXPECT_TRUE(Eventually([&] { return long_tasks_begun == kLongTasks; }));
}

TEST_F(Overload, ALongPromptNeedsNoThreadOfTheShortOnes) {
  options_.generator.tokenizer_threads = 0;
  Start();
  v1::GenerateRequest request;
  request.set_prompt(std::string(kMaxShortTextBytes + 1, 'x'));
  EXPECT_THAT(Generate(request).status, FailsWith("but the context holds"));
}

// gRPC retries a call only if it has seen no response header.
TEST_F(Overload, ARefusalCanBeRetried) {
  options_.generator.limits.max_waiting = 0;
  capacity_.slots = 1;
  Start();
  backend_->CloseGate();
  const auto other_stub = v1::Inference::NewStub(Connect());
  const Stream only_place(*other_stub, Counting(1, 1, 1));
  ASSERT_TRUE(AwaitMetric("nibble_requests_running", 1));
  grpc::ChannelArguments arguments;
  arguments.SetServiceConfigJSON(R"({"methodConfig": [{
      "name": [{"service": "nibble.v1.Inference"}],
      "retryPolicy": {"maxAttempts": 3, "initialBackoff": "0.001s", "maxBackoff": "0.001s",
                      "backoffMultiplier": 1, "retryableStatusCodes": ["RESOURCE_EXHAUSTED"]}}]})");
  stub_ = v1::Inference::NewStub(Connect(arguments));
  EXPECT_THAT(GenerateBothWays(Counting(0, 1, 1)).status, HasCode(StatusCode::kResourceExhausted));
  EXPECT_EQ(Requests("refused"), 6);
}

TEST_F(Overload, ASilentCallSurvivesManyPings) {
  Start();
  grpc::ChannelArguments arguments;
  arguments.SetInt(GRPC_ARG_KEEPALIVE_TIME_MS, 10);
  arguments.SetInt(GRPC_ARG_HTTP2_MAX_PINGS_WITHOUT_DATA, 0);
  stub_ = v1::Inference::NewStub(Connect(arguments));
  backend_->CloseGate();
  auto call = std::async(std::launch::async, [&] { return Generate(Counting(0, 1, 1)); });
  EXPECT_TRUE(backend_->AwaitStepsStarted(1));
  // A client sends at most one ping a second, and by default a server hangs up at the fourth.
  EXPECT_EQ(call.wait_for(std::chrono::seconds(5)), std::future_status::timeout);
  backend_->OpenGate();
  EXPECT_OK(call.get().status);
}

class SlowReader : public ServiceTest {
 protected:
  SlowReader() {
    capacity_.pages = 2048;
    capacity_.max_context = 30'000;
    options_.generator.limits.max_backlog_bytes = 20'000;
    request_.MergeFrom(Request("logprobs: true top_logprobs: 20"));
  }

  // Starts a stream whose connection takes no more than HTTP/2's least window without a read.
  void StartStream() {
    grpc::ChannelArguments arguments;
    arguments.SetInt(GRPC_ARG_HTTP2_BDP_PROBE, 0);
    slow_stub_ = v1::Inference::NewStub(Connect(arguments));
    stream_.emplace(*slow_stub_, request_);
  }

  v1::GenerateRequest request_ = Counting(0, 5, 29'000);
  std::unique_ptr<v1::Inference::Stub> slow_stub_;
  std::optional<Stream> stream_;
};

TEST_F(SlowReader, PausesOnlyItsOwnRowAndThenGetsEveryToken) {
  options_.generator.limits.stall_timeout = std::chrono::minutes(10);
  Start();
  backend_->SetStepTime(absl::Milliseconds(1));
  StartStream();
  ASSERT_TRUE(AwaitMetric("nibble_requests_running", 1));
  // Once it is paused, another request has the steps to itself.
  ASSERT_TRUE(Eventually([&] {
    const int64_t before = backend_->tokens_computed();
    EXPECT_OK(Generate(Counting(100, 1, 10)).status);
    return backend_->tokens_computed() == before + 10;
  }));
  EXPECT_EQ(Metric("nibble_requests_running"), 1);

  const int wanted = static_cast<int>(backend_->tokens_computed()) + 50;
  while (stream_->so_far().answer.token_ids_size() < wanted) ASSERT_TRUE(stream_->Read());
  const Reply& reply = stream_->so_far();
  request_.set_max_tokens(reply.answer.token_ids_size());
  EXPECT_EQ(reply.token_ids(), Expected(request_).token_ids());
  EXPECT_LT(reply.deltas.size(), reply.token_ids().size()) << "nothing was merged";
}

TEST_F(SlowReader, ThatStallsIsCancelledAndFreed) {
  options_.generator.limits.stall_timeout = milliseconds(100);
  Start();
  backend_->SetStepTime(absl::Milliseconds(1));
  StartStream();
  EXPECT_TRUE(AwaitRequests("cancelled", 1));
  EXPECT_TRUE(AwaitIdle());
  EXPECT_LT(backend_->steps_started(), 29'000);
  EXPECT_THAT(stream_->Finish().status, HasCode(StatusCode::kCancelled));
}

TEST_F(SlowReader, ThatStallsOnACompleteAnswerIsCancelledToo) {
  options_.generator.limits = {.stall_timeout = milliseconds(100)};
  request_.set_max_tokens(1500);
  Start();
  StartStream();
  EXPECT_TRUE(AwaitRequests("cancelled", 1));
  EXPECT_EQ(Metric("nibble_generated_tokens_total"), 1500);
  EXPECT_EQ(Requests("ok"), 0);
}

TEST_F(SlowReader, DoesNotHoldUpAShutdown) {
  Start();
  StartStream();
  ASSERT_TRUE(Eventually([&] { return Metric("nibble_generated_tokens_total") > 250; }));
  server_.reset();
  EXPECT_THAT(stream_->Finish().status, HasCode(StatusCode::kUnavailable));
}

}  // namespace
}  // namespace nibble::test
