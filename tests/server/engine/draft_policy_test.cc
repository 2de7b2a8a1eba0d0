// The choice of drafts, on simulated machines. No test here reads a clock.
#include "server/scheduler/draft_policy.h"

#include <gtest/gtest.h>

#include <algorithm>
#include <functional>
#include <optional>
#include <vector>

#include "base/math.h"

namespace nibble::test {
namespace {

constexpr int kAnswer = 256;

// A step's time, as a multiple of a plain step's with as many rows.
using Machine = double (*)(int rows, int drafts);

double Dense(int rows, int drafts) {
  if (drafts == 0) return 1;
  return (1.12 + 0.02 * drafts) * std::max(rows * (1 + drafts), 64) / std::max(rows, 64);
}
double Mixture(int rows, int drafts) { return std::max(Dense(rows, drafts), 1 + 0.25 * drafts); }
double Cpu(int /*rows*/, int drafts) { return 1 + 0.85 * drafts; }

// The chance that the draft for a position of the answer is right.
using Text = std::function<double(int position)>;

Text Steady(double chance) {
  return [chance](int) { return chance; };
}

// A server whose callers ask for answers of one length together. It plans a step ahead.
class Simulation {
 public:
  Simulation(Machine machine, bool guesses) : machine_(machine), guesses_(guesses) {}

  // Returns the tokens a second, as a multiple of those without drafts.
  double SpeedUp(int rows, const Text& text, int length = kAnswer) {
    return Run(rows, text, length, std::nullopt);
  }
  // The same with the best fixed number of drafts.
  double BestSpeedUp(int rows, const Text& text, int length) const {
    double best = 1;
    for (const int drafts : capacity_.draft_counts) {
      if (drafts > capacity_.MostDrafts(rows)) break;
      best = std::max(best, Simulation(machine_, guesses_).Run(rows, text, length, drafts));
    }
    return best;
  }

  // What else makes a step longer: it gets the number of the step and its rows' context.
  std::function<double(int step, int64_t context)> slowdown = [](int, int64_t) { return 1.0; };
  int prompt_length = 512;
  std::vector<int> drafts_at;  // Of the last step that began at each position, or else -1.

 private:
  struct Step {
    int drafts;
    std::vector<DraftPolicy::Row> rows;
  };

  double Luck() { return RandomWord(7, throws_++) % 10'000 / 1e4; }

  double Run(int rows, const Text& text, int length, std::optional<int> fixed) {
    std::vector<double> scores(rows, policy_.score_of_new_request());
    const auto plan = [&] {
      Step step;
      for (const double score : scores) step.rows.push_back({Acceptance::GradeOf(score), 100});
      step.drafts = fixed ? *fixed : policy_.Choose(step.rows);
      return step;
    };
    drafts_at.assign(length, -1);
    int tokens = 0;
    double time = 0;
    for (Step step = plan(); tokens < rows * length;) {
      const Step next = plan();
      const int position = tokens / rows;
      drafts_at[position] = step.drafts;
      for (int i = 0; i < rows; ++i) {
        int accepted = 0;
        while (accepted < step.drafts && Luck() < text(position + accepted)) ++accepted;
        tokens += 1 + accepted;
        if (step.drafts > 0) {
          policy_.RecordDrafts(step.rows[i].grade, step.drafts, accepted, scores[i]);
        } else if (guesses_) {
          policy_.RecordGuess(step.rows[i].grade, Luck() < text(position), scores[i]);
        }
      }
      const double cost = machine_(rows, step.drafts), jitter = 0.98 + 0.04 * Luck();
      const int64_t context = int64_t{rows} * (prompt_length + position);
      policy_.RecordStep({rows, step.drafts, context},
                         0.002 * cost * jitter * slowdown(steps_++, context));
      time += cost;
      step = next;
    }
    return tokens / (rows * time);
  }

  const Capacity capacity_{.draft_counts = {1, 3, 7}, .draft_positions = 512};
  const Machine machine_;
  const bool guesses_;
  DraftPolicy policy_{capacity_};
  uint64_t throws_ = 0;
  int steps_ = 0;
};

TEST(DraftPolicy, LosesLittleWhenNoDraftIsAccepted) {
  for (const Machine machine : {Dense, Mixture, Cpu}) {
    for (const int rows : {1, 8, 128}) {
      SCOPED_TRACE(testing::Message() << rows << " rows, at a cost of " << machine(rows, 1));
      Simulation probing(machine, /*guesses=*/false), guessing(machine, /*guesses=*/true);
      EXPECT_GT(probing.SpeedUp(rows, Steady(0)), 0.985);
      for (int i = 0; i < 8; ++i) EXPECT_GT(probing.SpeedUp(rows, Steady(0)), 0.992);
      EXPECT_EQ(guessing.SpeedUp(rows, Steady(0)), 1);
    }
  }
}

TEST(DraftPolicy, LosesLittleWhenAcceptedDraftsDoNotPay) {
  for (const bool guesses : {false, true}) {
    for (const auto& [machine, rows, chance] :
         {std::tuple{&Dense, 128, 0.8}, {Dense, 1, 0.1}, {Mixture, 1, 0.15}, {Cpu, 1, 0.5}}) {
      SCOPED_TRACE(testing::Message() << rows << " rows, " << chance << ", " << guesses);
      Simulation server(machine, guesses);
      EXPECT_GT(server.SpeedUp(rows, Steady(chance)), rows == 1 ? 0.95 : 0.985);
      EXPECT_GT(server.SpeedUp(rows, Steady(chance), 4000), 0.985);
    }
  }
}

TEST(DraftPolicy, ComesNearTheBestFixedNumber) {
  for (const Machine machine : {Dense, Mixture, Cpu}) {
    for (const int rows : {1, 8, 32}) {
      for (const double chance : {0.4, 0.7, 0.95}) {
        Simulation server(machine, /*guesses=*/false);
        EXPECT_GT(server.SpeedUp(rows, Steady(chance), 6000),
                  0.94 * server.BestSpeedUp(rows, Steady(chance), 6000))
            << rows << " rows, " << chance << ", at a cost of " << machine(rows, 1);
      }
    }
  }
}

TEST(DraftPolicy, StartsANewRequestFromTheLastOnes) {
  Simulation server(Dense, /*guesses=*/false);
  EXPECT_GT(server.SpeedUp(1, Steady(0.8)), 2.2);
  server.SpeedUp(1, Steady(0.8));
  server.SpeedUp(1, Steady(0.8));
  EXPECT_GE(server.drafts_at[0], 3);
}

TEST(DraftPolicy, GivesUpOnARequestThatDraftsBadlyAndNoticesAGoodOneAfterIt) {
  for (const Machine machine : {Dense, Mixture}) {
    Simulation server(machine, /*guesses=*/false);
    server.SpeedUp(1, Steady(0.75), 4000);
    EXPECT_GT(server.SpeedUp(1, Steady(0)), 0.95);
    for (int i = 0; i < 4; ++i) EXPECT_GT(server.SpeedUp(1, Steady(0)), 0.975);
    EXPECT_GT(server.SpeedUp(1, Steady(0.75), 1000), 1.2);
  }
}

TEST(DraftPolicy, FollowsRunsOfCopying) {
  const Text edit = [](int position) { return position / 100 % 2 == 1 ? 1 : 0.03; };
  Simulation server(Mixture, /*guesses=*/true);
  EXPECT_GT(server.SpeedUp(1, edit, 2000), 1.2 * server.BestSpeedUp(1, edit, 2000));
  const auto most_in = [&](int begin, int end) {
    return *std::max_element(&server.drafts_at[begin], &server.drafts_at[end]);
  };
  for (int run = 500; run < 1900; run += 200) {
    EXPECT_GT(most_in(run, run + 4), 0) << run;
    EXPECT_EQ(most_in(run, run + 12), 7) << run;
    const auto after = std::span(server.drafts_at).subspan(run + 100, 8);
    EXPECT_GT(std::ranges::count(after, 0), 0) << run;
  }
}

TEST(DraftPolicy, IsNotMisledByContextsOutliersOrABusyMachine) {
  using Slowdown = std::function<double(int, int64_t)>;
  const std::vector<Slowdown> slowdowns = {
      [](int, int64_t context) { return 1 + context / 1000.0; },
      [](int step, int64_t) { return step < 2 || Mix(step) % 20 == 0 ? 30 : 1; },
      [](int step, int64_t) { return step / 700 % 2 == 0 ? 1 : 3; }};
  for (size_t i = 0; i < slowdowns.size(); ++i) {
    for (const auto& [machine, chance] : {std::pair{&Dense, 0.7}, {Mixture, 0.8}, {Cpu, 0.6}}) {
      Simulation server(machine, /*guesses=*/false);
      server.slowdown = slowdowns[i];
      for (const int prompt_length : {100, 30'000, 2000}) {
        server.prompt_length = prompt_length;
        EXPECT_GT(server.SpeedUp(1, Steady(chance), 6000),
                  0.93 * server.BestSpeedUp(1, Steady(chance), 6000))
            << "slowdown " << i << ", " << chance << ", prompt " << prompt_length;
      }
    }
  }
}

TEST(DraftPolicy, TakesTheMostThatFitsIfTheNumberIsFixed) {
  const Capacity capacity{.draft_counts = {1, 3}, .drafts_are_fixed = true, .draft_positions = 8};
  DraftPolicy policy(capacity);
  for (const auto& [rows, drafts] : {std::pair{2, 3}, {3, 1}, {5, 0}}) {
    EXPECT_EQ(policy.Choose(std::vector<DraftPolicy::Row>(rows)), drafts);
  }
}

}  // namespace
}  // namespace nibble::test
