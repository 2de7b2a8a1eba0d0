#include "base/thread_pool.h"

#include <chrono>
#include <ctime>
#include <latch>

#include "tests/support/status.h"

namespace nibble::test {
namespace {

using namespace std::chrono_literals;

TEST(ThreadPoolTest, RunsEachIndexOnceWithOneTaskOnEachThreadAtATime) {
  for (const int threads : {1, 2, 7}) {
    ASSERT_OK_AND_ASSIGN(const auto pool, ThreadPool::Create(threads));
    std::vector<std::atomic<bool>> busy(threads);
    for (int count = 0; count < 500; ++count) {
      std::vector<int> visits(count);
      pool->Run(count, [&](int64_t index, int thread) {
        EXPECT_FALSE(busy.at(thread).exchange(true));
        ++visits.at(index);
        busy[thread] = false;
      });
      ASSERT_EQ(visits, std::vector<int>(count, 1));
    }
  }
}

TEST(ThreadPoolTest, WakesEveryThreadAndWaitsForTheSlowest) {
  ASSERT_OK_AND_ASSIGN(const auto pool, ThreadPool::Create(4));
  for (int round = 0; round < 5; ++round) {
    std::this_thread::sleep_for(5ms);
    std::latch all_running(4);
    std::atomic<int> done = 0;
    pool->Run(4, [&](int64_t, int thread) {
      all_running.arrive_and_wait();
      if (thread != 0) std::this_thread::sleep_for(5ms);
      ++done;
    });
    EXPECT_EQ(done, 4);
  }
}

TEST(ThreadPoolTest, IdleThreadsSleep) {
  ASSERT_OK_AND_ASSIGN(const auto pool, ThreadPool::Create(4));
  pool->Run(100, [](int64_t, int) {});
  const std::clock_t before = std::clock();
  std::this_thread::sleep_for(400ms);
  EXPECT_LT(std::clock() - before, CLOCKS_PER_SEC / 10);  // Processor time, whatever the load.
}

TEST(ThreadPoolTest, RefusesAnAbsurdThreadCount) {
  for (const int threads : {-1, 0, 1'000'000}) {
    EXPECT_THAT(ThreadPool::Create(threads).status(), FailsWith("--threads must be from 1"));
  }
}

}  // namespace
}  // namespace nibble::test
