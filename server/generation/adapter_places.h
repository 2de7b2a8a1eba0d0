#pragma once

#include <condition_variable>
#include <cstdint>
#include <functional>
#include <list>
#include <memory>
#include <mutex>
#include <optional>
#include <stop_token>
#include <string>
#include <thread>
#include <vector>

#include "backend/checkpoint/packed_adapter.h"
#include "server/generation/served_model.h"
#include "server/metrics/metrics.h"

namespace nibble {

// Shares a back end's places for adapters among the requests for those of --lora-dir. Thread-safe.
//
// One thread loads adapters, in the order in which they were first asked for. It reads the factors
// before it takes a place, so a broken adapter evicts none. It takes an empty place, or else the
// least recently used one without requests. While there is none it drains the busy places, one
// more every few seconds: they take no new requests, so steady traffic cannot keep an adapter out.
class AdapterPlaces {
 public:
  using Model = std::shared_ptr<const ServedModel>;
  // Gets the place, or the error of the load. It runs with no lock held, on the thread that asked
  // or on the loading thread.
  using Done = std::function<void(const absl::StatusOr<int>& place)>;

  struct Loading {
    std::function<absl::StatusOr<PackedAdapter>(const ServedModel&)> read;
    // As Engine::AfterSteps. A request's last steps may still run when it has let go of its place.
    std::function<void(std::function<void()>)> after_steps;
    std::function<absl::Status(int place, const PackedAdapter&)> upload;
  };

  // One request's turn in the line, and then its use of a place. Destroying it gives up either.
  class Claim {
   public:
    explicit Claim(AdapterPlaces& places) : places_(places) {}
    Claim(const Claim&) = delete;
    Claim& operator=(const Claim&) = delete;
    ~Claim();

    // Call it again only after an error.
    void Ask(Model adapter, Done done);

   private:
    friend AdapterPlaces;

    AdapterPlaces& places_;
    // The mutex of `places_` guards these.
    Model adapter_;
    Done done_;
    std::optional<int> place_;
  };

  // Claims must not outlive it.
  AdapterPlaces(int places, Loading loading, Metrics& metrics);

 private:
  struct Place {
    std::string name, version;  // Both are empty while it holds no adapter.
    int users = 0;
    int64_t last_used = 0;
    bool draining = false;
  };
  using Lock = std::unique_lock<std::mutex>;

  void Run(const std::stop_token& stop);
  // These three release the lock while they wait.
  absl::Status Load(const ServedModel& adapter, Lock& lock, const std::stop_token& stop);
  // Returns nothing if no request wants the adapter any more.
  std::optional<int> AwaitPlace(const ServedModel& adapter, Lock& lock,
                                const std::stop_token& stop);
  // Answers each claim whose adapter has a place. With an error, also those for `tried`.
  void Answer(const ServedModel& tried, const absl::Status& status, Lock& lock);

  // These need the lock.
  bool IsWanted(const ServedModel& adapter) const;
  bool TryGrant(Claim& claim);
  void ReportWaiting();

  const Loading loading_;
  Metrics& metrics_;

  std::mutex mutex_;
  std::condition_variable_any changed_;
  std::vector<Place> places_;
  std::list<Claim*> waiting_;
  int64_t clock_ = 0;
  bool steps_ended_ = false;
  std::jthread thread_;  // Last, so that it starts when all else is ready.
};

}  // namespace nibble
