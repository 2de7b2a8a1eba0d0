// Careless callers without any transport, so that ThreadSanitizer can watch all of it.
#include <spdlog/spdlog.h>

#include <atomic>
#include <condition_variable>
#include <mutex>
#include <random>
#include <thread>
#include <vector>

#include "server/generation/generator.h"
#include "tests/server/engine/fake_backend.h"
#include "tests/support/status.h"

namespace nibble::test {
namespace {

constexpr int kCalls = 10'000, kCallers = 16;

class Bell {
 public:
  void Ring() {
    const std::lock_guard lock(mutex_);
    rung_ = true;
    changed_.notify_one();
  }
  void Await() {
    std::unique_lock lock(mutex_);
    changed_.wait(lock, [this] { return std::exchange(rung_, false); });
  }

 private:
  std::mutex mutex_;
  std::condition_variable changed_;
  bool rung_ = false;
};

// Returns whether it got the whole answer.
bool Call(Generator& generator, int number) {
  enum Kind { kReads, kLeaves, kRacesADeadline, kStalls };
  std::minstd_rand dice(number + 1);
  dice.discard(3);
  const Kind kind = dice() % 16 == 0 ? kStalls : static_cast<Kind>(dice() % kStalls);
  GenerationRequest request{.token_ids = std::vector<TokenId>(1 + dice() % 40, dice() % 4),
                            .n = dice() % 8 == 0 ? 2 : 1,
                            .max_tokens = 1 + dice() % 8,
                            .ignore_eos = true};
  const size_t wanted = request.n * *request.max_tokens;
  int open_choices = request.n;
  const auto bell = std::make_shared<Bell>();
  const std::shared_ptr<Generation> generation =
      generator.Start(std::move(request), 100, [bell] { bell->Ring(); }).value();
  const auto leave = [&] { generation->End(absl::CancelledError("left")).IgnoreError(); };
  std::jthread deadline;
  if (kind == kRacesADeadline) deadline = std::jthread(leave);

  size_t tokens = 0;
  for (const size_t enough = kind == kLeaves ? dice() % wanted : wanted + 1; tokens < enough;) {
    const std::optional<Delta> delta =
        kind == kStalls && tokens > 0 ? std::nullopt : generation->Take();
    if (!delta && generation->result()) return false;
    if (!delta) {
      bell->Await();
      continue;
    }
    tokens += delta->token_ids.size();
    if (delta->completion && --open_choices == 0) {
      EXPECT_EQ(tokens, wanted);
      return generation->End(absl::OkStatus()).ok();
    }
  }
  leave();
  return false;
}

double Value(const Metrics& metrics, const std::string& series) {
  const std::string text = metrics.Serialize();
  return std::stod(text.substr(text.find('}', text.find("\n" + series)) + 1));
}

TEST(Churn, EachCallEndsOnceAndEveryPageReturns) {
  spdlog::set_level(spdlog::level::off);
  Metrics metrics("m", "0", /*for_vllm=*/false);
  const OverloadLimits limits{.max_backlog_bytes = 64,
                              .stall_timeout = std::chrono::milliseconds(20)};
  Generator generator({.limits = limits}, metrics, [](const absl::Status&) { ADD_FAILURE(); });
  Capacity capacity = FakeBackend::kDefaultCapacity;
  capacity.pages = 16;
  generator.Serve({.names = {"m"}, .backend = std::make_unique<FakeBackend>(capacity)});

  std::atomic<int> next = 0, whole = 0;
  std::vector<std::jthread> callers(kCallers);
  for (std::jthread& caller : callers) {
    caller = std::jthread([&] {
      for (int number = next++; number < kCalls; number = next++) whole += Call(generator, number);
    });
  }
  callers.clear();

  const std::string requests = R"(nibble_requests_total{model_name="m",outcome=")";
  EXPECT_GT(whole, kCalls / 10);
  EXPECT_EQ(Value(metrics, requests + "ok"), whole);
  EXPECT_EQ(Value(metrics, requests + "cancelled"), kCalls - whole);
  ASSERT_TRUE(generator.Drain(std::chrono::minutes(1)));
  for (const char* gauge : {"requests_running", "requests_waiting", "kv_cache_usage_ratio"}) {
    const std::string series = std::string("nibble_") + gauge;
    for (int tries = 0; tries < 6000 && Value(metrics, series) > 0; ++tries) {
      std::this_thread::sleep_for(std::chrono::milliseconds(10));
    }
    EXPECT_EQ(Value(metrics, series), 0) << gauge;
  }
}

}  // namespace
}  // namespace nibble::test
