// When a vision tower is left out for lack of memory.
#include "backend/runtime/startup/tower_choice.h"

#include <gtest/gtest.h>

#include "backend/cpu/load.h"
#include "tests/support/files.h"
#include "tests/support/status.h"

namespace nibble::test {
namespace {

// The model has a context of 1,000 tokens without its tower.
absl::Status Choose(const absl::StatusOr<MemoryPlan>& with_tower) {
  const std::unique_ptr<Checkpoint> checkpoint = OpenCheckpoint({DataPath("vision/qwen3.5")});
  ASSIGN_OR_RETURN(const ModelSpec spec, LoadModelSpec(*checkpoint));
  const auto plan_with = [&](const TowerSizes& tower) -> absl::StatusOr<MemoryPlan> {
    if (tower.weight_bytes > 0) return with_tower;
    return MemoryPlan{.context = 1000};
  };
  return ChooseTower({}, CpuProfile(), *checkpoint, spec, plan_with).status();
}

TEST(TowerChoiceTest, ATowerMayTakeAQuarterOfTheContext) {
  EXPECT_TRUE(Choose(MemoryPlan{.context = 750}).ok());
  EXPECT_THAT(Choose(MemoryPlan{.context = 749}), FailsWith("a context of only 749 tokens"));
}

TEST(TowerChoiceTest, ALackOfMemoryIsTheTowersFault) {
  EXPECT_THAT(Choose(absl::ResourceExhaustedError("no room")),
              FailsWith("the vision tower does not fit: no room"));
}

}  // namespace
}  // namespace nibble::test
