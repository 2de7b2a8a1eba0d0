#pragma once

#include <atomic>
#include <cstdint>
#include <map>
#include <memory>
#include <mutex>
#include <string>
#include <vector>

#include "server/metrics/endings.h"

namespace prometheus {
struct MetricFamily;
}  // namespace prometheus

namespace nibble {

// The series that have an adapter's name as a label. Thread-safe.
class AdapterMetrics {
 public:
  // Adapters come and go in --lora-dir, so past this many the longest idle loses its series.
  static constexpr size_t kMaxAdapters = 1000;

  struct Counts;

  // One request's share of its adapter's series. It counts as waiting until it runs.
  class Request {
   public:
    explicit Request(std::shared_ptr<Counts> counts);
    Request(const Request&) = delete;
    Request& operator=(const Request&) = delete;
    ~Request();

    void Run(int prompt_tokens);  // At most once.
    void CountGeneratedTokens(int tokens);
    void CountEnd(Outcome outcome);

   private:
    const std::shared_ptr<Counts> counts_;
    bool running_ = false;
  };

  // Makes the adapter's series if they do not exist. `name` is UTF-8.
  std::shared_ptr<Counts> Of(const std::string& name);
  void SetCapacity(int adapters) { capacity_ = adapters; }

  // `for_vllm` adds vllm:lora_requests_info.
  void Collect(const std::string& model_name, bool for_vllm,
               std::vector<prometheus::MetricFamily>& families) const;

 private:
  struct Entry {
    std::shared_ptr<Counts> counts;
    int64_t last_used = 0;
  };

  std::atomic<int> capacity_ = 0;
  mutable std::mutex mutex_;
  std::map<std::string, Entry> adapters_;
  int64_t clock_ = 0;
};

}  // namespace nibble
