#include "server/generation/adapter_admission.h"

#include <string>
#include <utility>

namespace nibble {
namespace {

// How often a request waits for a place, if the adapter is replaced each time before it is loaded.
constexpr int kAttempts = 3;

}  // namespace

// One request on its way. Its generation owns it, so ending the request frees its place, and makes
// the queued steps do nothing. One thread at a time runs a step.
class AdapterAdmission::Ticket : public std::enable_shared_from_this<Ticket> {
 public:
  Ticket(AdapterAdmission& admission, GenerationRequest request,
         std::weak_ptr<Generation> generation, TaskPool& pool)
      : admission_(admission),
        name_(request.model),
        request_(std::move(request)),
        generation_(std::move(generation)),
        pool_(pool),
        claim_(admission.places_) {}

  void Begin() { Post(pool_, &Ticket::FindKnown); }

 private:
  using Step = absl::Status (Ticket::*)(Generation&);

  void Post(TaskPool& pool, Step step) {
    pool.Post([weak = weak_from_this(), step] {
      if (const std::shared_ptr<Ticket> self = weak.lock()) self->Run(step);
    });
  }

  void Run(Step step) {
    const std::shared_ptr<Generation> generation = generation_.lock();
    if (!generation) return;
    const absl::Status status = std::invoke(step, *this, *generation);
    if (absl::IsFailedPrecondition(status)) generation->NameModel(name_, /*is_adapter=*/true);
    if (!status.ok()) generation->End(status).IgnoreError();
  }

  absl::Status FindKnown(Generation& generation) {
    ASSIGN_OR_RETURN(adapter_, admission_.folder_.FindKnown(name_));
    if (adapter_) return AskForPlace(generation);
    Post(admission_.reader_, &Ticket::Find);
    return absl::OkStatus();
  }

  absl::Status Find(Generation& generation) {
    ASSIGN_OR_RETURN(adapter_, admission_.folder_.Find(name_));
    return AskForPlace(generation);
  }

  absl::Status AskForPlace(Generation& generation) {
    generation.NameModel(name_, /*is_adapter=*/true);
    // A bad request neither waits for a place nor evicts an adapter. The original is kept, since
    // the adapter may be replaced before it is loaded.
    RETURN_IF_ERROR(admission_.validate_(request_, *adapter_).status());
    claim_.Ask(adapter_, [weak = weak_from_this()](const absl::StatusOr<int>& place) {
      const std::shared_ptr<Ticket> self = weak.lock();
      if (!self) return;
      self->place_ = place;
      self->Run(&Ticket::Start);
    });
    return absl::OkStatus();
  }

  absl::Status Start(Generation& generation) {
    if (absl::IsUnavailable(place_.status()) && ++attempts_ < kAttempts) return Find(generation);
    RETURN_IF_ERROR(place_.status());
    ASSIGN_OR_RETURN(ValidRequest valid, admission_.validate_(std::move(request_), *adapter_));
    valid.tokens.adapter = admission_.first_place_ + *place_;
    generation.Start(std::move(valid), pool_, adapter_);
    return absl::OkStatus();
  }

  AdapterAdmission& admission_;
  const std::string name_;
  GenerationRequest request_;
  const std::weak_ptr<Generation> generation_;
  TaskPool& pool_;
  int attempts_ = 0;
  AdapterFolder::Model adapter_;
  absl::StatusOr<int> place_;
  AdapterPlaces::Claim claim_;
};

AdapterAdmission::AdapterAdmission(const ServedModel& served, Engine& engine, Metrics& metrics,
                                   Validate validate)
    : folder_(*served.adapter_folder),
      validate_(std::move(validate)),
      first_place_(served.backend->capacity().adapters - folder_.places()),
      places_(folder_.places(),
              {.read = std::bind_front(&AdapterFolder::ReadWeights, &folder_),
               .after_steps = std::bind_front(&Engine::AfterSteps, &engine),
               .upload =
                   [this, &served](int place, const PackedAdapter& weights) {
                     return served.backend->LoadAdapter(first_place_ + place, weights);
                   }},
              metrics) {}

void AdapterAdmission::Admit(GenerationRequest request,
                             const std::shared_ptr<Generation>& generation, TaskPool& pool) {
  const auto ticket = std::make_shared<Ticket>(*this, std::move(request), generation, pool);
  generation->HoldWhileRunning(ticket);
  ticket->Begin();
}

}  // namespace nibble
