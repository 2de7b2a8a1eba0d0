// The load generator of `nibble bench`.
#pragma once

#include <cstdint>
#include <optional>
#include <string>
#include <vector>

#include "client/client.h"

namespace nibble {

// In a round every caller sends one new random prompt, all at the same moment, and reads the
// answer to its end. With several turns, each caller then goes on at its own pace.
struct BenchLoad {
  int callers = 1;
  int prompt_tokens = 512;
  int output_tokens = 256;
  // Every prompt of a round begins with the same tokens, which an untimed call has sent before.
  int shared_tokens = 0;
  // A later turn's prompt is the last prompt, its answer and `prompt_tokens` new tokens.
  int turns = 1;
  double min_seconds = 0;  // Rounds repeat until they add up to this. There is always one.
  bool unary = false;      // Calls Generate, which shows no token's time.
  float temperature = 0, top_p = 1, repetition_penalty = 1;
  // If not 0, one more caller sends a prompt of this length once all the others are generating. The
  // round ends with its first token, and until then the others must not run out of output_tokens.
  int long_prompt_tokens = 0;
  std::vector<std::string> models;  // Callers take them in turn.
};

// The arrival times of tokens, over any number of streams.
class TokenTimes {
 public:
  struct Delta {
    double seconds;  // Since the request was sent.
    int tokens;
  };

  // Tokens that arrive together share the wait since the delta before. Those that come with the
  // first token have no wait of their own to measure.
  void AddStream(const std::vector<Delta>& deltas);

  const std::vector<double>& first_token_seconds() const { return first_token_seconds_; }
  const std::vector<double>& inter_token_seconds() const { return inter_token_seconds_; }

 private:
  std::vector<double> first_token_seconds_;
  std::vector<double> inter_token_seconds_;
};

// The worst over all rounds.
struct LongPromptResult {
  double first_token_seconds = 0;
  double longest_wait_seconds = 0;  // Of any other caller, from one delta to the next.
};

struct BenchResult {
  int rounds = 0;
  double seconds = 0;  // From each round's start to the end of its last stream, summed.
  int64_t prompt_tokens = 0;
  int64_t cached_tokens = 0;
  int64_t generated_tokens = 0;
  double first_token_seconds = 0, total_seconds = 0;  // The sums of the answers' `timings`.
  TokenTimes times;
  std::optional<LongPromptResult> long_prompt;  // Its tokens count in none of the above.
};

// Fails if any call fails or ends short: figures from part of a load would mislead.
absl::StatusOr<BenchResult> RunBench(const std::string& address, const ConnectOptions& connection,
                                     const BenchLoad& load, const CallOptions& options);

std::string BenchAsText(const BenchLoad& load, const BenchResult& result);
std::string BenchAsJson(const BenchLoad& load, const BenchResult& result);

}  // namespace nibble
