#include "server/metrics/adapter_metrics.h"

#include <prometheus/metric_family.h>

#include <algorithm>
#include <array>
#include <utility>

#include "absl/strings/match.h"
#include "absl/strings/str_join.h"
#include "absl/time/clock.h"

namespace nibble {

struct AdapterMetrics::Counts {
  std::array<std::atomic<int64_t>, std::size(kOutcomeNames)> requests{};
  std::atomic<int64_t> prompt_tokens = 0, generated_tokens = 0;
  std::atomic<int> waiting = 0, running = 0;
};

namespace {

using prometheus::ClientMetric;
using prometheus::MetricFamily;
using prometheus::MetricType;

void AddCount(MetricFamily& family, std::vector<ClientMetric::Label> labels, int64_t count) {
  ClientMetric& metric = family.metric.emplace_back();
  metric.label = std::move(labels);
  metric.counter.value = static_cast<double>(count);
}

}  // namespace

AdapterMetrics::Request::Request(std::shared_ptr<Counts> counts) : counts_(std::move(counts)) {
  ++counts_->waiting;
}

AdapterMetrics::Request::~Request() { --(running_ ? counts_->running : counts_->waiting); }

void AdapterMetrics::Request::Run(int prompt_tokens) {
  running_ = true;
  ++counts_->running;
  --counts_->waiting;
  counts_->prompt_tokens += prompt_tokens;
}

void AdapterMetrics::Request::CountGeneratedTokens(int tokens) {
  counts_->generated_tokens += tokens;
}

void AdapterMetrics::Request::CountEnd(Outcome outcome) {
  ++counts_->requests[static_cast<int>(outcome)];
}

std::shared_ptr<AdapterMetrics::Counts> AdapterMetrics::Of(const std::string& name) {
  const std::lock_guard lock(mutex_);
  if (adapters_.size() >= kMaxAdapters && !adapters_.contains(name)) {
    const auto age = [](const auto& named) {
      return std::pair(named.second.counts.use_count() > 1, named.second.last_used);
    };
    const auto oldest = std::ranges::min_element(adapters_, {}, age);
    if (oldest->second.counts.use_count() == 1) adapters_.erase(oldest);
  }
  Entry& entry = adapters_[name];
  if (!entry.counts) entry.counts = std::make_shared<Counts>();
  entry.last_used = ++clock_;
  return entry.counts;
}

void AdapterMetrics::Collect(const std::string& model_name, bool for_vllm,
                             std::vector<MetricFamily>& families) const {
  if (capacity_ == 0) return;
  MetricFamily requests{"nibble_adapter_requests_total",
                        "Requests of an adapter, by how they ended.", MetricType::Counter};
  MetricFamily prompts{"nibble_adapter_prompt_tokens_total",
                       "Prompt tokens of an adapter's requests that ran.", MetricType::Counter};
  MetricFamily generated{"nibble_adapter_generated_tokens_total",
                         "Tokens generated with an adapter.", MetricType::Counter};
  const ClientMetric::Label model{"model_name", model_name};
  std::vector<std::string> running, waiting;
  const std::lock_guard lock(mutex_);
  for (const auto& [name, entry] : adapters_) {
    const Counts& counts = *entry.counts;
    const ClientMetric::Label adapter{"adapter", name};
    for (size_t outcome = 0; outcome < counts.requests.size(); ++outcome) {
      AddCount(requests, {model, adapter, {"outcome", kOutcomeNames[outcome]}},
               counts.requests[outcome]);
    }
    AddCount(prompts, {model, adapter}, counts.prompt_tokens);
    AddCount(generated, {model, adapter}, counts.generated_tokens);
    if (absl::StrContains(name, ',')) continue;  // A gateway would read it as two other names.
    if (counts.running > 0) running.push_back(name);
    if (counts.waiting > 0) waiting.push_back(name);
  }
  for (MetricFamily* family : {&requests, &prompts, &generated}) {
    families.push_back(std::move(*family));
  }
  if (!for_vllm) return;

  // A gateway reads the series with the greatest value, which is the time of its last update.
  ClientMetric info;
  info.label = {model,
                {"max_lora", std::to_string(capacity_)},
                {"running_lora_adapters", absl::StrJoin(running, ",")},
                {"waiting_lora_adapters", absl::StrJoin(waiting, ",")}};
  info.gauge.value = static_cast<double>(absl::ToUnixSeconds(absl::Now()));
  families.push_back(
      {"vllm:lora_requests_info", "The adapters that have requests.", MetricType::Gauge, {info}});
}

}  // namespace nibble
