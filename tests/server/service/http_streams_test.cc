// What the streams of all HTTP routes share: keep-alives, failures and cancellation.
#include <chrono>
#include <string>

#include "tests/server/service/openai_harness.h"

namespace nibble::test {
namespace {

using ::testing::AllOf;
using ::testing::HasSubstr;
using ::testing::Not;
using ::testing::StartsWith;

struct StreamRoute {
  const char* path;
  const char* prompt;
  const char* last_event;
  const char* failure;
};

class HttpStreams : public OpenAiTest, public ::testing::WithParamInterface<StreamRoute> {
 protected:
  HttpStreams() {
    chat_template_ = "{% for m in messages %}{{ m.content }}{% endfor %}";
    options_.generator.limits.keep_alive = std::chrono::milliseconds(30);
    Start();
    backend_->Script({kHello, kWorld, kEos});
    backend_->CloseGate();
  }
  ~HttpStreams() override { backend_->OpenGate(); }

  static std::string Body(const std::string& more) { return "{" + more + GetParam().prompt + "}"; }

  // Returns once the stream has sent two comments, and no event.
  static void AwaitKeepAlives(Connection& connection) {
    connection.Send(PostRequest(GetParam().path, Body(R"("stream": true, )")));
    EXPECT_THAT(connection.ReadHead(), AllOf(StartsWith("HTTP/1.1 200"), HasSubstr("event-stream"),
                                             HasSubstr("x-request-id: req_")));
    for (int count = 0; count < 2; ++count) EXPECT_EQ(connection.ReadChunk(), ": keep-alive\n\n");
  }

  static std::string ReadRest(Connection& connection) {
    std::string events;
    for (std::string chunk; !(chunk = connection.ReadChunk()).empty();) events += chunk;
    return events;
  }
};

TEST_P(HttpStreams, SendCommentsWhileTheyWait) {
  Connection whole(port()), stream(port());
  whole.Send(PostRequest(GetParam().path, Body("")));
  AwaitKeepAlives(stream);
  const HttpReply refusal = Post(GetParam().path, Body(R"("stream": true, "top_p": 2, )"));
  EXPECT_EQ(refusal.status, 400);
  backend_->OpenGate();
  EXPECT_THAT(ReadRest(stream), AllOf(HasSubstr("world"), HasSubstr(GetParam().last_event)));
  EXPECT_THAT(whole.ReadReply().body, AllOf(StartsWith("{"), HasSubstr("world")));
  EXPECT_TRUE(AwaitRequests("ok", 2));
}

TEST_P(HttpStreams, EndWithAnErrorEventOnceTheyHaveBegun) {
  Connection connection(port());
  AwaitKeepAlives(connection);
  backend_->Fail(absl::InternalError("no power"));
  EXPECT_THAT(ReadRest(connection), AllOf(HasSubstr(GetParam().failure), HasSubstr("no power"),
                                          Not(HasSubstr(GetParam().last_event))));
}

TEST_P(HttpStreams, AreCancelledWhenTheCallerLeaves) {
  {
    Connection connection(port());
    AwaitKeepAlives(connection);
  }
  EXPECT_TRUE(AwaitRequests("cancelled", 1));
}

constexpr char kMessages[] = R"("messages": [{"role": "user", "content": "a"}])";

INSTANTIATE_TEST_SUITE_P(
    Routes, HttpStreams,
    ::testing::Values(StreamRoute{kCompletions, R"("prompt": "a")", "[DONE]", R"(data: {"error")"},
                      StreamRoute{kChat, kMessages, "[DONE]", R"(data: {"error")"},
                      StreamRoute{"/v1/responses", R"("input": "a")", "event: response.completed",
                                  "event: response.failed"},
                      StreamRoute{"/v1/messages", kMessages, "event: message_stop",
                                  "event: error\ndata: {\"type\":\"error\""}),
    [](const auto& route) { return std::to_string(route.index); });

}  // namespace
}  // namespace nibble::test
