#pragma once

#include <cstdint>
#include <memory>
#include <string>

#include "server/engine/engine.h"
#include "server/metrics/adapter_metrics.h"
#include "server/metrics/endings.h"

namespace nibble {

// The value of the `outcome` label.
const char* OutcomeName(Outcome outcome);

// The series of docs/metrics.md, all of which exist from construction but for those of single
// adapters. Thread-safe, and no method waits for the engine.
class Metrics {
 public:
  static constexpr char kContentType[] = "text/plain; version=0.0.4; charset=utf-8";

  // `for_vllm` adds some of the series again, under vLLM's names.
  Metrics(const std::string& model_name, const std::string& version, bool for_vllm);
  ~Metrics();

  // Fills in the info and memory series. Call it once the model is loaded.
  void Describe(const BackendInfo& info, const Capacity& capacity);
  void SetGpuMemory(const GpuMemory& memory);

  // Takes the reports of one engine, in order and from one thread.
  void Record(const EngineReport& report);

  // Takes the total so far, from one thread.
  void RecordDroppedLogLines(int64_t total);

  void CountRequest(Outcome outcome);
  void CountRefusal(Refusal refusal);
  void CountFinish(Ending finish);
  void CountRefusedConnection();
  void CountUnknownHttpPath();
  void CountUnknownGrpcMethod();
  // Takes what one request kept of one step. Each token but the first is owed to a draft.
  void CountGeneratedTokens(int tokens);
  void ObserveQueue(double seconds);
  void ObserveFirstToken(double seconds);
  void ObserveInterToken(double seconds);
  void ObserveDuration(double seconds);

  AdapterMetrics& adapters() { return adapters_; }
  void CountAdapterLoad(bool evicts);
  // These requests have not reached the engine, and count as waiting besides its own.
  void SetWaitingForAdapters(int requests);

  // In Prometheus's text format.
  std::string Serialize() const;

 private:
  struct Series;
  std::unique_ptr<Series> series_;
  AdapterMetrics adapters_;
};

}  // namespace nibble
