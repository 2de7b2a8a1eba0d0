#include "client/client.h"

#include "tests/client/scripted_server.h"
#include "tests/support/environment.h"
#include "tests/support/status.h"

namespace nibble::test {
namespace {

using ::testing::ElementsAre;

Client::DeltaHandler AppendTo(std::vector<std::string>& texts) {
  return [&texts](const v1::GenerateResponse& delta) {
    texts.push_back(delta.text());
    return true;
  };
}

TEST(Client, MakesEachUnaryCall) {
  const ScriptedServer server(Says({"a", "b"}));
  const Client client(server.address());

  ASSERT_OK_AND_ASSIGN(const auto answer, client.Generate({}));
  EXPECT_EQ(answer.text(), "ab");

  v1::TokenizeRequest text;
  text.set_prompt("AB");
  ASSERT_OK_AND_ASSIGN(const auto tokens, client.Tokenize(text));
  EXPECT_THAT(tokens.token_ids(), ElementsAre(65, 66));

  v1::DetokenizeRequest ids;
  *ids.mutable_token_ids() = tokens.token_ids();
  ASSERT_OK_AND_ASSIGN(const auto restored, client.Detokenize(ids));
  EXPECT_EQ(restored.text(), "AB");

  ASSERT_OK_AND_ASSIGN(const auto model, client.GetModelInfo());
  EXPECT_EQ(model.name(), "scripted");
}

TEST(Client, TakesAnAnswerPastGrpcsDefaultLimit) {
  const std::string text(5 << 20, 'x');
  const ScriptedServer server([&](const auto&, const auto& send) {
    v1::GenerateResponse delta;
    delta.set_text(text);
    send(delta);
    return absl::OkStatus();
  });
  ASSERT_OK_AND_ASSIGN(const auto answer, Client(server.address()).Generate({}));
  EXPECT_EQ(answer.text().size(), text.size());
}

TEST(Client, DeliversDeltasInOrderAndThenTheServersStatus) {
  for (const absl::Status& status : {absl::OkStatus(), absl::ResourceExhaustedError("full")}) {
    const ScriptedServer server(Says({"a", "bc", "d"}, status));
    const Client client(server.address());
    std::vector<std::string> texts;
    EXPECT_EQ(client.GenerateStream({}, AppendTo(texts)), status);
    EXPECT_THAT(texts, ElementsAre("a", "bc", "d"));
    EXPECT_EQ(client.Generate({}).status(), status);
  }
}

TEST(Client, CancelsWhenTheHandlerSaysSoAndCallsItNoMore) {
  for (const auto& script : {ScriptedServer::Script(TalkForever), Says({"a", "b", "c", "d"})}) {
    const ScriptedServer server(script);
    int calls = 0;
    const absl::Status status =
        Client(server.address()).GenerateStream({}, [&](const auto&) { return ++calls < 2; });
    EXPECT_EQ(status.code(), absl::StatusCode::kCancelled);
    EXPECT_EQ(calls, 2);
  }
}

TEST(Client, EndsACallAtItsTimeout) {
  const ScriptedServer server([](const auto& request, const auto& send) {
    TalkForever(request, send).IgnoreError();
    return absl::DeadlineExceededError("");  // The server may see the deadline first.
  });
  const Client client(server.address());
  const CallOptions options{.timeout = absl::Milliseconds(50)};
  std::vector<std::string> texts;
  EXPECT_TRUE(absl::IsDeadlineExceeded(client.Generate({}, options).status()));
  EXPECT_TRUE(absl::IsDeadlineExceeded(client.GenerateStream({}, AppendTo(texts), options)));
}

TEST(Client, PassesByAProxyInTheEnvironment) {
  const ScriptedServer server, not_a_proxy;
  const ScopedVariable variables[] = {{"grpc_proxy", "http://" + not_a_proxy.address()},
                                      {"no_grpc_proxy", "example.invalid"}};
  EXPECT_OK(Client(server.address()).CheckHealth({.timeout = absl::Minutes(1)}));
}

TEST(Client, HealthFollowsTheServer) {
  auto server = std::make_unique<ScriptedServer>();
  const Client client(server->address());
  EXPECT_OK(client.CheckHealth());

  server->SetServing(false);
  EXPECT_TRUE(absl::IsUnavailable(client.CheckHealth()));
  EXPECT_THAT(client.CheckHealth(), FailsWith("loading or stopping"));

  server.reset();
  EXPECT_FALSE(client.CheckHealth().ok());
}

}  // namespace
}  // namespace nibble::test
