#pragma once

#include <functional>
#include <memory>

#include "base/task_pool.h"
#include "server/engine/engine.h"
#include "server/generation/adapter_folder.h"
#include "server/generation/adapter_places.h"
#include "server/generation/generation.h"
#include "server/generation/request.h"

namespace nibble {

// Takes a request for an adapter of --lora-dir as far as the start of its Generation: finds the
// adapter's files, validates the request against them, and gets the adapter a place. Thread-safe.
class AdapterAdmission {
 public:
  // `validate` makes the request ready for its Generation.
  using Validate =
      std::function<absl::StatusOr<ValidRequest>(GenerationRequest, const ServedModel&)>;

  // `served` has the folder. The arguments must outlive it, and every generation must have ended
  // before it is destroyed.
  AdapterAdmission(const ServedModel& served, Engine& engine, Metrics& metrics, Validate validate);

  // Never waits. The generation is started on `pool`, or ended with the reason why it cannot be.
  void Admit(GenerationRequest request, const std::shared_ptr<Generation>& generation,
             TaskPool& pool);

 private:
  class Ticket;

  AdapterFolder& folder_;
  const Validate validate_;
  const int first_place_;  // As TokenRequest::adapter counts.
  AdapterPlaces places_;
  // An adapter's first request waits here for its small files, and holds up none whose files are
  // known.
  TaskPool reader_{1};
};

}  // namespace nibble
