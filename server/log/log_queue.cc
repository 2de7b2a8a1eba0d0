#include "server/log/log_queue.h"

#include <spdlog/async.h>
#include <spdlog/sinks/stdout_color_sinks.h>
#include <spdlog/spdlog.h>

#include <atomic>
#include <chrono>
#include <condition_variable>
#include <cstdio>
#include <memory>
#include <mutex>
#include <string>
#include <utility>

namespace nibble {
namespace {

constexpr size_t kQueueLines = 8192;
constexpr std::chrono::seconds kFlushTimeout(1);

// Writes lines to standard error on the queue's thread, and reports gaps in the log itself.
class StderrSink final : public spdlog::sinks::sink {
 public:
  const std::shared_ptr<spdlog::logger>& logger() const { return logger_; }

  int64_t dropped() const { return static_cast<int64_t>(queue_->overrun_counter()) + failed_; }

  bool AwaitFlush() {
    std::unique_lock lock(mutex_);
    is_flushed_ = false;
    logger_->flush();  // This only queues a marker behind the lines.
    return flushed_.wait_for(lock, kFlushTimeout, [this] { return is_flushed_; });
  }

  void log(const spdlog::details::log_msg& message) override {
    if (const int64_t total = dropped(); total > reported_) {
      const std::string notice = "Dropped " + std::to_string(total - reported_) +
                                 " log lines, which standard error did not take";
      if (Write({message.time, {}, message.logger_name, spdlog::level::warn, notice})) {
        reported_ = total;
      }
    }
    if (!Write(message)) ++failed_;
  }

  void flush() override {
    const std::lock_guard lock(mutex_);
    is_flushed_ = true;
    flushed_.notify_all();
  }

  void set_pattern(const std::string& pattern) override { console_.set_pattern(pattern); }
  void set_formatter(std::unique_ptr<spdlog::formatter> formatter) override {
    console_.set_formatter(std::move(formatter));
  }

 private:
  bool Write(const spdlog::details::log_msg& message) {
    std::clearerr(stderr);
    console_.log(message);
    return std::ferror(stderr) == 0;
  }

  spdlog::sinks::stderr_color_sink_mt console_;
  std::atomic<int64_t> failed_ = 0;
  int64_t reported_ = 0;

  std::mutex mutex_;
  std::condition_variable flushed_;
  bool is_flushed_ = false;

  const std::shared_ptr<spdlog::details::thread_pool> queue_ =
      std::make_shared<spdlog::details::thread_pool>(kQueueLines, /*threads_n=*/1);
  const std::shared_ptr<spdlog::logger> logger_ = std::make_shared<spdlog::async_logger>(
      "nibble", spdlog::sink_ptr(this), queue_, spdlog::async_overflow_policy::overrun_oldest);
};

// The sink and its logger own each other, so neither is ever destroyed. Destroying them would join
// a thread that may be blocked in a write.
StderrSink* stderr_sink = nullptr;

}  // namespace

void StartLogQueue() {
  stderr_sink = new StderrSink;
  spdlog::set_default_logger(stderr_sink->logger());
}

bool FlushLog() { return stderr_sink == nullptr || stderr_sink->AwaitFlush(); }

int64_t DroppedLogLines() { return stderr_sink == nullptr ? 0 : stderr_sink->dropped(); }

}  // namespace nibble
