// Callers of the OpenAI routes who are refused, leave, lag, or come in great numbers.
#include <spdlog/sinks/ostream_sink.h>
#include <spdlog/spdlog.h>

#include <deque>
#include <filesystem>
#include <optional>
#include <sstream>

#include "tests/server/service/openai_harness.h"

namespace nibble::test {
namespace {

using ::testing::AllOf;
using ::testing::HasSubstr;
using ::testing::Not;
using ::testing::StartsWith;

// A request that runs to `max_tokens`.
std::string Body(int max_tokens, bool stream, const std::string& more = "") {
  return absl::StrCat(R"({"prompt": [5, 6], "temperature": 0, "ignore_eos": true, "max_tokens": )",
                      max_tokens, R"(, "stream": )", stream ? "true" : "false", more, "}");
}

int64_t CountThreads() {
  return std::distance(std::filesystem::directory_iterator("/proc/self/task"), {});
}

void ExpectError(const HttpReply& reply, int status, const std::string& type,
                 const std::string& code, const std::string& message) {
  EXPECT_EQ(reply.status, status) << reply.body;
  EXPECT_THAT(reply.head, HasSubstr("application/json"));
  const JsonNode error = JsonNode::Parse(reply.body, "error").value()["error"];
  EXPECT_EQ(TextAt(error, "type"), type);
  EXPECT_EQ(TextAt(error, "code"), code);
  EXPECT_THAT(TextAt(error, "message"), HasSubstr(message));
  EXPECT_TRUE(error.Has("param"));
}

// The parameter says whether calls stream.
class OpenAiCalls : public OpenAiTest, public ::testing::WithParamInterface<bool> {
 protected:
  HttpReply Call(const std::string& more) { return Post(kCompletions, Body(4, GetParam(), more)); }

  void Begin(int max_tokens, const std::string& more = "") {
    connection_.emplace(port()).Send(PostRequest(kCompletions, Body(max_tokens, GetParam(), more)));
  }

  std::optional<Connection> connection_;
};

INSTANTIATE_TEST_SUITE_P(Both, OpenAiCalls, ::testing::Bool(),
                         [](const auto& kind) { return kind.param ? "Stream" : "Whole"; });

TEST_P(OpenAiCalls, ARefusalHasItsStatusAndIsCountedOnce) {
  Open();
  ExpectError(Call(""), 503, "server_error", "", "loading");
  Serve();
  const std::string invalid = "invalid_request_error";
  ExpectError(Call(R"(, "top_p": 1.5)"), 400, invalid, "", "top_p must be above 0 and at most 1");
  ExpectError(Call(","), 400, invalid, "", "not valid JSON");
  ExpectError(Call(R"(, "prompt": [272])"), 400, invalid, "", "272");
  ExpectError(Call(R"(, "suffix": "x")"), 400, invalid, "unsupported_parameter", "suffix");
  ExpectError(Call(R"(, "model": "a\"b")"), 404, invalid, "model_not_found", "tiny");
  // This one is found only after admission.
  ExpectError(Call(R"(, "prompt": ")" + std::string(2000, 'x') + '"'), 400, invalid,
              "context_length_exceeded", "1024");
  EXPECT_EQ(Requests("refused"), 7);
  EXPECT_EQ(backend_->steps_started(), 0);

  ExpectError(Post("/v1/embeddings", "{}"), 404, invalid, "", kChat);
  ExpectError(Post(kChat, "{}" + std::string((8 << 20) - 1, ' ')), 413, invalid, "", "8388608");
  ExpectError(Post(kChat, std::string((32 << 20) + 1, ' ')), 413, invalid, "", "33554432");
}

TEST_P(OpenAiCalls, AFullQueueAsksToRetry) {
  options_.generator.limits.max_waiting = 0;
  capacity_.slots = 1;
  Start();
  backend_->CloseGate();
  Begin(4);
  ASSERT_TRUE(backend_->AwaitStepsStarted(1));
  const HttpReply refused = Call("");
  ExpectError(refused, 429, "rate_limit_error", "", "the queue is full");
  EXPECT_THAT(refused.head, HasSubstr("Retry-After: 1\r\n"));
  backend_->OpenGate();
  EXPECT_EQ(connection_->ReadReply().status, 200);
  EXPECT_EQ(Call("").status, 200);
}

TEST_P(OpenAiCalls, OneBadPromptFreesTheOthers) {
  Start();
  backend_->CloseGate();
  EXPECT_EQ(Call(R"(, "prompt": [[1], [2], [-1]])").status, 400);
  EXPECT_EQ(Requests("cancelled"), 2);
  EXPECT_TRUE(AwaitIdle());
}

TEST_P(OpenAiCalls, ClosingTheConnectionCancelsEveryChoice) {
  capacity_.slots = 2;
  Start();
  backend_->CloseGate();
  backend_->LetThrough(10);
  Begin(500, R"(, "prompt": [[1], [2]], "n": 2)");
  ASSERT_TRUE(backend_->AwaitStepsStarted(11));
  connection_.reset();
  EXPECT_TRUE(AwaitRequests("cancelled", 2));
  EXPECT_TRUE(AwaitIdle());
  const int steps = backend_->steps_started();
  backend_->OpenGate();
  EXPECT_OK(Generate(Counting(200, 1, 1)).status);
  EXPECT_EQ(backend_->steps_started(), steps + 1);
}

TEST_P(OpenAiCalls, ClosingTheConnectionCancelsBeforeTheFirstToken) {
  Start();
  backend_->CloseGate();
  Begin(4, R"(, "prompt": ")" + std::string(1000, 'x') + '"');
  ASSERT_TRUE(backend_->AwaitStepsStarted(1));
  connection_.reset();
  EXPECT_TRUE(AwaitRequests("cancelled", 1));
  EXPECT_TRUE(AwaitIdle());
  EXPECT_LT(backend_->tokens_computed(), 200);
}

TEST_P(OpenAiCalls, AFailureOrAShutdownEndsACallWithAnError) {
  for (const bool shutdown : {false, true}) {
    Start();
    backend_->SetStepTime(absl::Milliseconds(60));
    Begin(1000);
    ASSERT_TRUE(Eventually([&] { return Metric("nibble_generated_tokens_total") > 0; }));
    if (GetParam()) {
      EXPECT_THAT(connection_->ReadHead(), StartsWith("HTTP/1.1 200"));
    }
    stub_.reset();
    shutdown ? server_.reset() : backend_->Fail(absl::InternalError("on fire"));

    const std::string reason = shutdown ? "shutting down" : "on fire";
    if (GetParam()) {
      std::string body;
      for (std::string chunk; !(chunk = connection_->ReadChunk()).empty();) body += chunk;
      EXPECT_THAT(TextAt(ParseEvents(body, /*done=*/false).back(), "error.message"),
                  HasSubstr(reason));
    } else {
      ExpectError(connection_->ReadReply(), 503, "server_error", "", reason);
    }
  }
}

class OpenAiLoad : public OpenAiTest {
 protected:
  // About 20 MB, more than the kernel holds for a socket.
  std::string LongAnswer(bool stream) {
    capacity_.pages = 4096;
    capacity_.max_context = 50'000;
    return Body(40'000, stream, R"(, "logprobs": 20)");
  }
};

TEST_F(OpenAiLoad, AWholeAnswerHasALimit) {
  const std::string body = LongAnswer(/*stream=*/false);
  Start();
  ExpectError(Post(kCompletions, body), 413, "invalid_request_error", "", "16777216");
  EXPECT_EQ(Requests("refused"), 1);
  EXPECT_TRUE(AwaitIdle());
}

TEST_F(OpenAiLoad, AReaderThatStallsIsCancelledAndFreed) {
  options_.generator.limits = {.stall_timeout = std::chrono::milliseconds(100)};
  const std::string body = LongAnswer(/*stream=*/true);
  Start();
  Connection connection(port());
  connection.Send(PostRequest(kCompletions, body));
  EXPECT_TRUE(AwaitRequests("cancelled", 1));
  EXPECT_TRUE(AwaitIdle());
  EXPECT_LT(backend_->steps_started(), 40'000);
  const std::string events = connection.ReadReply().body;
  EXPECT_THAT(events.substr(events.rfind("data: ")), HasSubstr("has not read its stream"));
}

TEST_F(OpenAiLoad, AThousandOpenStreamsTakeNoMoreThreadsThanOne) {
  constexpr int kStreams = 1000;
  capacity_ = {.pages = 2 * kStreams,
               .page_tokens = 16,
               .slots = kStreams,
               .max_context = 32,
               .max_batch_tokens = 4 * kStreams};
  Start();
  Whole(kCompletions, R"("prompt": "warm")");
  const int64_t threads = CountThreads();

  backend_->CloseGate();
  std::deque<Connection> streams;
  for (int i = 0; i < kStreams; ++i) {
    streams.emplace_back(port()).Send(PostRequest(kCompletions, Body(8, /*stream=*/true)));
  }
  ASSERT_TRUE(Eventually([&] {
    return Metric("nibble_requests_running") + Metric("nibble_requests_waiting") == kStreams;
  }));
  backend_->LetThrough(3);  // Two may have been planned before the last request came.
  for (Connection& stream : streams) ASSERT_THAT(stream.ReadHead(), StartsWith("HTTP/1.1 200"));
  EXPECT_EQ(Requests("ok"), 1);
  EXPECT_LE(CountThreads(), threads + 8);  // gRPC starts a few of its own when it likes.

  backend_->OpenGate();
  for (Connection& stream : streams) stream.ReadThrough("data: [DONE]\n\n");
  EXPECT_EQ(Requests("ok"), 1 + kStreams);
}

TEST_F(OpenAiLoad, AMisplacedPromptStaysOutOfTheLog) {
  std::ostringstream log;
  const auto original = spdlog::default_logger();
  spdlog::set_default_logger(std::make_shared<spdlog::logger>(
      "test", std::make_shared<spdlog::sinks::ostream_sink_mt>(log)));
  Start();
  EXPECT_THAT(Post(kChat, R"({"messages": ["secret"]})").body, HasSubstr("secret"));
  EXPECT_EQ(Post(kCompletions, R"({"prompt": "secret)").status, 400);
  spdlog::set_default_logger(original);
  EXPECT_THAT(log.str(),
              AllOf(HasSubstr(R"(status="INVALID_ARGUMENT")"), Not(HasSubstr("secret"))));
}

}  // namespace
}  // namespace nibble::test
