#include <csignal>
#include <latch>

#include "absl/strings/str_join.h"
#include "tests/client/run_command.h"
#include "tests/client/scripted_server.h"
#include "tests/support/status.h"

namespace nibble::test {
namespace {

using ::testing::AllOf;
using ::testing::ElementsAre;
using ::testing::HasSubstr;
using ::testing::IsEmpty;

// The conversation of each request.
std::vector<std::string> Sent(const ScriptedServer& server) {
  std::vector<std::string> sent;
  for (const v1::GenerateRequest& request : server.requests()) {
    sent.push_back(absl::StrJoin(request.chat().messages(), " ", [](auto* out, auto& message) {
      absl::StrAppend(out, message.role(), ":", message.content());
    }));
  }
  return sent;
}

const std::string& Question(const v1::GenerateRequest& request) {
  return request.chat().messages().rbegin()->content();
}

TEST(ChatCommand, KeepsTheConversationUntilItIsCleared) {
  const ScriptedServer server(Says({"O", "K"}));
  const Outcome outcome = Nibble(server.address(), {"chat", "--system=S", "--top-k=3"},
                                 "\xEF\xBB\xBFone\r\n\r\ntwo\\\r\n2\n/clear\nthree\n/exit\nfour\n");
  EXPECT_EQ(outcome.code, kExitOk);
  EXPECT_EQ(outcome.output, "OK\nOK\nOK\n");
  EXPECT_THAT(Sent(server),
              ElementsAre("system:S user:one", "system:S user:one assistant:OK user:two\n2",
                          "system:S user:three"));
  EXPECT_EQ(server.requests().back().top_k(), 3);
}

TEST(ChatCommand, ShowsReasoningAndSpeedBesideTheAnswer) {
  const ScriptedServer server([](const v1::GenerateRequest&, const ScriptedServer::Send& send) {
    v1::GenerateResponse delta = Delta("Yes..");
    delta.set_reasoning("Hm.");
    delta.mutable_timings()->set_first_token_seconds(1);
    delta.mutable_timings()->set_total_seconds(1.5);
    send(delta);
    return absl::OkStatus();
  });
  const Outcome outcome =
      Nibble(server.address(), {"chat", "--template-arguments", R"({"a": 1})", "Is it?"}, "unread");
  EXPECT_EQ(outcome.output, "Yes..\n");
  EXPECT_EQ(outcome.errors, "[thinking] Hm.\n[5 tokens, 8.0 tokens/s]\n");
  EXPECT_THAT(Sent(server), ElementsAre("user:Is it?"));
  EXPECT_EQ(server.requests().at(0).chat().template_arguments_json(), R"({"a": 1})");
}

TEST(ChatCommand, CtrlCStopsAnAnswerThatHasNotBegun) {
  std::latch asked_again(1);
  const ScriptedServer server([&](const v1::GenerateRequest& request, const auto& send) {
    if (Question(request) == "slow") {
      std::raise(SIGINT);
      asked_again.wait();
    } else {
      asked_again.count_down();
      send(Delta("OK"));
    }
    return absl::OkStatus();
  });
  const Outcome outcome = Nibble(server.address(), {"chat"}, "slow\nquick\n");
  EXPECT_EQ(outcome.code, kExitOk);
  EXPECT_THAT(outcome.errors, HasSubstr("[0 tokens; stopped]"));
  EXPECT_THAT(Sent(server), ElementsAre("user:slow", "user:quick"));
}

TEST(ChatCommand, AFailedTurnEndsAScriptButNotATerminal) {
  const ScriptedServer server([](const v1::GenerateRequest& request, const auto&) {
    return Question(request) == "bad" ? Invalid("too long") : absl::OkStatus();
  });
  EXPECT_EQ(Nibble(server.address(), {"chat"}, "bad\nunsent\n").code, kExitFailed);
  const Outcome typed = Nibble(server.address(), {"chat"}, nullptr, "bad\n\xff\ngood\n");
  EXPECT_EQ(typed.code, kExitOk);
  EXPECT_THAT(typed.errors,
              AllOf(HasSubstr("scripted"), HasSubstr("too long"), HasSubstr("UTF-8")));
  EXPECT_THAT(Sent(server), ElementsAre("user:bad", "user:bad", "user:good"));
}

TEST(ChatCommand, SendsNothingOfABadCommandLine) {
  const ScriptedServer server;
  for (const char* argument : {"--system=\xff", "--template-arguments=\xff", "\xff", ""}) {
    EXPECT_EQ(Nibble(server.address(), {"chat", argument}).code, kExitUsage);
  }
  EXPECT_THAT(Sent(server), IsEmpty());
}

}  // namespace
}  // namespace nibble::test
