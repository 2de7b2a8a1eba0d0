#include "server/generation/adapter_places.h"

#include <array>
#include <atomic>
#include <future>
#include <random>
#include <thread>

#include "tests/support/status.h"

namespace nibble::test {
namespace {

using testing::ElementsAre;
using testing::HasSubstr;
using testing::Not;

// A request for an adapter. Its name is the version's first letter, and "!" is a broken one.
class User {
 public:
  User(AdapterPlaces& places, const std::string& version) : claim_(places) {
    const ServedModel adapter{.names = {version.substr(0, 1)}, .adapter_version = version};
    claim_.Ask(
        std::make_shared<const ServedModel>(adapter),
        [promise = promise_](const absl::StatusOr<int>& place) { promise->set_value(place); });
  }

  bool waits() const {
    return place_.wait_for(std::chrono::seconds(0)) != std::future_status::ready;
  }
  absl::StatusOr<int> Await() const {
    if (place_.wait_for(std::chrono::minutes(1)) == std::future_status::ready) return place_.get();
    return absl::DeadlineExceededError("no answer");
  }

 private:
  using Promise = std::promise<absl::StatusOr<int>>;

  const std::shared_ptr<Promise> promise_ = std::make_shared<Promise>();
  const std::shared_future<absl::StatusOr<int>> place_ = promise_->get_future();
  AdapterPlaces::Claim claim_;
};

class Places : public testing::Test {
 protected:
  absl::StatusOr<int> Use(const std::string& version) { return User(places_, version).Await(); }

  std::array<std::string, 2> Held() {
    const std::lock_guard lock(mutex_);
    return held_;
  }

  static absl::StatusOr<PackedAdapter> Read(const ServedModel& adapter) {
    if (adapter.adapter_version == "!") return absl::FailedPreconditionError("broken");
    return PackedAdapter{.factors = {{adapter.adapter_version, {}}}};
  }

  absl::Status Upload(int place, const PackedAdapter& weights) {
    const std::lock_guard lock(mutex_);
    held_.at(place) = weights.factors.begin()->first;
    ++uploads_;
    return absl::OkStatus();
  }

  std::mutex mutex_;
  std::array<std::string, 2> held_;
  std::atomic<int> uploads_ = 0;
  std::function<void(std::function<void()>)> after_steps_ = [](const auto& done) { done(); };
  Metrics metrics_{"model", "1", /*for_vllm=*/false};
  AdapterPlaces places_{2,
                        {.read = Read,
                         .after_steps = [this](const auto& done) { after_steps_(done); },
                         .upload = std::bind_front(&Places::Upload, this)},
                        metrics_};
};

TEST_F(Places, EvictsTheLeastRecentlyUsed) {
  for (const char* name : {"a", "b", "a", "c"}) ASSERT_OK(Use(name));
  EXPECT_THAT(Held(), ElementsAre("a", "c"));
  EXPECT_EQ(uploads_, 3);
}

TEST_F(Places, NeverEvictsOneInUse) {
  const User oldest(places_, "a");
  ASSERT_OK(oldest.Await());
  for (const char* name : {"b", "c", "d"}) EXPECT_EQ(Use(name).value(), 1);
  EXPECT_THAT(Held(), ElementsAre("a", "d"));
}

TEST_F(Places, ANewVersionReplacesAnIdleOldOne) {
  for (const char* version : {"b", "a1", "a2"}) ASSERT_OK(Use(version));
  EXPECT_THAT(Held(), ElementsAre("b", "a2"));
}

TEST_F(Places, ABrokenAdapterEvictsNone) {
  for (const char* name : {"a", "b"}) ASSERT_OK(Use(name));
  EXPECT_THAT(Use("!"), FailsWith("broken"));
  EXPECT_THAT(Held(), ElementsAre("a", "b"));
}

TEST_F(Places, AnUploadWaitsForTheStepsUnderWay) {
  std::promise<std::function<void()>> asked;
  after_steps_ = [&](const auto& done) { asked.set_value(done); };
  for (const char* name : {"a", "b"}) ASSERT_OK(Use(name));
  const User user(places_, "c");
  const std::function<void()> end_steps = asked.get_future().get();
  EXPECT_THAT(Held(), ElementsAre("a", "b"));
  end_steps();
  EXPECT_EQ(user.Await().value(), 0);
}

TEST_F(Places, SteadyTrafficDoesNotKeepAnAdapterOut) {
  std::array<std::unique_ptr<User>, 2> users;
  const std::array<std::string, 2> names{"a", "b"};
  for (const int place : {0, 1}) {
    users[place] = std::make_unique<User>(places_, names[place]);
    ASSERT_EQ(users[place]->Await().value(), place);
  }
  auto newcomer = std::make_unique<User>(places_, "c");
  // Each adapter's requests overlap, so neither place is ever idle unless it is drained.
  int place = 0;
  std::unique_ptr<User> next;
  while (!(next = std::make_unique<User>(places_, names[place]))->waits()) {
    users[place] = std::move(next);
    place = 1 - place;
    std::this_thread::yield();
  }
  EXPECT_THAT(metrics_.Serialize(), HasSubstr("nibble_requests_waiting{model_name=\"model\"} 2\n"));
  users[place].reset();
  EXPECT_EQ(newcomer->Await().value(), place);
  EXPECT_TRUE(next->waits());
  newcomer.reset();
  EXPECT_EQ(next->Await().value(), place);
}

TEST_F(Places, OneLongRequestDoesNotKeepAnAdapterOut) {
  const User lasting(places_, "a");
  auto user = std::make_unique<User>(places_, "b");
  ASSERT_OK(user->Await());
  const User newcomer(places_, "c");
  for (std::unique_ptr<User> next; !(next = std::make_unique<User>(places_, "b"))->waits();) {
    user = std::move(next);
    std::this_thread::sleep_for(std::chrono::milliseconds(10));
  }
  user.reset();
  EXPECT_EQ(newcomer.Await().value(), 1);
}

TEST_F(Places, ARequestThatLeavesTheLineHoldsUpNoOther) {
  const User first(places_, "a"), second(places_, "b");
  ASSERT_OK(second.Await());
  auto leaver = std::make_unique<User>(places_, "c");
  const User broken(places_, "!");
  leaver.reset();
  EXPECT_THAT(broken.Await(), FailsWith("broken"));
  EXPECT_OK(Use("a"));
  EXPECT_EQ(uploads_, 2);
}

TEST_F(Places, EachOfManyThreadsFindsItsAdapterInItsPlace) {
  std::vector<std::jthread> threads;
  threads.reserve(6);
  for (int seed = 0; seed < 6; ++seed) {
    threads.emplace_back([this, seed] {
      std::mt19937 random(seed);
      for (int turn = 0; turn < 300; ++turn) {
        const std::string name(1, static_cast<char>('a' + random() % 5));
        const User user(places_, name);
        if (random() % 4 == 0) continue;  // It gives up.
        ASSERT_OK_AND_ASSIGN(const int place, user.Await());
        std::this_thread::yield();
        ASSERT_EQ(Held().at(place), name);
      }
    });
  }
}

TEST(AdapterMetrics, ForgetsTheLongestIdleAdapterPastItsLimit) {
  Metrics metrics("model", "1", /*for_vllm=*/false);
  metrics.adapters().SetCapacity(1);
  const AdapterMetrics::Request request(metrics.adapters().Of("busy"));
  for (size_t i = 0; i < AdapterMetrics::kMaxAdapters; ++i)
    metrics.adapters().Of(std::to_string(i));
  const std::string text = metrics.Serialize();
  EXPECT_THAT(text, HasSubstr("adapter=\"busy\""));
  EXPECT_THAT(text, Not(HasSubstr("adapter=\"0\"")));
  EXPECT_THAT(text, HasSubstr("adapter=\"1\""));
}

}  // namespace
}  // namespace nibble::test
