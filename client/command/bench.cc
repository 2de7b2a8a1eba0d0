#include "client/command/bench.h"

#include <algorithm>
#include <chrono>
#include <latch>
#include <random>
#include <thread>
#include <utility>

#include "absl/strings/str_format.h"
#include "absl/strings/str_join.h"
#include "base/status.h"

namespace nibble {
namespace {

using Clock = std::chrono::steady_clock;

// Beyond this, callers share connections, which keeps both ends under the usual 1,024 open files.
constexpr int kMaxConnections = 256;

double SecondsBetween(Clock::time_point start, Clock::time_point end) {
  return std::chrono::duration<double>(end - start).count();
}

// One caller's part in a round.
struct Stream {
  v1::GenerateRequest request;
  absl::Status status;
  v1::Usage usage;
  std::vector<TokenTimes::Delta> deltas;
  Clock::time_point end;
};

v1::GenerateRequest RandomRequest(const BenchLoad& load, int vocabulary_size,
                                  std::mt19937_64& random) {
  v1::GenerateRequest request;
  std::uniform_int_distribution<int> token(0, vocabulary_size - 1);
  for (int i = 0; i < load.prompt_tokens; ++i) request.add_token_ids(token(random));
  request.set_temperature(0);
  request.set_ignore_eos(true);
  request.set_max_tokens(load.output_tokens);
  return request;
}

void Read(const Client& client, const CallOptions& options, Stream& stream) {
  int tokens = 0;
  const Clock::time_point start = Clock::now();
  const auto on_delta = [&](const v1::GenerateResponse& delta) {
    stream.deltas.push_back({SecondsBetween(start, Clock::now()), delta.token_ids_size()});
    tokens += delta.token_ids_size();
    if (delta.has_usage()) stream.usage = delta.usage();
    return true;
  };
  stream.status = client.GenerateStream(stream.request, on_delta, options);
  stream.end = Clock::now();
  if (stream.status.ok() && tokens != stream.request.max_tokens()) {
    stream.status = absl::DataLossError(
        absl::StrCat("the answer has ", tokens, " tokens, not ", stream.request.max_tokens()));
  }
}

// Returns the seconds from the common start to the end of the last stream.
double RunRound(const std::vector<Client>& clients, const CallOptions& options,
                std::vector<Stream>& streams) {
  std::latch ready(std::ssize(streams));
  std::latch go(1);
  std::vector<std::thread> callers;
  for (size_t i = 0; i < streams.size(); ++i) {
    callers.emplace_back([&, i] {
      ready.count_down();
      go.wait();
      Read(clients[i % clients.size()], options, streams[i]);
    });
  }
  ready.wait();
  const Clock::time_point start = Clock::now();
  go.count_down();
  for (std::thread& caller : callers) caller.join();
  return SecondsBetween(start, std::ranges::max_element(streams, {}, &Stream::end)->end);
}

// Named percentiles in milliseconds, by nearest rank. None if there are no samples.
std::vector<std::pair<std::string, double>> PercentilesMs(std::vector<double> seconds) {
  std::vector<std::pair<std::string, double>> percentiles;
  if (seconds.empty()) return percentiles;
  std::ranges::sort(seconds);
  for (const size_t percent : {50, 90, 99, 100}) {
    const size_t rank = (seconds.size() * percent + 99) / 100;
    percentiles.emplace_back(percent == 100 ? "max" : absl::StrCat("p", percent),
                             seconds[rank - 1] * 1e3);
  }
  return percentiles;
}

std::string PercentilesAsText(const std::vector<double>& seconds) {
  if (seconds.empty()) return "none";
  return absl::StrJoin(PercentilesMs(seconds), "  ", [](std::string* text, const auto& entry) {
    absl::StrAppendFormat(text, "%s %.2f", entry.first, entry.second);
  });
}

std::string PercentilesAsJson(const std::vector<double>& seconds) {
  if (seconds.empty()) return "null";
  const auto member = [](std::string* text, const auto& entry) {
    absl::StrAppendFormat(text, "\"%s\": %.3f", entry.first, entry.second);
  };
  return absl::StrCat("{", absl::StrJoin(PercentilesMs(seconds), ", ", member), "}");
}

}  // namespace

void TokenTimes::AddStream(const std::vector<Delta>& deltas) {
  const Delta* previous = nullptr;
  for (const Delta& delta : deltas) {
    if (delta.tokens == 0) continue;
    if (previous == nullptr) {
      first_token_seconds_.push_back(delta.seconds);
    } else {
      inter_token_seconds_.insert(inter_token_seconds_.end(), delta.tokens,
                                  (delta.seconds - previous->seconds) / delta.tokens);
    }
    previous = &delta;
  }
}

absl::StatusOr<BenchResult> RunBench(const std::string& address, const BenchLoad& load,
                                     const CallOptions& options) {
  std::vector<Client> clients;
  v1::ModelInfo model;
  for (int i = 0; i < std::min(load.callers, kMaxConnections); ++i) {
    // This call also opens the connection, before anything is timed.
    ASSIGN_OR_RETURN(model, clients.emplace_back(address).GetModelInfo(options));
  }
  if (int64_t{load.prompt_tokens} + load.output_tokens > model.max_context()) {
    return Invalid("--prompt-tokens ", load.prompt_tokens, " and --output-tokens ",
                   load.output_tokens, " do not fit the server's context of ", model.max_context());
  }

  // Seeded anew in each run, or a second run would find the first one's prompts in the cache.
  std::mt19937_64 random(std::random_device{}());
  BenchResult result;
  do {
    std::vector<Stream> streams(load.callers);
    for (Stream& stream : streams) {
      stream.request = RandomRequest(load, model.vocabulary_size(), random);
    }
    result.seconds += RunRound(clients, options, streams);
    ++result.rounds;
    for (const Stream& stream : streams) {
      RETURN_IF_ERROR(stream.status);
      result.prompt_tokens += stream.usage.prompt_tokens();
      result.cached_tokens += stream.usage.cached_tokens();
      result.generated_tokens += stream.usage.generated_tokens();
      result.times.AddStream(stream.deltas);
    }
  } while (result.seconds < load.min_seconds);
  return result;
}

std::string BenchAsText(const BenchLoad& load, const BenchResult& result) {
  return absl::StrFormat(
      "Load             callers %d, prompt tokens %d, output tokens %d\n"
      "Time             %.3f s, rounds %d\n"
      "Prompt           %.1f tokens/s (%d tokens, %d cached)\n"
      "Output           %.1f tokens/s (%d tokens)\n"
      "First token, ms  %s\n"
      "Inter-token, ms  %s\n",
      load.callers, load.prompt_tokens, load.output_tokens, result.seconds, result.rounds,
      result.prompt_tokens / result.seconds, result.prompt_tokens, result.cached_tokens,
      result.generated_tokens / result.seconds, result.generated_tokens,
      PercentilesAsText(result.times.first_token_seconds()),
      PercentilesAsText(result.times.inter_token_seconds()));
}

std::string BenchAsJson(const BenchLoad& load, const BenchResult& result) {
  return absl::StrFormat(
      R"({
  "load": {"callers": %d, "prompt_tokens": %d, "output_tokens": %d},
  "rounds": %d,
  "seconds": %.6f,
  "prompt_tokens": %d,
  "cached_tokens": %d,
  "generated_tokens": %d,
  "prompt_tokens_per_second": %.3f,
  "generated_tokens_per_second": %.3f,
  "first_token_ms": %s,
  "inter_token_ms": %s
}
)",
      load.callers, load.prompt_tokens, load.output_tokens, result.rounds, result.seconds,
      result.prompt_tokens, result.cached_tokens, result.generated_tokens,
      result.prompt_tokens / result.seconds, result.generated_tokens / result.seconds,
      PercentilesAsJson(result.times.first_token_seconds()),
      PercentilesAsJson(result.times.inter_token_seconds()));
}

}  // namespace nibble
