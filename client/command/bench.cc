#include "client/command/bench.h"

#include <algorithm>
#include <atomic>
#include <chrono>
#include <latch>
#include <random>
#include <span>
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
// Once every caller has so many tokens, no step holds any of their prompts.
constexpr int kSettledTokens = 4;

double SecondsBetween(Clock::time_point start, Clock::time_point end) {
  return std::chrono::duration<double>(end - start).count();
}

// One turn of one caller.
struct Stream {
  v1::GenerateRequest request;
  absl::Status status;
  std::vector<int32_t> answer;
  int cached_tokens = 0;
  v1::Timings timings;
  std::vector<TokenTimes::Delta> deltas;
  Clock::time_point start, end;

  // Of those that ended after `since`.
  double LongestWait(Clock::time_point since) const {
    double longest = 0;
    for (size_t i = 1; i < deltas.size(); ++i) {
      if (deltas[i].seconds < SecondsBetween(start, since)) continue;
      longest = std::max(longest, deltas[i].seconds - deltas[i - 1].seconds);
    }
    return longest;
  }
};

v1::GenerateRequest RandomRequest(const BenchLoad& load, int vocabulary_size,
                                  std::mt19937_64& random) {
  v1::GenerateRequest request;
  std::uniform_int_distribution<int> token(0, vocabulary_size - 1);
  for (int i = 0; i < load.prompt_tokens; ++i) request.add_token_ids(token(random));
  request.set_temperature(load.temperature);
  request.set_top_p(load.top_p);
  request.set_repetition_penalty(load.repetition_penalty);
  request.set_ignore_eos(true);
  request.set_max_tokens(load.output_tokens);
  return request;
}

class Round {
 public:
  Round(const BenchLoad& load, const CallOptions& options, int vocabulary_size,
        std::mt19937_64& random)
      : load_(load),
        options_(options),
        streams_(static_cast<size_t>(load.callers) * load.turns),
        settled_(std::ssize(streams_)) {
    for (Stream& stream : streams_) stream.request = RandomRequest(load, vocabulary_size, random);
    for (size_t i = 0; i < streams_.size() && !load.models.empty(); ++i) {
      streams_[i].request.set_model(load.models[i / load.turns % load.models.size()]);
    }
    long_prompt_ = RandomRequest({.prompt_tokens = load.long_prompt_tokens, .output_tokens = 1},
                                 vocabulary_size, random);
    shared_ = RandomRequest({.prompt_tokens = load.shared_tokens, .output_tokens = 1},
                            vocabulary_size, random);
  }

  absl::Status Run(const std::vector<Client>& clients, BenchResult& result) {
    if (load_.shared_tokens > 0) RETURN_IF_ERROR(SendSharedTokens(clients[0]));
    std::latch ready(load_.callers);
    std::latch go(1);
    std::vector<std::thread> callers;
    for (size_t i = 0; std::cmp_less(i, load_.callers); ++i) {
      callers.emplace_back([&, i] {
        ready.count_down();
        go.wait();
        TakeTurns(clients[i % clients.size()],
                  std::span(streams_).subspan(i * load_.turns, load_.turns));
      });
    }
    ready.wait();
    const Clock::time_point start = Clock::now();
    go.count_down();
    const absl::Status status =
        load_.long_prompt_tokens > 0 ? SendLongPrompt(clients[0]) : absl::OkStatus();
    for (std::thread& caller : callers) caller.join();
    RETURN_IF_ERROR(status);

    ++result.rounds;
    result.seconds +=
        SecondsBetween(start, std::ranges::max_element(streams_, {}, &Stream::end)->end);
    for (const Stream& stream : streams_) RETURN_IF_ERROR(Count(stream, result));
    return absl::OkStatus();
  }

 private:
  // Each adapter has its own entries in the prefix cache.
  absl::Status SendSharedTokens(const Client& client) {
    for (const std::string& model :
         load_.models.empty() ? std::vector{std::string()} : load_.models) {
      shared_.set_model(model);
      RETURN_IF_ERROR(client.Generate(shared_, options_).status());
    }
    return absl::OkStatus();
  }

  void TakeTurns(const Client& client, std::span<Stream> turns) {
    auto history = shared_.token_ids();
    for (Stream& stream : turns) {
      history.MergeFrom(stream.request.token_ids());
      *stream.request.mutable_token_ids() = history;
      Call(client, stream);
      if (!stream.status.ok()) return;
      history.Add(stream.answer.begin(), stream.answer.end());
    }
  }

  void Call(const Client& client, Stream& stream) {
    const auto settled = [&] { return std::ssize(stream.answer) >= kSettledTokens; };
    const auto take = [&](const v1::GenerateResponse& response) {
      const bool was_settled = settled();
      stream.answer.insert(stream.answer.end(), response.token_ids().begin(),
                           response.token_ids().end());
      if (response.has_timings()) stream.timings = response.timings();
      stream.cached_tokens += response.usage().cached_tokens();
      if (!was_settled && settled()) settled_.count_down();
    };
    const auto on_delta = [&](const v1::GenerateResponse& delta) {
      stream.deltas.push_back({SecondsBetween(stream.start, Clock::now()), delta.token_ids_size()});
      take(delta);
      return !over_;
    };
    stream.start = Clock::now();
    if (load_.unary) {
      const absl::StatusOr<v1::GenerateResponse> answer = client.Generate(stream.request, options_);
      stream.status = answer.status();
      if (answer.ok()) take(*answer);
    } else {
      stream.status = client.GenerateStream(stream.request, on_delta, options_);
    }
    stream.end = Clock::now();
    if (!settled()) settled_.count_down();
  }

  absl::Status SendLongPrompt(const Client& client) {
    settled_.wait();
    long_start_ = Clock::now();
    const absl::Status status = client.Generate(long_prompt_, options_).status();
    long_end_ = Clock::now();
    over_ = true;
    return status;
  }

  absl::Status Count(const Stream& stream, BenchResult& result) const {
    if (over_) {
      if (stream.status.ok()) {
        return Invalid("an answer ended before the long prompt was read; raise --output-tokens");
      }
      if (!absl::IsCancelled(stream.status)) return stream.status;
      if (!result.long_prompt) result.long_prompt.emplace();
      auto& [first_token, wait] = *result.long_prompt;
      first_token = std::max(first_token, SecondsBetween(long_start_, long_end_));
      wait = std::max(wait, stream.LongestWait(long_start_));
    } else {
      RETURN_IF_ERROR(stream.status);
      if (std::ssize(stream.answer) != load_.output_tokens) {
        return absl::DataLossError(absl::StrCat("the answer has ", stream.answer.size(),
                                                " tokens, not ", load_.output_tokens));
      }
    }
    result.prompt_tokens += stream.request.token_ids_size();
    result.cached_tokens += stream.cached_tokens;
    result.generated_tokens += std::ssize(stream.answer);
    result.first_token_seconds += stream.timings.first_token_seconds();
    result.total_seconds += stream.timings.total_seconds();
    result.times.AddStream(stream.deltas);
    return absl::OkStatus();
  }

  const BenchLoad& load_;
  const CallOptions& options_;
  std::vector<Stream> streams_;  // By caller, and then by turn.
  std::latch settled_;           // Each stream counts down once: at kSettledTokens, or at its end.
  v1::GenerateRequest shared_, long_prompt_;
  Clock::time_point long_start_, long_end_;
  std::atomic<bool> over_ = false;  // The long prompt has its answer.
};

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

std::string LongPromptAsJson(const std::optional<LongPromptResult>& result) {
  if (!result) return "null";
  return absl::StrFormat(R"({"first_token_ms": %.3f, "longest_wait_ms": %.3f})",
                         result->first_token_seconds * 1e3, result->longest_wait_seconds * 1e3);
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

absl::StatusOr<BenchResult> RunBench(const std::string& address, const ConnectOptions& connection,
                                     const BenchLoad& load, const CallOptions& options) {
  std::vector<Client> clients;
  v1::ModelInfo model;
  for (int i = 0; i < std::min(load.callers, kMaxConnections); ++i) {
    // This call also opens the connection, before anything is timed.
    ASSIGN_OR_RETURN(model, clients.emplace_back(address, connection).GetModelInfo(options));
  }
  const int64_t turn_tokens = int64_t{load.prompt_tokens} + load.output_tokens;
  if (turn_tokens > model.max_context()) {
    return Invalid("--prompt-tokens ", load.prompt_tokens, " and --output-tokens ",
                   load.output_tokens, " do not fit the server's context of ", model.max_context());
  }
  if (const int64_t last = load.shared_tokens + load.turns * turn_tokens;
      last > model.max_context()) {
    return Invalid("with --shared-tokens and --turns, the last turn has ", last,
                   " tokens, which do not fit the server's context of ", model.max_context());
  }

  // Seeded anew in each run, or a second run would find the first one's prompts in the cache.
  std::mt19937_64 random(std::random_device{}());
  BenchResult result;
  do {
    RETURN_IF_ERROR(Round(load, options, model.vocabulary_size(), random).Run(clients, result));
  } while (result.seconds < load.min_seconds);
  return result;
}

std::string BenchAsText(const BenchLoad& load, const BenchResult& result) {
  const std::string history =
      load.turns == 1 && load.shared_tokens == 0
          ? ""
          : absl::StrFormat(", turns %d, shared tokens %d", load.turns, load.shared_tokens);
  std::string text = absl::StrFormat(
      "Load             callers %d, prompt tokens %d, output tokens %d%s\n"
      "Time             %.3f s, rounds %d\n"
      "Prompt           %.1f tokens/s (%d tokens, %d cached)\n"
      "Output           %.1f tokens/s (%d tokens)\n"
      "First token, ms  %s\n"
      "Inter-token, ms  %s\n",
      load.callers, load.prompt_tokens, load.output_tokens, history, result.seconds, result.rounds,
      result.prompt_tokens / result.seconds, result.prompt_tokens, result.cached_tokens,
      result.generated_tokens / result.seconds, result.generated_tokens,
      PercentilesAsText(result.times.first_token_seconds()),
      PercentilesAsText(result.times.inter_token_seconds()));
  if (result.long_prompt) {
    absl::StrAppendFormat(
        &text, "Long prompt      read in %.3f s; longest wait of others %.2f ms\n",
        result.long_prompt->first_token_seconds, result.long_prompt->longest_wait_seconds * 1e3);
  }
  return text;
}

std::string BenchAsJson(const BenchLoad& load, const BenchResult& result) {
  return absl::StrFormat(
      R"({
  "load": {"callers": %d, "prompt_tokens": %d, "output_tokens": %d,
           "turns": %d, "shared_tokens": %d},
  "rounds": %d,
  "seconds": %.6f,
  "prompt_tokens": %d,
  "cached_tokens": %d,
  "generated_tokens": %d,
  "prompt_tokens_per_second": %.3f,
  "generated_tokens_per_second": %.3f,
  "summed_timings": {"first_token_seconds": %.6f, "total_seconds": %.6f},
  "first_token_ms": %s,
  "inter_token_ms": %s,
  "long_prompt": %s
}
)",
      load.callers, load.prompt_tokens, load.output_tokens, load.turns, load.shared_tokens,
      result.rounds, result.seconds, result.prompt_tokens, result.cached_tokens,
      result.generated_tokens, result.prompt_tokens / result.seconds,
      result.generated_tokens / result.seconds, result.first_token_seconds, result.total_seconds,
      PercentilesAsJson(result.times.first_token_seconds()),
      PercentilesAsJson(result.times.inter_token_seconds()), LongPromptAsJson(result.long_prompt));
}

}  // namespace nibble
