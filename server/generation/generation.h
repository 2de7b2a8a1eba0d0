#pragma once

#include <functional>
#include <mutex>
#include <optional>
#include <string>

#include "base/status.h"
#include "server/engine/engine.h"
#include "server/generation/admission.h"
#include "server/generation/answer.h"
#include "server/generation/limits.h"
#include "server/generation/request.h"
#include "server/metrics/metrics.h"
#include "server/text/detokenizer.h"
#include "server/text/stop_strings.h"

namespace nibble {

// One admitted request, shared by its transport and the text stage. It alone ends the request, and
// does so once: the first End wins, and gives back all that the request holds. Thread-safe.
//
// The transport takes deltas whenever it can send one. It calls End with OK once it has sent the
// last, or with an error when it gives up, and must do one of the two.
class Generation {
 public:
  // Tells the transport that there may be a delta to take, or that the request has ended. It is
  // called on any thread with no lock held, at most once a step, and must not block.
  using Wake = std::function<void()>;

  // All of these outlive the generation.
  struct Context {
    const ServedModel& model;
    Engine& engine;
    Metrics& metrics;
    OverloadLimits limits;
    bool prefix_cache;
  };

  Generation(const Context& context, ValidRequest request, Admission::Ticket ticket, Wake wake);

  const std::string& request_id() const { return request_id_; }
  const ServedModel& model() const { return context_.model; }

  // For the transport.

  // The oldest unread output, if there is any. Call it again as soon as the delta is sent: until
  // then the reader counts as lagging.
  std::optional<Delta> Take();
  // Returns the status that the request ended with, which is an earlier one if there was one.
  absl::Status End(const absl::Status& status);
  // Nothing until the request has ended.
  std::optional<absl::Status> result() const;
  // So far, over all choices, and with tokens that have not been taken. The prompt counts once.
  Usage usage() const;

  // For the tokenizing pool: prepares the prompt and hands it to the engine.
  void Start();

  // For the text stage.

  // Turns a step's tokens into output. The stage calls WakeTransport when it has no more of them.
  void Update(RequestUpdate update, SteadyTime now);
  void WakeTransport() const { wake_(); }
  // Ends the request with CANCELLED if its reader has stalled.
  void CheckReader(SteadyTime now);

 private:
  // These need the lock.
  bool EndLocked(const absl::Status& status);
  // Returns whether the token completed a stop string.
  bool AddToken(ScoredToken token, bool has_text, SteadyTime now);
  void Complete(Completion::Reason reason, SteadyTime now);
  void PauseIfLagging();
  double SecondsAt(SteadyTime time) const;

  const Context& context_;
  const RequestId id_;
  const std::string request_id_;
  const uint64_t seed_;
  const bool logprobs_;
  const SteadyTime arrived_at_;
  const Wake wake_;

  mutable std::mutex mutex_;
  std::optional<ValidRequest> request_;  // Until Start.
  Admission::Ticket ticket_;
  std::optional<Detokenizer> detokenizer_;  // From Start on, if the model has a tokenizer.
  StopStrings stop_strings_;
  Backlog backlog_;
  Usage usage_;
  Timings timings_;
  SteadyTime last_token_at_;
  std::optional<SteadyTime> sending_since_;  // While the transport is busy with a delta.
  bool in_engine_ = false;
  bool scheduled_ = false;
  bool paused_ = false;
  bool complete_ = false;  // The whole answer has entered the backlog.
  std::optional<absl::Status> result_;
};

}  // namespace nibble
