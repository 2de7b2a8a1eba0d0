#include "client/command/command.h"

#include <atomic>
#include <latch>
#include <set>
#include <sstream>
#include <thread>

#include "absl/time/clock.h"
#include "client/command/bench.h"
#include "tests/client/run_command.h"
#include "tests/client/scripted_server.h"
#include "tests/support/environment.h"
#include "tests/support/status.h"

namespace nibble::test {
namespace {

using ::testing::AllOf;
using ::testing::ContainsRegex;
using ::testing::DoubleEq;
using ::testing::Each;
using ::testing::ElementsAre;
using ::testing::Ge;
using ::testing::HasSubstr;
using ::testing::IsEmpty;
using ::testing::Lt;

TEST(GenerateCommand, PrintsTheDeltasAndEndsTheLineOnce) {
  for (const char* last : {" lait", " lait\n"}) {
    const ScriptedServer server(Says({"café", " au", last, ""}));
    const Outcome outcome = Nibble(server.address(), {"generate", "Un"});
    EXPECT_EQ(outcome.code, kExitOk);
    EXPECT_EQ(outcome.output, "café au lait\n");
    EXPECT_EQ(outcome.errors, "");
  }
}

TEST(GenerateCommand, LeavesUnsetOptionsToTheServer) {
  const ScriptedServer server;
  Nibble(server.address(), {"generate", "Hi"});
  EXPECT_EQ(server.requests().at(0).SerializeAsString(), "\x1a\x02Hi");
}

TEST(GenerateCommand, SendsEveryOption) {
  const ScriptedServer server;
  const Outcome outcome = Nibble(server.address(), {"generate",
                                                    "--max-tokens=9",
                                                    "--min-tokens=2",
                                                    "--temperature=0",
                                                    "--top-k=-1",
                                                    "--top-p=0.5",
                                                    "--min-p=0.25",
                                                    "--repetition-penalty=1.5",
                                                    "--presence-penalty",
                                                    "-1",
                                                    "--frequency-penalty=2",
                                                    "--seed=18446744073709551615",
                                                    "--ignore-eos",
                                                    "--stop",
                                                    "a, b",
                                                    "--stop",
                                                    "[c]",
                                                    "--stop-token-id",
                                                    "7",
                                                    "--logit-bias",
                                                    "3=-1.5",
                                                    "--logit-bias",
                                                    "4=2",
                                                    "The prompt"});
  ASSERT_EQ(outcome.code, kExitOk) << outcome.errors;
  const v1::GenerateRequest request = server.requests().at(0);
  EXPECT_EQ(request.prompt(), "The prompt");
  EXPECT_EQ(request.max_tokens(), 9);
  EXPECT_EQ(request.min_tokens(), 2);
  EXPECT_TRUE(request.has_temperature());
  EXPECT_EQ(request.temperature(), 0);
  EXPECT_EQ(request.top_k(), -1);
  EXPECT_EQ(request.top_p(), 0.5);
  EXPECT_EQ(request.min_p(), 0.25);
  EXPECT_EQ(request.repetition_penalty(), 1.5);
  EXPECT_EQ(request.presence_penalty(), -1);
  EXPECT_EQ(request.frequency_penalty(), 2);
  EXPECT_EQ(request.seed(), UINT64_MAX);
  EXPECT_TRUE(request.ignore_eos());
  EXPECT_THAT(request.stop(), ElementsAre("a, b", "[c]"));
  EXPECT_THAT(request.stop_token_ids(), ElementsAre(7));
  EXPECT_EQ(request.logit_bias().at(3), -1.5);
  EXPECT_EQ(request.logit_bias().at(4), 2);
}

TEST(GenerateCommand, ReadsStandardInputHoweverItWasSaved) {
  for (const char* input : {"one\ntwo", "one\ntwo\n", "\xEF\xBB\xBFone\r\ntwo\r\n"}) {
    const ScriptedServer server;
    EXPECT_EQ(Nibble(server.address(), {"generate"}, input).code, kExitOk);
    EXPECT_EQ(server.requests().at(0).prompt(), "one\ntwo");
  }
}

TEST(GenerateCommand, TakesTheArgumentAsItIs) {
  for (const char* prompt : {"line\n", "info", "[a,b]", "{}", "\"quoted\""}) {
    const ScriptedServer server;
    EXPECT_EQ(Nibble(server.address(), {"generate", prompt}, "unread").code, kExitOk);
    EXPECT_EQ(server.requests().at(0).prompt(), prompt);
  }
}

TEST(GenerateCommand, PrintsStatsApartFromTheText) {
  const ScriptedServer server([](const auto&, const auto& send) {
    v1::GenerateResponse delta = Delta("abc");
    delta.set_finish_reason(v1::FINISH_REASON_LENGTH);
    delta.mutable_usage()->set_generated_tokens(3);
    delta.set_seed(42);
    send(delta);
    return absl::OkStatus();
  });
  const Outcome outcome = Nibble(server.address(), {"generate", "--stats", "Hi"});
  EXPECT_EQ(outcome.output, "abc\n");
  EXPECT_THAT(outcome.errors, ContainsRegex("^LENGTH: .* 3 generated.*seed 42\n$"));
}

TEST(GenerateCommand, KeepsTheTextBeforeAFailureAndNamesTheFailure) {
  const ScriptedServer server(Says({"part"}, Invalid("top_p is 7")));
  const Outcome outcome = Nibble(server.address(), {"generate", "Hi"});
  EXPECT_EQ(outcome.code, kExitFailed);
  EXPECT_EQ(outcome.output, "part\n");
  EXPECT_EQ(outcome.errors, "nibble: INVALID_ARGUMENT: top_p is 7\n");
}

TEST(GenerateCommand, StopsWhenItsOutputIsGone) {
  const ScriptedServer server(TalkForever);
  std::ostream closed(nullptr);
  std::ostringstream errors;
  EXPECT_EQ(
      RunCommand({"generate", "--address", server.address(), "Hi"}, {nullptr, closed, errors}),
      kExitFailed);
  EXPECT_THAT(errors.str(), HasSubstr("cannot write"));
}

TEST(Command, RefusesBadUsageBeforeSendingAnything) {
  const ScriptedServer server;
  const auto expect_usage = [&](const std::vector<std::string>& arguments, const char* input,
                                const char* message) {
    const Outcome outcome = Nibble(server.address(), arguments, input);
    EXPECT_EQ(outcome.code, kExitUsage) << message;
    EXPECT_THAT(outcome.errors, HasSubstr(message));
  };
  expect_usage({"generate"}, nullptr, "no prompt");
  expect_usage({"generate"}, "\n", "no prompt");
  expect_usage({"generate"}, "caf\xE9", "not UTF-8");
  expect_usage({"generate", "--stop", "\xFF", "Hi"}, nullptr, "--stop is not UTF-8");
  expect_usage({"generate", "--top-k", "many", "Hi"}, nullptr, "--top-k");
  expect_usage({"generate", "--logit-bias", "7", "Hi"}, nullptr, "ID=BIAS");
  expect_usage({"generate", "two", "words"}, nullptr, "words");
  expect_usage({"bench", "--callers", "0"}, nullptr, "--callers");
  expect_usage({"generate", "--max-tokens", "", "Hi"}, nullptr, "--max-tokens: must be a whole");
  expect_usage({"generate", "--temperature", "", "Hi"}, nullptr, "--temperature: must be a number");
  expect_usage({"generate", "--seed", "-1", "Hi"}, nullptr, "from 0 to 18446744073709551615");
  expect_usage({"generate", "--seed", "18446744073709551616", "Hi"}, nullptr, "--seed");
  expect_usage({"info", "--timeout", "nan"}, nullptr, "--timeout: must be from");
  expect_usage({"frobnicate"}, nullptr, "frobnicate");
  expect_usage({"caht"}, nullptr, "caht is unknown; did you mean chat?");
  expect_usage({"chat", "Hi", "--temp=1"}, nullptr, "did you mean --temperature?");
  expect_usage({"batch", "in", "--ouptut", "out"}, nullptr, "did you mean --output?");
  EXPECT_THAT(server.requests(), IsEmpty());
}

TEST(Command, SendsARegexAsTheOutputFormat) {
  const ScriptedServer server;
  Nibble(server.address(), {"generate", "--regex", "[a-c]+, d", "Hi"});
  EXPECT_EQ(server.requests().at(0).output_format().regex(), "[a-c]+, d");
}

TEST(Command, ReadsLeadingZerosAsDecimal) {
  const ScriptedServer server;
  Nibble(server.address(), {"generate", "--seed=010", "--top-k=08", "--stop-token-id=011", "Hi"});
  const v1::GenerateRequest request = server.requests().at(0);
  EXPECT_EQ(request.seed(), 10);
  EXPECT_EQ(request.top_k(), 8);
  EXPECT_THAT(request.stop_token_ids(), ElementsAre(11));
}

TEST(Command, TakesTheAddressFromItsOptionAndElseItsVariable) {
  const ScriptedServer of_option, of_variable;
  const ScopedVariable variable("NIBBLE_ADDRESS", of_variable.address());
  Nibble(of_option.address(), {"generate", "option"});
  std::ostringstream output;
  RunCommand({"generate", "variable"}, {nullptr, output, output});
  EXPECT_EQ(of_option.requests().at(0).prompt(), "option");
  EXPECT_EQ(of_variable.requests().at(0).prompt(), "variable");
}

TEST(Command, RefusesAUrlForAnAddress) {
  const ScriptedServer server;
  const Outcome outcome = Nibble("http://" + server.address(), {"info"});
  EXPECT_EQ(outcome.code, kExitUsage);
  EXPECT_THAT(outcome.errors, HasSubstr("must be HOST:PORT"));
}

TEST(Command, NamesTheAddressWhereNoServerListens) {
  const std::string address = ScriptedServer().address();
  for (const char* command : {"generate", "info", "health", "bench"}) {
    const Outcome outcome = Nibble(address, {command}, "Hi");
    EXPECT_EQ(outcome.code, kExitUnavailable) << command;
    EXPECT_THAT(outcome.errors, HasSubstr("No nibble-server is ready at " + address));
  }
}

TEST(InfoCommand, PrintsALineForEachField) {
  const ScriptedServer server;
  EXPECT_THAT(Nibble(server.address(), {"info"}).output,
              AllOf(ContainsRegex("name +scripted\n"), ContainsRegex("formats +nf4, bf16\n"),
                    ContainsRegex("weight_bytes +5000000000\n")));
}

TEST(HealthCommand, FailsUntilTheServerIsReadyOrWaitsForIt) {
  ScriptedServer server;
  server.SetServing(false);
  EXPECT_EQ(Nibble(server.address(), {"health"}).code, kExitUnavailable);
  EXPECT_EQ(Nibble(server.address(), {"health", "--wait", "0.2"}).code, kExitUnavailable);

  const std::jthread loader([&] {
    absl::SleepFor(absl::Milliseconds(200));
    server.SetServing(true);
  });
  const Outcome outcome = Nibble(server.address(), {"health", "--wait", "600"});
  EXPECT_EQ(outcome.code, kExitOk);
  EXPECT_EQ(outcome.output, "SERVING\n");
}

// Answers in deltas of up to three tokens, and claims that one prompt token was cached.
absl::Status Complete(const v1::GenerateRequest& request, const ScriptedServer::Send& send) {
  for (int left = request.max_tokens(); left > 0; left -= 3) {
    send(Delta(std::string(std::min(left, 3), 'x')));
  }
  v1::GenerateResponse last;
  last.mutable_usage()->set_prompt_tokens(request.token_ids_size());
  last.mutable_usage()->set_cached_tokens(1);
  last.mutable_usage()->set_generated_tokens(request.max_tokens());
  send(last);
  return absl::OkStatus();
}

TEST(Bench, HasEveryCallerInFlightAtOnce) {
  constexpr int kCallers = 300;  // More than it opens connections.
  std::latch all_here(kCallers);
  const ScriptedServer server([&](const auto& request, const auto& send) {
    all_here.arrive_and_wait();
    return Complete(request, send);
  });
  const BenchLoad load{.callers = kCallers, .prompt_tokens = 20, .output_tokens = 8};
  ASSERT_OK_AND_ASSIGN(const BenchResult result, RunBench(server.address(), {}, load, {}));
  EXPECT_EQ(result.rounds, 1);
  EXPECT_EQ(result.prompt_tokens, kCallers * 20);
  EXPECT_EQ(result.cached_tokens, kCallers);
  EXPECT_EQ(result.generated_tokens, kCallers * 8);
  EXPECT_EQ(result.times.first_token_seconds().size(), kCallers);
  EXPECT_EQ(result.times.inter_token_seconds().size(), kCallers * 5);
}

TEST(Bench, SendsGreedyPromptsThatNeverRepeat) {
  const ScriptedServer server(Complete);
  const BenchLoad load{.callers = 3, .prompt_tokens = 16, .output_tokens = 1, .min_seconds = 0.05};
  int rounds = 0;
  for (int run = 0; run < 2; ++run) {
    ASSERT_OK_AND_ASSIGN(const BenchResult result, RunBench(server.address(), {}, load, {}));
    EXPECT_GE(result.seconds, load.min_seconds);
    rounds += result.rounds;
  }
  std::set<std::string> distinct;
  for (const v1::GenerateRequest& request : server.requests()) {
    EXPECT_TRUE(request.has_temperature() && request.temperature() == 0 && request.ignore_eos());
    EXPECT_THAT(request.token_ids(), Each(AllOf(Ge(0), Lt(256))));
    distinct.insert(request.SerializeAsString());
  }
  EXPECT_EQ(distinct.size(), rounds * load.callers);
}

TEST(Bench, ContinuesEachCallersHistoryAfterASharedPrompt) {
  const ScriptedServer server(Says({"ab"}));
  const BenchLoad load{
      .callers = 2, .prompt_tokens = 10, .output_tokens = 2, .shared_tokens = 100, .turns = 3};
  ASSERT_OK_AND_ASSIGN(const BenchResult result, RunBench(server.address(), {}, load, {}));
  EXPECT_EQ(result.prompt_tokens, 2 * (110 + 122 + 134));
  EXPECT_EQ(result.generated_tokens, 2 * 3 * 2);

  // A prompt without its new tokens is the shared one, or else an earlier prompt and its answer.
  std::multiset<std::string> histories;
  for (const v1::GenerateRequest& request : server.requests()) {
    const std::string prompt(request.token_ids().begin(), request.token_ids().end());
    if (prompt.size() == 100) {
      histories = {prompt, prompt};
    } else {
      EXPECT_TRUE(histories.extract(prompt.substr(0, prompt.size() - 10)));
      histories.insert(prompt + "ab");
    }
  }
  EXPECT_THAT(histories, ElementsAre(testing::SizeIs(136), testing::SizeIs(136)));
  EXPECT_THAT(RunBench(server.address(), {}, {.shared_tokens = 100, .turns = 2}, {}),
              FailsWith("the last turn has 1636 tokens"));
}

TEST(Bench, PrintsNoFiguresIfOneCallFails) {
  std::atomic<int> calls = 0;
  const ScriptedServer server([&](const auto& request, const auto& send) {
    return ++calls == 3 ? absl::ResourceExhaustedError("queue full") : Complete(request, send);
  });
  const Outcome outcome = Nibble(server.address(), {"bench", "--callers", "4", "--json"});
  EXPECT_EQ(outcome.code, kExitFailed);
  EXPECT_EQ(outcome.output, "");
  EXPECT_THAT(outcome.errors, HasSubstr("queue full"));
}

TEST(Bench, RefusesALoadThatCannotRunInFull) {
  const ScriptedServer server(Says({"ab"}));
  EXPECT_THAT(RunBench(server.address(), {}, {.output_tokens = 3}, {}),
              FailsWith("2 tokens, not 3"));
  EXPECT_THAT(RunBench(server.address(), {}, {.prompt_tokens = 998, .output_tokens = 3}, {}),
              FailsWith("context of 1000"));
}

TEST(Bench, SamplesAndTakesAnswersWholeIfAsked) {
  const ScriptedServer server(Complete);
  const Outcome outcome =
      Nibble(server.address(), {"bench", "--json", "--unary", "--output-tokens=8",
                                "--temperature=0.5", "--top-p=0.75", "--repetition-penalty=1.25"});
  EXPECT_THAT(outcome.output, AllOf(HasSubstr(R"("generated_tokens": 8,)"),
                                    HasSubstr(R"("first_token_ms": null)")));
  const v1::GenerateRequest request = server.requests().at(0);
  EXPECT_THAT((std::vector{request.temperature(), request.top_p(), request.repetition_penalty()}),
              ElementsAre(0.5, 0.75, 1.25));
}

TEST(Bench, TimesTheLongestWaitWhileALongPromptIsRead) {
  constexpr absl::Duration kStall = absl::Milliseconds(30);
  std::latch arrived(1), stalled(2);
  const ScriptedServer server([&](const auto& request, const auto& send) {
    if (request.token_ids_size() == 900) {
      arrived.count_down();
      stalled.wait();
      return Complete(request, send);
    }
    send(Delta("four"));
    arrived.wait();
    absl::SleepFor(kStall);
    stalled.count_down();
    return TalkForever(request, send);
  });
  const BenchLoad load{.callers = 2, .prompt_tokens = 9, .long_prompt_tokens = 900};
  ASSERT_OK_AND_ASSIGN(const BenchResult result, RunBench(server.address(), {}, load, {}));
  EXPECT_GE(result.long_prompt.value().longest_wait_seconds, absl::ToDoubleSeconds(kStall));
  EXPECT_THAT(BenchAsText(load, result), HasSubstr("longest wait"));

  EXPECT_THAT(RunBench(ScriptedServer(Complete).address(), {},
                       {.output_tokens = 3, .long_prompt_tokens = 900}, {}),
              FailsWith("raise --output-tokens"));
}

TEST(Bench, SharesAWaitAmongTheTokensOfADelta) {
  TokenTimes times;
  times.AddStream({{0.25, 0}, {1, 2}, {1.5, 1}, {2, 0}, {4.5, 3}, {9, 0}});
  EXPECT_THAT(times.first_token_seconds(), ElementsAre(DoubleEq(1)));
  EXPECT_THAT(times.inter_token_seconds(), ElementsAre(0.5, 1, 1, 1));
}

TEST(Bench, ReportsRatesAndNearestRankPercentiles) {
  BenchResult result{.rounds = 1, .seconds = 2, .prompt_tokens = 1000, .generated_tokens = 200};
  for (int ms = 200; ms > 0; --ms) result.times.AddStream({{ms / 1e3, 1}});
  EXPECT_THAT(
      BenchAsText({}, result),
      AllOf(ContainsRegex("Prompt +500.0 tokens/s"), ContainsRegex("Output +100.0 tokens/s"),
            HasSubstr("p50 100.00  p90 180.00  p99 198.00  max 200.00"),
            HasSubstr("Inter-token, ms  none")));
  EXPECT_THAT(BenchAsJson({}, result),
              AllOf(HasSubstr(R"("generated_tokens_per_second": 100.000)"),
                    HasSubstr(R"("first_token_ms": {"p50": 100.000, "p90": 180.000,)"),
                    HasSubstr(R"("inter_token_ms": null)")));
}

}  // namespace
}  // namespace nibble::test
