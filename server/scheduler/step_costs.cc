#include "server/scheduler/step_costs.h"

#include <algorithm>
#include <cstdlib>

#include "base/math.h"

namespace nibble {
namespace {

// The median of this many samples withstands one outlier.
constexpr int kEnoughSamples = 3;
// A cell is forgotten after this many steps of its load without it, so that no error lasts.
constexpr int kCellLifetime = 1024;
// A load's unit is measured afresh after this many steps of other loads.
constexpr int kUnitLifetime = 64;

// A GPU pads a step's rows to 1, 2, 4 or a multiple of 8, so no load spans two of its sizes.
int LoadKey(int rows) { return rows <= 8 ? rows : CeilDiv(rows, 8) * 8; }

// Whether two steps would take about the same time, if they had the same drafts.
bool AreAlike(const DecodeStep& a, const DecodeStep& b) {
  constexpr int kShortContext = 1024;  // Up to here the weights take most of a step's time.
  const auto near = [](int64_t x, int64_t y) { return 10 * std::abs(x - y) <= std::max(x, y); };
  return near(a.rows, b.rows) && near(a.context + kShortContext, b.context + kShortContext);
}

// The time that drafts add to a plain step's 1, roughly as for a dense model on an H100: a tenth
// for verifying at all, a little for each draft, and then the arithmetic of the further positions.
double TypicalExcess(int rows, int drafts) {
  constexpr double kPositionsOfOneRead = 128;  // They take as long as reading the weights does.
  const double arithmetic = 1 + rows * drafts / (kPositionsOfOneRead + rows);
  return (1.1 + 0.03 * drafts) * arithmetic - 1;
}

}  // namespace

double StepCosts::Samples::Median() const {
  std::array<double, kKept> sorted = values_;
  const int64_t size = std::min<int64_t>(count_, kKept);
  std::nth_element(sorted.begin(), sorted.begin() + (size - 1) / 2, sorted.begin() + size);
  return sorted[(size - 1) / 2];
}

StepCosts::Load::Load() : plain_steps_due(kEnoughSamples) {
  for (int i = 0; i < kEnoughSamples; ++i) cells[0].units.Add(1);
}

double StepCosts::Load::Units(int rows, int drafts) const {
  const Cell& cell = cells[drafts];
  if (cell.measured()) return cell.units.Median();
  // A first step is often slow, so it cannot rule its cell out alone.
  const double guess = GuessUnits(rows, drafts);
  return cell.units.count() == 0 ? guess : std::min(guess, cell.units.Median());
}

// Scales the excess of the nearest measured cell, by the lower of two rules.
double StepCosts::Load::GuessUnits(int rows, int drafts) const {
  int nearest = 0;
  for (int other = 1; other <= kMaxDrafts; ++other) {
    if (!cells[other].measured()) continue;
    if (nearest == 0 || std::abs(other - drafts) < std::abs(nearest - drafts)) nearest = other;
  }
  const double plain = cells[0].units.Median();
  if (nearest == 0) return plain * (1 + TypicalExcess(rows, drafts));
  const double excess = std::max(cells[nearest].units.Median() - plain, 0.0);
  return plain + excess * std::min(static_cast<double>(drafts) / nearest,
                                   TypicalExcess(rows, drafts) / TypicalExcess(rows, nearest));
}

void StepCosts::Load::ForgetUnusedCells() {
  for (int drafts = 0; drafts <= kMaxDrafts; ++drafts) {
    Cell& cell = cells[drafts];
    if (steps - cell.used_at <= kCellLifetime) continue;
    cell.used_at = steps;
    if (drafts == 0) {
      plain_steps_due = kEnoughSamples;
    } else {
      cell.units = {};
    }
  }
}

void StepCosts::Record(const DecodeStep& step, double seconds) {
  seconds = std::max(seconds, 1e-9);
  Load& load = loads_[LoadKey(step.rows)];
  if (++steps_ - load.last_at > kUnitLifetime || !AreAlike(step, load.last)) load.unit = {};
  load.last = step;
  load.last_at = steps_;
  Cell& cell = load.cells[step.drafts];
  cell.used_at = ++load.steps;
  load.ForgetUnusedCells();
  if (step.drafts == 0 && load.plain_steps_due > 0) --load.plain_steps_due;

  if (load.unit.count() >= kEnoughSamples && step.drafts != load.anchor) {
    cell.units.Add(seconds / load.unit.Median());
    if (++load.steps_off_anchor >= Samples::kKept && cell.measured()) load.anchor = step.drafts;
  } else if (cell.measured()) {
    load.unit.Add(seconds / cell.units.Median());
    load.anchor = step.drafts;
    load.steps_off_anchor = 0;
  } else {
    load.plain_steps_due = kEnoughSamples;  // There is nothing to compare this step with.
  }
}

const StepCosts::Load& StepCosts::LoadOf(int rows) const {
  const auto found = loads_.find(LoadKey(rows));
  return found == loads_.end() ? unseen_ : found->second;
}

double StepCosts::Cost(int rows, int drafts) const {
  const Load& load = LoadOf(rows);
  return std::max(load.Units(rows, drafts) / load.Units(rows, 0), 1.0);
}

bool StepCosts::WantsPlainStep(int rows) const { return LoadOf(rows).plain_steps_due > 0; }

}  // namespace nibble
