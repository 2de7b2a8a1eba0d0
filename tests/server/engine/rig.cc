#include "tests/server/engine/rig.h"

#include <algorithm>

#include "base/math.h"
#include "tests/support/status.h"

namespace nibble::test {

std::vector<TokenId> Prompt(int length, int theme) {
  std::vector<TokenId> prompt;
  for (int i = 0; i < length; ++i) prompt.push_back(RandomWord(Mix(theme), i) % 256);
  return prompt;
}

TokenRequest Request(RequestId id, int prompt_length, int max_tokens, int priority) {
  return {.id = id,
          .prompt = Prompt(prompt_length, id),
          .priority = priority,
          .max_tokens = max_tokens,
          .logprobs = true};
}

Rig::Rig(const Capacity& capacity, bool prefix_cache, int vocabulary_size, int paced_step_tokens)
    : backend(capacity, vocabulary_size), scheduler_(capacity, prefix_cache, paced_step_tokens) {}

void Rig::Audit() const {
  ASSERT_OK(scheduler_.Audit());
  ASSERT_EQ(load().running + load().waiting, live_.size());
}

void Rig::Add(TokenRequest request, const std::string& salt) {
  request.prefix_keys =
      MakePrefixKeys(request.prompt, salt, backend.capacity().page_tokens, "", request.images);
  ASSERT_OK(CheckRequest(request, backend.capacity(), backend.info().vocabulary_size));
  expected_[request.id] = backend.Expected(request);
  live_.insert(request.id);
  scheduler_.Add(std::move(request));
  Audit();
}

void Rig::Cancel(RequestId id) {
  scheduler_.Cancel(id);
  EXPECT_TRUE(outputs[id].IsPrefixOf(expected_[id])) << "request " << id;
  live_.erase(id);
  Audit();
}

void Rig::Pause(RequestId id) {
  scheduler_.Pause(id);
  Audit();
}

void Rig::Resume(RequestId id) {
  scheduler_.Resume(id);
  Audit();
}

void Rig::TakeMaskTasks() {
  for (const auto& task : scheduler_.TakeMaskTasks()) mask_tasks_.push_back(task);
}

bool Rig::MakeMask() {
  if (mask_tasks_.empty()) return false;
  mask_tasks_.front()->Run();
  EXPECT_FALSE(scheduler_.MaskMade(mask_tasks_.front()->id()));
  mask_tasks_.pop_front();
  Audit();
  return true;
}

bool Rig::MakePixels() {
  if (pixel_tasks_.empty()) return false;
  if (const std::shared_ptr<PixelTask> task = pixel_tasks_.front().lock()) {
    task->Run();
    EXPECT_FALSE(scheduler_.PixelsMade(task->id()));
  }
  pixel_tasks_.pop_front();
  return true;
}

void Rig::MakeDraftMasks() {
  if (scheduler_.wants_drafts()) {
    ASSERT_OK_AND_ASSIGN(std::optional<MaskedDrafts> drafts, backend.Drafts());
    if (drafts) scheduler_.SetDrafts(*std::move(drafts));
  }
  for (const auto& task : scheduler_.TakeDraftMaskTasks()) task->Run();
}

void Rig::Sample() {
  if (!scheduler_.owes_masks()) return;
  EXPECT_OK(backend.Sample(scheduler_.TakeMasks()));
  Audit();
}

std::string Rig::Start() {
  Sample();
  const StepPlan* plan = scheduler_.Plan(SteadyTime());
  TakeMaskTasks();
  for (const auto& task : scheduler_.TakePixelTasks()) pixel_tasks_.push_back(task);
  Audit();
  if (!plan) return "";
  plan_ = *plan;
  EXPECT_OK(backend.Forward(plan_));
  int drafts = 0;
  std::string rows;
  for (const StepRow& row : plan_.rows) {
    absl::StrAppend(&rows, rows.empty() ? "" : " ", row.position);
    if (row.slack > 0) absl::StrAppend(&rows, "~", row.slack);
    absl::StrAppend(&rows, "+", row.tokens.size());
    if (row.drafts > 0) absl::StrAppend(&rows, "d", row.drafts);
    drafts = std::max(drafts, row.drafts);
    computed_tokens += std::ssize(row.tokens);
  }
  if (const auto& piece = plan_.tower) {
    absl::StrAppend(&rows, rows.empty() ? "t" : " t", piece->begin, "-", piece->end);
  }
  outstanding_.push_back(1 + draft_seconds * drafts);
  return rows;
}

void Rig::Finish() {
  const double seconds = outstanding_.front();
  outstanding_.pop_front();
  if (outstanding_.empty()) Sample();
  ASSERT_OK_AND_ASSIGN(std::optional<StepResult> result, backend.Wait(absl::InfiniteFuture()));
  for (const RequestUpdate& update : scheduler_.Commit(*std::move(result), seconds)) {
    const RequestId id = update.id;
    ASSERT_TRUE(live_.contains(id)) << "request " << id;
    EXPECT_EQ(cached_tokens.emplace(id, update.cached_tokens).first->second, update.cached_tokens);
    outputs[id].Append(update);
    if (update.tokens.size() > 1) runs.push_back(update);
    if (!update.finish) continue;
    EXPECT_TRUE(outputs[id] == expected_[id]) << "request " << id;
    live_.erase(id);
    finish_order.push_back(id);
  }
  TakeMaskTasks();
  Audit();
}

std::string Rig::Step() {
  const std::string rows = Start();
  if (!rows.empty()) Finish();
  return rows;
}

void Rig::Drain() {
  for (int turn = 0; !testing::Test::HasFailure(); ++turn) {
    ASSERT_LT(turn, 100'000) << "the scheduler makes no progress";
    if (MakeMask()) continue;
    MakeDraftMasks();
    if (outstanding() < Backend::kMaxOutstanding && !Start().empty()) continue;
    if (MakePixels()) continue;
    if (outstanding_.empty()) break;
    Finish();
  }
  EXPECT_THAT(live_, testing::IsEmpty());
  EXPECT_EQ(load().cache_usage, 0);
}

}  // namespace nibble::test
