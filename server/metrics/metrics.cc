#include "server/metrics/metrics.h"

#include <prometheus/counter.h>
#include <prometheus/gauge.h>
#include <prometheus/histogram.h>
#include <prometheus/registry.h>
#include <prometheus/text_serializer.h>

#include <atomic>
#include <chrono>
#include <map>
#include <span>
#include <vector>

#include "server/metrics/vllm_names.h"

namespace nibble {
namespace {

using prometheus::Counter;
using prometheus::Gauge;
using prometheus::Histogram;
using Labels = std::map<std::string, std::string>;
using Buckets = Histogram::BucketBoundaries;

// These label values are in the order of the enums of endings.h.
constexpr const char* kFinishes[] = {"eos", "stop", "length", "tool_calls"};
constexpr const char* kRefusals[] = {"invalid",     "unauthenticated", "unknown_model",
                                     "unsupported", "queue_full",      "too_large",
                                     "unavailable", "broken_adapter"};

// The buckets are finest around a GPU's step times, and reach far enough for a CPU's.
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

  prometheus::Family<Gauge>& AddGauges(const char* name, const char* help) {
    return Register(prometheus::BuildGauge(), name, help);
  }
  Gauge& AddGauge(const char* name, const char* help, const Labels& labels = {}) {
    return AddGauges(name, help).Add(labels);
  }
  // Adds one counter for each value of a label.
  std::vector<Counter*> AddCounters(const char* name, const char* help, const char* label,
                                    std::span<const char* const> values) {
    std::vector<Counter*> counters;
    for (const char* value : values) counters.push_back(&AddCounter(name, help, {{label, value}}));
    return counters;
  }
  Counter& AddCounter(const char* name, const char* help, const Labels& labels = {}) {
    return Register(prometheus::BuildCounter(), name, help).Add(labels);
  }
  Histogram& AddHistogram(const char* name, const char* help, const Buckets& buckets,
                          const Labels& labels = {}) {
    return Register(prometheus::BuildHistogram(), name, help).Add(labels, buckets);
  }

  const std::string& model_name() const { return common_.at("model_name"); }
  std::vector<prometheus::MetricFamily> Collect() const { return registry_.Collect(); }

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

// A series of value 1, whose labels are empty until they are known.
class InfoSeries {
 public:
  InfoSeries(prometheus::Family<Gauge>& family, const Labels& labels) : family_(family) {
    Set(labels);
  }

  void Set(const Labels& labels) {
    if (gauge_ != nullptr) family_.Remove(gauge_);
    gauge_ = &family_.Add(labels, 1);
  }

 private:
  prometheus::Family<Gauge>& family_;
  Gauge* gauge_ = nullptr;
};

void RaiseTo(Counter& counter, int64_t total) {
  counter.Increment(static_cast<double>(total) - counter.Value());
}

}  // namespace

const char* OutcomeName(Outcome outcome) { return kOutcomeNames[static_cast<int>(outcome)]; }

struct Metrics::Series {
  Gauge& Memory(const char* use) {
    return registry.AddGauge("nibble_memory_bytes", "The device's memory, by its use.",
                             {{"use", use}});
  }
  Counter& UnknownRoutes(const char* protocol) {
    return registry.AddCounter("nibble_unknown_routes_total",
                               "Requests for a path or a method that is not served.",
                               {{"protocol", protocol}});
  }

  ModelRegistry registry;
  const bool for_vllm;
  std::atomic<SteadyTime> last_step_at = std::chrono::steady_clock::now();
  std::atomic<int> waiting_in_engine = 0, waiting_for_adapters = 0;

  std::vector<Counter*> requests = registry.AddCounters(
      "nibble_requests_total", "Generation requests, by how they ended.", "outcome", kOutcomeNames);
  std::vector<Counter*> refusals = registry.AddCounters(
      "nibble_refusals_total", "Generation requests that were refused.", "reason", kRefusals);
  std::vector<Counter*> finishes = registry.AddCounters(
      "nibble_finishes_total", "Answers, by why they ended.", "reason", kFinishes);
  InfoSeries device{registry.AddGauges("nibble_device_info", "The device and its driver."),
                    {{"device", ""}, {"driver", ""}}};
  InfoSeries cache{registry.AddGauges("nibble_kv_cache_info", "The KV cache's pages."),
                   {{"block_size", "0"}, {"num_gpu_blocks", "0"}}};
  Gauge& weight_bytes = Memory("weights");
  Gauge& workspace_bytes = Memory("workspace");
  Gauge& cache_bytes = Memory("kv_cache");
  Gauge& gpu_used = registry.AddGauge("nibble_gpu_memory_used_bytes", "In use by any process.");
  Gauge& gpu_total = registry.AddGauge("nibble_gpu_memory_total_bytes", "All of the GPU's memory.");
  Gauge& last_step_age =
      registry.AddGauge("nibble_last_step_age_seconds", "Time since a step ended.");
  Gauge& running = registry.AddGauge("nibble_requests_running", "Requests that hold a slot.");
  Gauge& waiting = registry.AddGauge("nibble_requests_waiting", "Requests that wait to run.");
  Gauge& cache_usage = registry.AddGauge("nibble_kv_cache_usage_ratio",
                                         "Share of the KV cache that cannot be evicted.");
  Counter& prompt_tokens = registry.AddCounter(
      "nibble_prompt_tokens_total", "Prompt tokens of requests that ran, cached ones included.");
  Counter& cached_tokens =
      registry.AddCounter("nibble_cached_tokens_total", "Prompt tokens found in the prefix cache.");
  Counter& generated_tokens =
      registry.AddCounter("nibble_generated_tokens_total", "Tokens generated for callers.");
  Counter& drafted_rows =
      registry.AddCounter("nibble_drafts_total", "Times that a request's drafts were verified.");
  Counter& draft_tokens =
      registry.AddCounter("nibble_draft_tokens_total", "Drafted tokens that were verified.");
  Counter& accepted_tokens = registry.AddCounter("nibble_draft_accepted_tokens_total",
                                                 "Drafted tokens that were accepted and kept.");
  Counter& encoded_images = registry.AddCounter("nibble_images_encoded_total",
                                                "Images that went through the vision tower.");
  Counter& preemptions = registry.AddCounter("nibble_preemptions_total",
                                             "Times that a running request lost its pages.");
  Counter& late_masks = registry.AddCounter("nibble_late_masks_total",
                                            "Times that a constrained request repeated a step.");
  Counter& snapshots = registry.AddCounter("nibble_state_snapshots_total",
                                           "Recurrent states saved in the prefix cache.");
  Counter& non_finite = registry.AddCounter("nibble_non_finite_logits_total",
                                            "Requests that failed on logits of NaN or infinity.");
  Counter& adapter_loads =
      registry.AddCounter("nibble_adapter_loads_total", "Adapters loaded from --lora-dir.");
  Counter& adapter_evictions = registry.AddCounter("nibble_adapter_evictions_total",
                                                   "Adapters that gave their place to another.");
  Counter& dropped_log_lines = registry.AddCounter("nibble_dropped_log_lines_total",
                                                   "Log lines that standard error did not take.");
  Counter& refused_connections = registry.AddCounter(
      "nibble_refused_connections_total", "gRPC connections closed for lack of file descriptors.");
  Counter& unknown_paths = UnknownRoutes("http");
  Counter& unknown_methods = UnknownRoutes("grpc");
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

Metrics::Metrics(const std::string& model_name, const std::string& version, bool for_vllm)
    : series_(new Series{ModelRegistry(model_name), for_vllm}) {
  series_->registry.AddGauge("nibble_build_info", "The server's release.", {{"version", version}})
      .Set(1);
}
Metrics::~Metrics() = default;

void Metrics::Describe(const BackendInfo& info, const Capacity& capacity) {
  series_->device.Set({{"device", info.device}, {"driver", info.driver}});
  series_->cache.Set(
      {{"block_size", std::to_string(capacity.page_tokens)},
       {"num_gpu_blocks", std::to_string(capacity.CacheTokens() / capacity.page_tokens)}});
  adapters_.SetCapacity(capacity.adapters);
  series_->weight_bytes.Set(static_cast<double>(info.weight_bytes));
  series_->workspace_bytes.Set(static_cast<double>(info.workspace_bytes));
  series_->cache_bytes.Set(static_cast<double>(info.cache_bytes));
}

void Metrics::SetGpuMemory(const GpuMemory& memory) {
  series_->gpu_used.Set(static_cast<double>(memory.used_bytes));
  series_->gpu_total.Set(static_cast<double>(memory.total_bytes));
}

void Metrics::Record(const EngineReport& report) {
  RaiseTo(series_->prompt_tokens, report.counts.prompt_tokens);
  RaiseTo(series_->cached_tokens, report.counts.cached_tokens);
  RaiseTo(series_->drafted_rows, report.counts.drafted_rows);
  RaiseTo(series_->draft_tokens, report.counts.draft_tokens);
  RaiseTo(series_->encoded_images, report.counts.encoded_images);
  RaiseTo(series_->preemptions, report.counts.preemptions);
  RaiseTo(series_->late_masks, report.counts.late_masks);
  RaiseTo(series_->snapshots, report.counts.snapshots);
  RaiseTo(series_->non_finite, report.counts.non_finite_requests);
  if (report.step) {
    PathSeries& path = report.step->path == LinearPath::kGemv ? series_->gemv : series_->qmm;
    path.steps.Increment();
    series_->last_step_at = std::chrono::steady_clock::now();
    path.seconds.Observe(report.step->seconds);
    series_->step_tokens.Observe(report.step->tokens);
  }
  series_->running.Set(report.load.running);
  series_->waiting_in_engine = report.load.waiting;
  series_->cache_usage.Set(report.load.cache_usage);
}

void Metrics::RecordDroppedLogLines(int64_t total) { RaiseTo(series_->dropped_log_lines, total); }
void Metrics::CountRefusedConnection() { series_->refused_connections.Increment(); }
void Metrics::CountUnknownHttpPath() { series_->unknown_paths.Increment(); }
void Metrics::CountUnknownGrpcMethod() { series_->unknown_methods.Increment(); }

void Metrics::CountRequest(Outcome outcome) {
  series_->requests[static_cast<int>(outcome)]->Increment();
}

void Metrics::CountRefusal(Refusal refusal) {
  series_->refusals[static_cast<int>(refusal)]->Increment();
}

void Metrics::CountFinish(Ending finish) {
  series_->finishes[static_cast<int>(finish)]->Increment();
}
void Metrics::CountGeneratedTokens(int tokens) {
  series_->generated_tokens.Increment(tokens);
  if (tokens > 1) series_->accepted_tokens.Increment(tokens - 1);
}
void Metrics::ObserveQueue(double seconds) { series_->queue.Observe(seconds); }
void Metrics::ObserveFirstToken(double seconds) { series_->first_token.Observe(seconds); }
void Metrics::ObserveInterToken(double seconds) { series_->inter_token.Observe(seconds); }
void Metrics::ObserveDuration(double seconds) { series_->duration.Observe(seconds); }

void Metrics::CountAdapterLoad(bool evicts) {
  series_->adapter_loads.Increment();
  if (evicts) series_->adapter_evictions.Increment();
}
void Metrics::SetWaitingForAdapters(int requests) { series_->waiting_for_adapters = requests; }

std::string Metrics::Serialize() const {
  series_->waiting.Set(series_->waiting_in_engine + series_->waiting_for_adapters);
  const SteadyTime last_step_at = series_->last_step_at;
  series_->last_step_age.Set(
      std::chrono::duration<double>(std::chrono::steady_clock::now() - last_step_at).count());
  std::vector<prometheus::MetricFamily> families = series_->registry.Collect();
  if (series_->for_vllm) AddVllmNames(families);
  adapters_.Collect(series_->registry.model_name(), series_->for_vllm, families);
  return prometheus::TextSerializer().Serialize(families);
}

}  // namespace nibble
