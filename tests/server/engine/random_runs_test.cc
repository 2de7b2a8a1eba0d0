// Seeded runs of everything at once. The rig audits each call and checks each output.
#include <algorithm>
#include <array>

#include "base/math.h"
#include "tests/server/engine/fake_constraint.h"
#include "tests/server/engine/rig.h"
#include "tests/support/status.h"

namespace nibble::test {
namespace {

// Small, so that stop tokens are often sampled.
constexpr int kVocabulary = 24;

// Unlike the standard distributions, it gives the same runs with every compiler.
class Dice {
 public:
  explicit Dice(uint64_t seed) : key_(Mix(seed)) {}
  int Between(int low, int high) { return low + RandomWord(key_, throws_++) % (high - low + 1); }
  bool OneIn(int n) { return Between(1, n) == 1; }

 private:
  uint64_t key_, throws_ = 0;
};

Capacity RandomCapacity(Dice& dice) {
  Capacity capacity{.pages = dice.Between(2, dice.OneIn(4) ? 60 : 14),
                    .page_tokens = dice.Between(1, 5),
                    .slots = dice.Between(1, 6),
                    .max_context = dice.Between(8, 60)};
  capacity.max_batch_tokens = capacity.slots + dice.Between(0, 20);
  if (dice.OneIn(3)) capacity.attended_position_cost = dice.Between(1, 30) / 100.0;
  if (dice.OneIn(3)) capacity.scored_position_cost = dice.Between(1, 4);
  return capacity;
}

// Up to four groups, with windows on either side of a page's length and of a chunk's. The cache is
// often just enough for one sequence, or too small for even that.
Capacity RandomCapacityWithGroups(Dice& dice) {
  Capacity capacity = RandomCapacity(dice);
  capacity.page_tokens = dice.Between(1, 4);
  capacity.max_context = dice.Between(20, 90);
  capacity.max_batch_tokens = capacity.slots + dice.Between(0, dice.OneIn(4) ? 20 : 6);
  capacity.groups.resize(dice.Between(1, 4));
  for (CacheGroup& group : capacity.groups) {
    group = {.window = dice.OneIn(4) ? 0 : dice.Between(2, dice.OneIn(2) ? 5 : 24),
             .page_scale = dice.OneIn(3) ? dice.Between(2, 3) : 1,
             .attention_share = 1.0 / capacity.groups.size()};
  }
  const int one_sequence = capacity.PagesOfSequence(dice.Between(8, capacity.max_context));
  capacity.pages = one_sequence + (dice.OneIn(3) ? 0 : dice.Between(0, 2 * one_sequence));
  return capacity;
}

Capacity RandomDeterministicCapacity(Dice& dice) {
  Capacity capacity = dice.OneIn(2) ? RandomCapacity(dice) : RandomCapacityWithGroups(dice);
  capacity.deterministic = true;
  return capacity;
}

// Any of those with recurrent layers, and room for anything from one sequence to many snapshots.
Capacity RandomCapacityWithStates(Dice& dice) {
  Capacity capacity = dice.OneIn(3) ? RandomCapacityWithGroups(dice) : RandomCapacity(dice);
  capacity.deterministic = dice.OneIn(3);
  capacity.state_pages = dice.Between(1, 3);
  capacity.state_chunk = dice.OneIn(2) ? capacity.page_tokens : dice.Between(1, 4);
  capacity.max_batch_tokens = std::max(capacity.max_batch_tokens, capacity.CutTokens());
  capacity.pages += capacity.state_pages * dice.Between(1, dice.OneIn(2) ? 3 : 16);
  return capacity;
}

// Any of those with a drafter.
Capacity RandomCapacityWithDrafts(Dice& dice) {
  const std::array kinds = {RandomCapacity, RandomCapacityWithGroups, RandomDeterministicCapacity,
                            RandomCapacityWithStates, RandomCapacityWithStates};
  Capacity capacity = kinds[dice.Between(0, kinds.size() - 1)](dice);
  for (int count = dice.Between(1, 3); count <= kMaxDrafts; count += dice.Between(1, 12)) {
    capacity.draft_counts.push_back(count);
  }
  capacity.drafts_are_fixed = !dice.OneIn(3);
  capacity.draft_positions = dice.Between(4, 40);
  return capacity;
}

// Any of those with a tower, whose pages are often too few for all of a prompt's images.
Capacity RandomCapacityWithImages(Dice& dice) {
  const std::array kinds = {RandomCapacity,           RandomCapacityWithGroups,
                            RandomCapacityWithGroups, RandomDeterministicCapacity,
                            RandomCapacityWithStates, RandomCapacityWithDrafts};
  Capacity capacity = kinds[dice.Between(0, kinds.size() - 1)](dice);
  ImageCapacity& tower = capacity.images;
  tower = {.max_tokens = dice.OneIn(2) ? 6 : 20,
           .stages = dice.Between(1, 3),
           .unit_cost = dice.Between(1, 10) / 10.0,
           .two_way = capacity.state_pages == 0 && dice.OneIn(2),
           .grid_positions = true};
  // A row that may not be cut needs all its images at once.
  tower.pages = 4 + 2 * capacity.CutTokens() + dice.Between(0, 8);
  if (tower.two_way) {
    const int needed = capacity.PagesOfSequence(capacity.LongestSequence());
    capacity.max_batch_tokens =
        std::max(capacity.max_batch_tokens, tower.max_tokens + capacity.slots);
    capacity.pages = std::max(capacity.pages, needed);
  }
  return capacity;
}

// Adds images after those of `earlier` that lie in the start which the two prompts share.
void AddImages(const TokenRequest& earlier, int most_tokens, Dice& dice, TokenRequest& request) {
  const int shared =
      std::ranges::mismatch(earlier.prompt, request.prompt).in1 - earlier.prompt.begin();
  int position = 0;
  for (const PromptImage& image : earlier.images) {
    if (image.end() > shared || dice.OneIn(8)) break;
    request.images.push_back(image);
    position = image.end();
  }
  while (!dice.OneIn(4)) {
    const int identity = dice.Between(0, 39);
    const ImageGrid grid = {1 + identity % 4, 1 + identity % 5};
    const PromptImage image = FakeImage(position + dice.Between(0, 8), grid, identity);
    if (grid.tokens() > most_tokens || image.end() > request.prompt.size()) continue;
    request.images.push_back(image);
    position = image.end();
  }
}

// Half of the prompts begin with some of `earlier`, a past prompt and its output.
TokenRequest RandomRequest(RequestId id, int limit, std::vector<TokenId> earlier, Dice& dice) {
  const auto token = [&] { return dice.Between(0, kVocabulary - 1); };
  TokenRequest request{.id = id, .prompt = std::move(earlier)};
  const int length = dice.Between(1, dice.OneIn(3) ? limit : CeilDiv(limit, 3));
  request.prompt.resize(dice.OneIn(2) ? std::min<int>(length, request.prompt.size()) : 0);
  while (request.prompt.size() < length) request.prompt.push_back(token());

  if (dice.OneIn(2)) request.priority = dice.Between(-1, 1);
  if (dice.OneIn(2)) request.sampling = {.temperature = 1, .seed = id};
  if (dice.OneIn(5)) request.sampling.repetition_penalty = 1.5;
  if (dice.OneIn(5)) request.sampling.presence_penalty = 1;
  if (dice.OneIn(5)) request.sampling.frequency_penalty = 1;
  if (dice.OneIn(5)) request.logit_bias = {{token(), 1}};
  if (!dice.OneIn(4)) request.max_tokens = dice.Between(0, 20);
  if (dice.OneIn(3)) request.min_tokens = dice.Between(1, 12);
  if (dice.OneIn(3)) request.stop_tokens = {token(), token()};
  request.eos_tokens = {0};
  request.ignore_eos = dice.OneIn(3);
  request.logprobs = !dice.OneIn(4);
  request.prompt_logprobs = dice.OneIn(4);
  request.top_logprobs = dice.Between(0, 2);
  return request;
}

struct Seen {
  int64_t finished = 0, cancelled = 0, preemptions = 0, cached_tokens = 0, dropped_rows = 0;
  int64_t unseen_tokens = 0, recomputed_outputs = 0, masked_rows = 0, late_masks = 0;
  // Past a window: rows, first rows after a hit, and first rows after a preemption.
  int64_t slid_rows = 0, slid_hits = 0, slid_resumes = 0;
  // Snapshots within a row and at its start. First rows that read one, and that take its pages.
  int64_t inner_snapshots = 0, start_snapshots = 0, state_hits = 0, taken_snapshots = 0;
  int64_t state_resumes = 0, repeats = 0;
  // Rows with drafts: in all, by the policy's choice, past a window, and that begin at a snapshot.
  int64_t drafted_rows = 0, chosen_rows = 0, slid_drafts = 0, drafts_at_snapshots = 0;
  int64_t slack_rows = 0, slack_beside_prompts = 0;
  // Updates of several tokens: in all, under a mask, and that end on a token.
  int64_t runs = 0, masked_runs = 0, ending_runs = 0;
  int64_t large_steps = 0;
  // Pieces that go on with an image. Rows with images: in all, and first ones that begin inside
  // one.
  int64_t later_pieces = 0, image_rows = 0, hits_inside_images = 0, drafts_after_images = 0;
};

void Count(const StepPlan& plan, const Capacity& capacity, Seen& seen) {
  seen.later_pieces += plan.tower && plan.tower->begin > 0;
  for (const StepRow& row : plan.rows) {
    const int end = row.position + row.tokens.size();
    seen.unseen_tokens += row.tokens[0] == kLastSampled;
    seen.masked_rows += row.masked;
    seen.recomputed_outputs += row.tokens.size() > 1 && end > row.prompt_length;
    const bool is_first = std::ranges::count(plan.resets, row.slot, &SlotReset::slot) > 0;
    seen.image_rows += !row.images.empty();
    seen.hits_inside_images +=
        is_first && !row.images.empty() && row.images[0].position < row.position;
    seen.drafts_after_images += row.drafts > 0 && row.rope_offset < 0;
    seen.inner_snapshots += !row.state.snapshot.empty();
    (is_first ? seen.state_hits : seen.start_snapshots) += !row.state.from.empty();
    seen.taken_snapshots += is_first && row.position > 0 && row.state.from.empty();
    seen.state_resumes += is_first && row.position > row.prompt_length;
    seen.repeats += row.state.repeats;
    seen.drafted_rows += row.drafts > 0;
    seen.chosen_rows += row.drafts > 0 && !capacity.drafts_are_fixed;
    seen.drafts_at_snapshots += row.drafts > 0 && !row.state.from.empty();
    seen.slack_rows += row.slack > 0;
    seen.slack_beside_prompts += row.slack > 0 && !plan.resets.empty();
    if (std::ranges::none_of(capacity.groups, [&](const CacheGroup& group) {
          return capacity.FirstPage(group, row.position) > 0;
        })) {
      continue;
    }
    ++seen.slid_rows;
    seen.slid_drafts += row.drafts > 0;
    seen.slid_hits += is_first;
    seen.slid_resumes += is_first && end > row.prompt_length;
  }
}

void RunOnce(int seed, Capacity (*make_capacity)(Dice&), int turns, Seen& seen, bool masks = false,
             bool large_steps = false) {
  Dice dice(seed);
  Capacity capacity = make_capacity(dice);
  const int paced_tokens = capacity.max_batch_tokens;
  if (large_steps) capacity.max_batch_tokens *= dice.Between(2, 6);
  Rig rig(capacity, /*prefix_cache=*/!dice.OneIn(5), kVocabulary, paced_tokens);
  const int depth = dice.OneIn(4) ? 1 : Backend::kMaxOutstanding;
  std::vector<TokenRequest> requests(1);  // By id. Id 0 is never a request's.
  std::set<RequestId> paused, constrained;
  const bool drafts = !capacity.draft_counts.empty(), images = capacity.images.pages > 0;
  if (drafts) {
    rig.backend.SetDrafter({.percent_right = dice.Between(2, 10) * 10, .guesses = dice.OneIn(2)});
  }

  for (int turn = 0; turn < turns && !testing::Test::HasFailure(); ++turn) {
    while (masks && dice.OneIn(3)) rig.MakeMask();
    while (images && dice.OneIn(2)) rig.MakePixels();
    if (masks && drafts && !dice.OneIn(4)) rig.MakeDraftMasks();
    const int newest = requests.size() - 1;
    const RequestId recent = dice.Between(std::max(0, newest - 5), newest);
    const int action = dice.Between(0, 99);
    if (action < 14) {
      std::vector<TokenId> earlier = requests[recent].prompt;
      for (TokenId token : rig.outputs[recent].token_ids()) earlier.push_back(token);
      TokenRequest request = RandomRequest(newest + 1, capacity.LongestSequence(), earlier, dice);
      if (masks && !dice.OneIn(3)) {
        request.constraint = std::make_shared<FakeConstraint>(kVocabulary);
        constrained.insert(request.id);
        request.min_tokens = 0;
        request.ignore_eos = false;
      }
      if (images) AddImages(requests[recent], capacity.images.max_tokens, dice, request);
      requests.push_back(request);
      rig.Add(request, dice.OneIn(5) ? "salt" : "");
    } else if (action < 17) {
      seen.cancelled += rig.live().contains(recent);
      rig.Cancel(recent);
    } else if (action < 21) {
      rig.Pause(recent);
      paused.insert(recent);
    } else if (action < 28) {
      rig.Resume(recent);
      paused.erase(recent);
    } else if (rig.outstanding() == depth || (rig.outstanding() > 0 && action < 36)) {
      rig.Finish();
    } else if (!rig.Start().empty()) {
      Count(rig.plan(), capacity, seen);
      int tokens = 0;
      for (const StepRow& row : rig.plan().rows) tokens += row.tokens.size();
      if (tokens <= paced_tokens) continue;
      ++seen.large_steps;
      for (const StepRow& row : rig.plan().rows) EXPECT_NE(row.tokens[0], kLastSampled);
    } else if (rig.outstanding() == 0 && !rig.masks_are_due() && !rig.pixels_are_due()) {
      // The engine would go to sleep here.
      EXPECT_TRUE(std::ranges::includes(paused, rig.live()));
    }
  }
  for (RequestId id : paused) rig.Resume(id);
  rig.Drain();

  seen.finished += rig.finish_order.size();
  seen.preemptions += rig.counts().preemptions;
  seen.cached_tokens += rig.counts().cached_tokens;
  seen.dropped_rows += rig.counts().dropped_rows;
  seen.late_masks += rig.counts().late_masks;
  for (const RequestUpdate& run : rig.runs) {
    ++seen.runs;
    seen.masked_runs += constrained.contains(run.id);
    seen.ending_runs += run.finish && run.finish != FinishReason::kLength;
  }
}

TEST(RandomRuns, GiveTheModelsOutputsAndLeakNothing) {
  constexpr int kRuns = 5000;
  Seen seen;
  for (int seed = 0; seed < kRuns; ++seed) {
    RunOnce(seed, RandomCapacity, /*turns=*/120, seen);
    ASSERT_FALSE(HasFailure()) << "seed " << seed;
  }
  // The runs prove something only if they often took the hard paths.
  for (const int64_t count : {seen.finished, seen.cancelled, seen.preemptions, seen.cached_tokens,
                              seen.dropped_rows, seen.unseen_tokens, seen.recomputed_outputs}) {
    EXPECT_GT(count, kRuns);
  }
}

TEST(RandomRuns, DoSoWithCacheGroups) {
  constexpr int kRuns = 1500;
  Seen seen;
  for (int seed = 0; seed < kRuns; ++seed) {
    RunOnce(seed, RandomCapacityWithGroups, /*turns=*/400, seen);
    ASSERT_FALSE(HasFailure()) << "seed " << seed;
  }
  for (const int64_t count :
       {seen.finished, seen.preemptions, seen.dropped_rows, seen.unseen_tokens,
        seen.recomputed_outputs, seen.slid_rows, seen.slid_hits}) {
    EXPECT_GT(count, kRuns);
  }
  EXPECT_GT(seen.slid_resumes, kRuns / 10);
}

TEST(RandomRuns, DoSoWhereEachPositionMustKeepItsFormOfAttention) {
  constexpr int kRuns = 1500;
  Seen seen;
  for (int seed = 0; seed < kRuns; ++seed) {
    RunOnce(seed, RandomDeterministicCapacity, /*turns=*/300, seen);
    ASSERT_FALSE(HasFailure()) << "seed " << seed;
  }
  for (const int64_t count : {seen.finished, seen.preemptions, seen.cached_tokens,
                              seen.recomputed_outputs, seen.slid_rows}) {
    EXPECT_GT(count, kRuns);
  }
  EXPECT_GT(seen.slid_hits, kRuns / 10);
}

TEST(RandomRuns, DoSoWithMasksThatAreOftenLate) {
  constexpr int kRuns = 1500;
  const std::array kinds = {RandomCapacity, RandomCapacityWithGroups, RandomDeterministicCapacity};
  Seen seen;
  for (int seed = 0; seed < kRuns; ++seed) {
    RunOnce(seed, kinds[seed % kinds.size()], /*turns=*/300, seen, /*masks=*/true);
    ASSERT_FALSE(HasFailure()) << "seed " << seed;
  }
  for (const int64_t count :
       {seen.finished, seen.preemptions, seen.cached_tokens, seen.dropped_rows, seen.slid_rows,
        seen.late_masks, seen.masked_rows - seen.late_masks}) {
    EXPECT_GT(count, kRuns);
  }
}

TEST(RandomRuns, DoSoWithRecurrentStates) {
  constexpr int kRuns = 1500;
  Seen seen;
  for (int seed = 0; seed < kRuns; ++seed) {
    RunOnce(seed, RandomCapacityWithStates, /*turns=*/300, seen, /*masks=*/seed % 2 == 0);
    ASSERT_FALSE(HasFailure()) << "seed " << seed;
  }
  for (const int64_t count : {seen.finished, seen.cancelled, seen.preemptions, seen.dropped_rows,
                              seen.unseen_tokens, seen.recomputed_outputs, seen.slid_rows,
                              seen.inner_snapshots, seen.start_snapshots, seen.repeats}) {
    EXPECT_GT(count, kRuns);
  }
  for (const int64_t count :
       {seen.state_hits, seen.slid_hits, seen.taken_snapshots, seen.state_resumes}) {
    EXPECT_GT(count, kRuns / 100);
  }
}

TEST(RandomRuns, DoSoWithDraftsThatAreAcceptedAtRandom) {
  constexpr int kRuns = 2000;
  Seen seen;
  for (int seed = 0; seed < kRuns; ++seed) {
    RunOnce(seed, RandomCapacityWithDrafts, /*turns=*/300, seen, /*masks=*/seed % 2 == 0);
    ASSERT_FALSE(HasFailure()) << "seed " << seed;
  }
  for (const int64_t count : {seen.finished, seen.cancelled, seen.preemptions, seen.cached_tokens,
                              seen.dropped_rows, seen.late_masks, seen.drafted_rows,
                              seen.chosen_rows, seen.slid_drafts, seen.slack_rows, seen.runs}) {
    EXPECT_GT(count, kRuns);
  }
  for (const int64_t count : {seen.drafts_at_snapshots, seen.slack_beside_prompts, seen.repeats,
                              seen.masked_runs, seen.ending_runs}) {
    EXPECT_GT(count, kRuns / 10);
  }
}

TEST(RandomRuns, DoSoWithImages) {
  constexpr int kRuns = 1500;
  Seen seen;
  for (int seed = 0; seed < kRuns; ++seed) {
    RunOnce(seed, RandomCapacityWithImages, /*turns=*/300, seen, /*masks=*/seed % 3 == 0);
    ASSERT_FALSE(HasFailure()) << "seed " << seed;
  }
  for (const int64_t count : {seen.finished, seen.cancelled, seen.preemptions, seen.cached_tokens,
                              seen.slid_rows, seen.later_pieces, seen.image_rows}) {
    EXPECT_GT(count, kRuns);
  }
  for (const int64_t count : {seen.hits_inside_images, seen.drafts_after_images})
    EXPECT_GT(count, kRuns / 20);
}

TEST(RandomRuns, DoSoWithLargeSteps) {
  constexpr int kRuns = 1000;
  const std::array kinds = {RandomCapacityWithGroups, RandomCapacityWithGroups,
                            RandomDeterministicCapacity, RandomCapacityWithStates,
                            RandomCapacityWithDrafts};
  Seen seen;
  for (int seed = 0; seed < kRuns; ++seed) {
    RunOnce(seed, kinds[seed % kinds.size()], /*turns=*/300, seen, /*masks=*/seed % 2 == 0,
            /*large_steps=*/true);
    ASSERT_FALSE(HasFailure()) << "seed " << seed;
  }
  for (const int64_t count : {seen.finished, seen.preemptions, seen.slid_rows, seen.large_steps}) {
    EXPECT_GT(count, kRuns);
  }
}

}  // namespace
}  // namespace nibble::test
