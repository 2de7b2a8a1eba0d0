#include "client/command/batch.h"

#include <deque>
#include <numeric>
#include <optional>
#include <ostream>

#include "absl/strings/str_format.h"
#include "absl/time/clock.h"
#include "base/progress_bar.h"

namespace nibble {
namespace {

constexpr absl::Duration kTick = absl::Milliseconds(100);
constexpr absl::Duration kRetryPause = absl::Seconds(1);
constexpr absl::Duration kLineInterval = absl::Seconds(10);

// Shows the progress as a bar at a terminal, and elsewhere as a line now and then.
class BatchProgress {
 public:
  BatchProgress(const BatchOutput& output, size_t remaining, const Console& console)
      : output_(output), console_(console), first_(output.results()), total_(first_ + remaining) {}
  ~BatchProgress() {
    if (console_.errors_at_terminal) console_.errors << kEraseLine << std::flush;
  }

  // `note` says why the run is held up, if it is.
  void Update(const char* note) {
    const absl::Time now = absl::Now();
    if (now - shown_at_ < (console_.errors_at_terminal ? kTick : kLineInterval)) return;
    shown_at_ = now;
    const size_t done = output_.results();
    std::string figures = absl::StrCat(done, " of ", total_);
    if (output_.failures() > 0) absl::StrAppend(&figures, ", ", output_.failures(), " failed");
    if (note != nullptr) {
      absl::StrAppend(&figures, ", ", note);
    } else if (done > first_) {
      const double rate = (done - first_) / absl::ToDoubleSeconds(now - started_at_);
      absl::StrAppendFormat(&figures, ", %.1f/s, %.0f s left", rate, (total_ - done) / rate);
    }
    const double fraction = static_cast<double>(done) / total_;
    console_.errors << (console_.errors_at_terminal ? ProgressBarFrame(fraction, figures)
                                                    : figures + "\n")
                    << std::flush;
  }

 private:
  const BatchOutput& output_;
  const Console& console_;
  const size_t first_, total_;
  const absl::Time started_at_ = absl::Now();
  absl::Time shown_at_ = started_at_;
};

class BatchRun {
 public:
  BatchRun(const std::vector<BatchRequest>& requests, const BatchOptions& options,
           HttpPosts& server, BatchOutput& output)
      : requests_(requests),
        options_(options),
        server_(server),
        output_(output),
        unsent_(requests.size()) {
    std::iota(unsent_.begin(), unsent_.end(), 0);
  }

  absl::Status Run(BatchProgress& progress, const std::stop_token& stop) {
    while (!unsent_.empty() || server_.in_flight() > 0) {
      if (stop.stop_requested()) return absl::CancelledError("interrupted");
      const bool gives_up =
          away_since_ && absl::Now() - *away_since_ >= absl::Seconds(options_.wait_seconds);
      // A server that is shutting down still finishes what it has taken.
      if (gives_up && server_.in_flight() == 0) return why_away_;
      if (!gives_up) Send();
      for (const HttpPosts::Reply& reply : server_.Wait(kTick)) RETURN_IF_ERROR(Take(reply));
      progress.Update(away_since_ ? "waiting for the server" : nullptr);
    }
    return absl::OkStatus();
  }

 private:
  void Send() {
    // After a refusal, each result frees a place that is worth trying at once.
    const size_t limit = absl::Now() < paused_until_ ? taken_at_once_ : options_.concurrency;
    for (; !unsent_.empty() && server_.in_flight() < limit; unsent_.pop_front()) {
      const BatchRequest& request = requests_[unsent_.front()];
      server_.Start(unsent_.front(), request.path, request.body);
    }
  }

  absl::Status Take(const HttpPosts::Reply& reply) {
    const BatchRequest& request = requests_[reply.tag];
    if (absl::IsDeadlineExceeded(reply.transfer)) {
      return output_.AddError(request, "request_timeout", "there was no answer within --timeout");
    }
    if (absl::IsUnavailable(reply.transfer)) return TryAgain(reply, reply.transfer);
    RETURN_IF_ERROR(reply.transfer);
    switch (reply.status) {
      case 401:
      case 403:
        return absl::UnauthenticatedError(
            "the server refused the credentials; see --api-key-file, --tls and --tls-cert");
      case 429:
        return TryAgain(reply, absl::OkStatus());
      case 502:
      case 503:
      case 504:
        return TryAgain(reply, absl::UnavailableError(absl::StrCat("HTTP status ", reply.status)));
      default:
        away_since_.reset();
        return output_.AddResponse(request, reply.status, reply.request_id, reply.body);
    }
  }

  // `absence` is OK if the server is only busy, which is waited out however long it takes.
  absl::Status TryAgain(const HttpPosts::Reply& reply, const absl::Status& absence) {
    unsent_.push_front(reply.tag);
    paused_until_ = absl::Now() + kRetryPause;
    taken_at_once_ = absence.ok() ? server_.in_flight() : 0;
    why_away_ = absence;
    away_since_ = absence.ok() ? std::nullopt : std::optional(away_since_.value_or(absl::Now()));
    return absl::OkStatus();
  }

  const std::vector<BatchRequest>& requests_;
  const BatchOptions& options_;
  HttpPosts& server_;
  BatchOutput& output_;
  std::deque<size_t> unsent_;  // Indices into `requests_`.

  // Until this time, no more requests are in flight than the server held at its last refusal.
  absl::Time paused_until_ = absl::InfinitePast();
  size_t taken_at_once_ = 0;
  // When the server was first found away since its last answer, and how that showed.
  std::optional<absl::Time> away_since_;
  absl::Status why_away_;
};

}  // namespace

absl::Status RunBatch(const std::vector<BatchRequest>& requests, const BatchOptions& options,
                      HttpPosts& server, BatchOutput& output, const Console& console,
                      const std::stop_token& stop) {
  BatchProgress progress(output, requests.size(), console);
  return BatchRun(requests, options, server, output).Run(progress, stop);
}

}  // namespace nibble
