#include "server/metrics/metrics.h"

#include <prometheus/counter.h>
#include <prometheus/gauge.h>
#include <prometheus/histogram.h>
#include <prometheus/registry.h>
#include <prometheus/text_serializer.h>

#include <map>
#include <vector>

namespace nibble {
namespace {

using prometheus::Counter;
using prometheus::Gauge;
using prometheus::Histogram;
using Labels = std::map<std::string, std::string>;
using Buckets = Histogram::BucketBoundaries;

// Finest where a GPU's steps lie, and long enough for a CPU's.
Buckets StepBuckets() {
  return {0.0005, 0.00075, 0.001, 0.0015, 0.002, 0.003, 0.004, 0.005, 0.0075, 0.01, 0.015,
          0.02,   0.03,    0.05,  0.075,  0.1,   0.25,  0.5,   1,     2.5,    5,    10};
}

Buckets RequestBuckets() {
  return {0.0005, 0.001, 0.0025, 0.005, 0.01, 0.025, 0.05, 0.1, 0.25, 0.5,
          1,      2.5,   5,      10,    20,   40,    80,   160, 320,  640};
}

Buckets TokenBuckets() {
  return {1, 2, 4, 8, 16, 32, 64, 128, 256, 512, 1024, 2048, 4096, 8192, 16384};
}

// Adds series that carry the model's name. Those of one name join one family.
class ModelRegistry {
 public:
  explicit ModelRegistry(const std::string& model_name) : common_{{"model_name", model_name}} {}

  Gauge& AddGauge(const char* name, const char* help) {
    return Register(prometheus::BuildGauge(), name, help).Add({});
  }
  Counter& AddCounter(const char* name, const char* help, const Labels& labels = {}) {
    return Register(prometheus::BuildCounter(), name, help).Add(labels);
  }
  Histogram& AddHistogram(const char* name, const char* help, const Buckets& buckets,
                          const Labels& labels = {}) {
    return Register(prometheus::BuildHistogram(), name, help).Add(labels, buckets);
  }

  std::string Serialize() const {
    return prometheus::TextSerializer().Serialize(registry_.Collect());
  }

 private:
  template <class T>
  prometheus::Family<T>& Register(prometheus::detail::Builder<T> builder, const char* name,
                                  const char* help) {
    return builder.Name(name).Help(help).Labels(common_).Register(registry_);
  }

  Labels common_;
  prometheus::Registry registry_;
};

struct PathSeries {
  PathSeries(ModelRegistry& registry, const char* path)
      : steps(registry.AddCounter("nibble_steps_total", "Steps, by their linear kernel.",
                                  {{"path", path}})),
        seconds(registry.AddHistogram("nibble_step_seconds", "Time that a step took.",
                                      StepBuckets(), {{"path", path}})) {}

  Counter& steps;
  Histogram& seconds;
};

void RaiseTo(Counter& counter, int64_t total) {
  counter.Increment(static_cast<double>(total) - counter.Value());
}

}  // namespace

const char* OutcomeName(Outcome outcome) {
  constexpr const char* kNames[] = {"ok", "cancelled", "refused", "error"};
  return kNames[static_cast<int>(outcome)];
}

struct Metrics::Series {
  explicit Series(const std::string& model_name) : registry(model_name) {
    for (Outcome outcome :
         {Outcome::kOk, Outcome::kCancelled, Outcome::kRefused, Outcome::kError}) {
      requests[outcome] =
          &registry.AddCounter("nibble_requests_total", "Generation requests, by how they ended.",
                               {{"outcome", OutcomeName(outcome)}});
    }
  }

  ModelRegistry registry;
  std::map<Outcome, Counter*> requests;
  Gauge& running = registry.AddGauge("nibble_requests_running", "Requests that hold a slot.");
  Gauge& waiting = registry.AddGauge("nibble_requests_waiting", "Requests that wait for a slot.");
  Gauge& cache_usage = registry.AddGauge("nibble_kv_cache_usage_ratio",
                                         "Share of the KV cache that cannot be evicted.");
  Counter& prompt_tokens = registry.AddCounter(
      "nibble_prompt_tokens_total", "Prompt tokens of requests that ran, cached ones included.");
  Counter& cached_tokens =
      registry.AddCounter("nibble_cached_tokens_total", "Prompt tokens found in the prefix cache.");
  Counter& generated_tokens =
      registry.AddCounter("nibble_generated_tokens_total", "Tokens generated for callers.");
  Counter& preemptions = registry.AddCounter("nibble_preemptions_total",
                                             "Times that a running request lost its pages.");
  Counter& late_masks = registry.AddCounter("nibble_late_masks_total",
                                            "Times that a constrained request repeated a step.");
  Histogram& first_token =
      registry.AddHistogram("nibble_time_to_first_token_seconds",
                            "Time from a request's arrival to its first token.", RequestBuckets());
  Histogram& inter_token = registry.AddHistogram(
      "nibble_inter_token_seconds", "Time between two tokens of a request.", StepBuckets());
  Histogram& duration = registry.AddHistogram(
      "nibble_request_duration_seconds", "Time from a successful request's arrival to its end.",
      RequestBuckets());
  Histogram& queue = registry.AddHistogram(
      "nibble_queue_seconds", "Time from a request's arrival to its first step.", RequestBuckets());
  Histogram& step_tokens =
      registry.AddHistogram("nibble_step_tokens", "Tokens in a step.", TokenBuckets());
  PathSeries gemv{registry, "gemv"};
  PathSeries qmm{registry, "qmm"};
};

Metrics::Metrics(const std::string& model_name) : series_(std::make_unique<Series>(model_name)) {}
Metrics::~Metrics() = default;

void Metrics::Record(const EngineReport& report) {
  RaiseTo(series_->prompt_tokens, report.counts.prompt_tokens);
  RaiseTo(series_->cached_tokens, report.counts.cached_tokens);
  RaiseTo(series_->preemptions, report.counts.preemptions);
  RaiseTo(series_->late_masks, report.counts.late_masks);
  if (report.step) {
    PathSeries& path = report.step->path == LinearPath::kGemv ? series_->gemv : series_->qmm;
    path.steps.Increment();
    path.seconds.Observe(report.step->seconds);
    series_->step_tokens.Observe(report.step->tokens);
  }
  series_->running.Set(report.load.running);
  series_->waiting.Set(report.load.waiting);
  series_->cache_usage.Set(report.load.cache_usage);
}

void Metrics::CountRequest(Outcome outcome) { series_->requests.at(outcome)->Increment(); }
void Metrics::CountGeneratedTokens(int64_t tokens) {
  series_->generated_tokens.Increment(static_cast<double>(tokens));
}
void Metrics::ObserveQueue(double seconds) { series_->queue.Observe(seconds); }
void Metrics::ObserveFirstToken(double seconds) { series_->first_token.Observe(seconds); }
void Metrics::ObserveInterToken(double seconds) { series_->inter_token.Observe(seconds); }
void Metrics::ObserveDuration(double seconds) { series_->duration.Observe(seconds); }

std::string Metrics::Serialize() const { return series_->registry.Serialize(); }

}  // namespace nibble
