#include "server/generation/adapter_places.h"

#include <algorithm>
#include <chrono>
#include <tuple>
#include <utility>

#include "server/log/log.h"

namespace nibble {
namespace {

// The first place to be drained may have one long request, while the others' are short.
constexpr std::chrono::seconds kDrainPeriod(2);

}  // namespace

AdapterPlaces::Claim::~Claim() {
  const std::lock_guard lock(places_.mutex_);
  if (place_) {
    Place& place = places_.places_[*place_];
    --place.users;
    place.last_used = ++places_.clock_;
  } else if (places_.waiting_.remove(this) > 0) {
    places_.ReportWaiting();
  }
  places_.changed_.notify_one();
}

void AdapterPlaces::Claim::Ask(Model adapter, Done done) {
  Lock lock(places_.mutex_);
  adapter_ = std::move(adapter);
  if (places_.TryGrant(*this)) {
    const int place = place_.value_or(0);
    lock.unlock();
    return done(place);
  }
  done_ = std::move(done);
  places_.waiting_.push_back(this);
  places_.ReportWaiting();
  places_.changed_.notify_one();
}

AdapterPlaces::AdapterPlaces(int places, Loading loading, Metrics& metrics)
    : loading_(std::move(loading)),
      metrics_(metrics),
      places_(places),
      thread_([this](const std::stop_token& stop) { Run(stop); }) {}

void AdapterPlaces::Run(const std::stop_token& stop) {
  Lock lock(mutex_);
  while (changed_.wait(lock, stop, [this] { return !waiting_.empty(); }) &&
         !stop.stop_requested()) {
    const Model adapter = waiting_.front()->adapter_;
    const bool has_place =
        std::ranges::count(places_, adapter->adapter_version, &Place::version) > 0;
    Answer(*adapter, has_place ? absl::OkStatus() : Load(*adapter, lock, stop), lock);
  }
}

absl::Status AdapterPlaces::Load(const ServedModel& adapter, Lock& lock,
                                 const std::stop_token& stop) {
  const SteadyTime began_at = std::chrono::steady_clock::now();
  lock.unlock();
  const absl::StatusOr<PackedAdapter> weights = loading_.read(adapter);
  lock.lock();
  RETURN_IF_ERROR(weights.status());
  const std::optional<int> index = AwaitPlace(adapter, lock, stop);
  if (!index) return absl::OkStatus();

  const std::string evicted = std::exchange(places_[*index], {}).name;
  if (!evicted.empty()) {
    steps_ended_ = false;
    lock.unlock();
    loading_.after_steps([this] {
      const std::lock_guard ended_lock(mutex_);
      steps_ended_ = true;
      changed_.notify_one();
    });
    lock.lock();
    if (!changed_.wait(lock, stop, [this] { return steps_ended_; })) return absl::OkStatus();
  }
  lock.unlock();
  const absl::Status uploaded = loading_.upload(*index, *weights);
  lock.lock();
  RETURN_IF_ERROR(uploaded);

  places_[*index] = {adapter.names.front(), adapter.adapter_version, 0, ++clock_};
  metrics_.CountAdapterLoad(/*evicts=*/!evicted.empty());
  const std::chrono::duration<double> time = std::chrono::steady_clock::now() - began_at;
  LogEvent("adapter_loaded")
      .Quote("name", adapter.names.front())
      .Quote("evicted", evicted)
      .Seconds("seconds", time.count())
      .Write(LogEvent::kInfo);
  return absl::OkStatus();
}

std::optional<int> AdapterPlaces::AwaitPlace(const ServedModel& adapter, Lock& lock,
                                             const std::stop_token& stop) {
  // An older version of the same adapter will never be asked for again, and so goes first.
  const auto worth = [&](const Place& place) {
    return std::tuple(place.users > 0, place.draining, place.name != adapter.names.front(),
                      place.last_used);
  };
  const auto least = [&] { return std::ranges::min_element(places_, {}, worth); };
  const auto is_over = [&] { return least()->users == 0 || !IsWanted(adapter); };
  while (!is_over() && !stop.stop_requested()) {
    least()->draining = true;
    changed_.wait_for(lock, stop, kDrainPeriod, is_over);
  }
  for (Place& place : places_) place.draining = false;
  if (stop.stop_requested() || !IsWanted(adapter)) return std::nullopt;
  return static_cast<int>(least() - places_.begin());
}

void AdapterPlaces::Answer(const ServedModel& tried, const absl::Status& status, Lock& lock) {
  std::vector<std::pair<Done, absl::StatusOr<int>>> answers;
  waiting_.remove_if([&](Claim* claim) {
    if (TryGrant(*claim)) {
      answers.emplace_back(std::move(claim->done_), claim->place_.value_or(0));
    } else if (!status.ok() && claim->adapter_->adapter_version == tried.adapter_version) {
      answers.emplace_back(std::move(claim->done_), status);
    } else {
      return false;
    }
    return true;
  });
  ReportWaiting();
  lock.unlock();
  for (const auto& [done, place] : answers) done(place);
  answers.clear();
  lock.lock();
}

bool AdapterPlaces::IsWanted(const ServedModel& adapter) const {
  return std::ranges::any_of(waiting_, [&](const Claim* claim) {
    return claim->adapter_->adapter_version == adapter.adapter_version;
  });
}

bool AdapterPlaces::TryGrant(Claim& claim) {
  const auto place = std::ranges::find(places_, claim.adapter_->adapter_version, &Place::version);
  if (place == places_.end() || place->draining) return false;
  claim.place_ = static_cast<int>(place - places_.begin());
  ++place->users;
  place->last_used = ++clock_;
  return true;
}

void AdapterPlaces::ReportWaiting() {
  metrics_.SetWaitingForAdapters(static_cast<int>(waiting_.size()));
}

}  // namespace nibble
