// Cache groups: the layout, and the checkpoints with windows in caches that are far too small to
// hold every token.
#include <gmock/gmock.h>
#include <gtest/gtest.h>

#include <algorithm>
#include <set>
#include <tuple>

#include "absl/strings/str_replace.h"
#include "backend/checkpoint/checkpoint.h"
#include "backend/open/load.h"
#include "backend/runtime/cache/cache_layout.h"
#include "backend/runtime/startup/start.h"
#include "tests/backend/runtime/models.h"
#include "tests/backend/runtime/queued_device.h"
#include "tests/backend/runtime/served.h"
#include "tests/kernels/support/devices.h"
#include "tests/support/checkpoints.h"
#include "tests/support/files.h"
#include "tests/support/status.h"

namespace nibble::test {
namespace {

using testing::ElementsAre;

constexpr int kLongContext = 131072;

AttentionLayerSpec Attention(int kv_heads, int head_dim, int window = 0) {
  return {.query_heads = 16, .kv_heads = kv_heads, .head_dim = head_dim, .window = window};
}

// Every `period`-th layer is `full`.
ModelSpec Alternating(int layers, int period, const AttentionLayerSpec& sliding,
                      const AttentionLayerSpec& full) {
  ModelSpec spec;
  for (int i = 1; i <= layers; ++i) spec.layers.push_back({i % period == 0 ? full : sliding});
  return spec;
}

// Checks what must hold of any layout, and gives each group as "window/page_scale*layers".
std::vector<std::string> Groups(const ModelSpec& spec, int max_context = kLongContext) {
  const CacheLayout layout = CacheLayout::Of(spec, max_context, 64);
  std::vector<std::set<int>> slabs(layout.groups.size());
  for (size_t i = 0; i < spec.layers.size(); ++i) {
    const AttentionLayerSpec& attention = spec.layers[i].attention();
    const auto [group, slab] = layout.layers.at(i).value();
    EXPECT_LT(slab, layout.slabs);
    EXPECT_EQ(2 * attention.kv_heads * attention.head_dim * layout.groups.at(group).page_scale,
              layout.token_bytes / sizeof(Bf16));
    if (attention.cache_layer) {
      EXPECT_EQ(layout.layers[i], layout.layers[*attention.cache_layer]);
    } else {
      EXPECT_TRUE(slabs[group].insert(slab).second) << "layer " << i;
    }
  }
  std::vector<std::string> groups;
  double shares = 0;
  for (const CacheGroup& group : layout.groups) {
    const size_t layers = slabs[groups.size()].size();
    groups.push_back(absl::StrCat(group.window, "/", group.page_scale, "*", layers));
    shares += group.attention_share;
  }
  EXPECT_NEAR(shares, 1, 1e-12);
  return groups;
}

TEST(CacheLayout, EqualLayersAreOneGroup) {
  const ModelSpec llama = Alternating(32, 1, {}, Attention(8, 128));
  EXPECT_THAT(Groups(llama), ElementsAre("0/1*32"));
  EXPECT_EQ(CacheLayout::Of(llama, kLongContext, 64).PageBytes(), 64 * 128 * 1024);

  const ModelSpec mistral = Alternating(32, 1, {}, Attention(8, 128, 4096));
  EXPECT_THAT(Groups(mistral), ElementsAre("4096/1*32"));
}

TEST(CacheLayout, AWindowThatTheContextNeverLeavesIsNone) {
  const ModelSpec spec = Alternating(4, 2, Attention(1, 64, 512), Attention(1, 64));
  EXPECT_THAT(Groups(spec, 512), ElementsAre("0/1*4"));
  EXPECT_THAT(Groups(spec, 513), ElementsAre("512/1*2", "0/1*2"));
}

TEST(CacheLayout, NarrowerLayersHaveLongerPages) {
  const ModelSpec gemma4 = Alternating(30, 6, Attention(8, 256, 1024), Attention(2, 512));
  EXPECT_THAT(Groups(gemma4),
              ElementsAre("1024/1*5", "1024/1*5", "1024/1*5", "1024/1*5", "1024/1*5", "0/2*5"));
  EXPECT_DOUBLE_EQ(CacheLayout::Of(gemma4, kLongContext, 64).groups.back().attention_share,
                   10.0 / 35);
  EXPECT_THAT(Groups(Alternating(2, 2, Attention(3, 8, 5), Attention(2, 8))),
              ElementsAre("5/2*1", "0/3*1"));
}

TEST(CacheLayout, UnusedSlabsFallToTheWindows) {
  const ModelSpec gemma3 = Alternating(62, 6, Attention(16, 128, 1024), Attention(16, 128));
  EXPECT_THAT(Groups(gemma3), ElementsAre("1024/1*10", "1024/1*10", "1024/1*10", "1024/1*10",
                                          "1024/1*10", "1024/1*2", "0/1*10"));
}

TEST(CacheLayout, GroupsStayFew) {
  for (int layers = 2; layers <= 100; ++layers) {
    const ModelSpec one_full = Alternating(layers, layers, Attention(1, 8, 9), Attention(1, 8));
    EXPECT_LE(Groups(one_full).size(), CacheLayout::kMaxGroups) << layers;
  }
}

TEST(CacheLayout, ALayerThatUsesAnothersCacheTakesNoRoom) {
  ModelSpec spec = Alternating(9, 3, Attention(1, 256, 512), Attention(1, 512));
  for (int i = 6; i < 9; ++i) spec.layers[i].attention().cache_layer = i == 8 ? 5 : 4;
  EXPECT_THAT(Groups(spec), ElementsAre("512/2*2", "512/2*2", "0/1*2"));
}

TEST(WindowSizes, TheContextOutgrowsTheCache) {
  // One full layer and one with a window of 20, in pages of 16 tokens. The window takes 2 + 3.
  BackendOptions options{.folder = TestModel::Named("qwen2-bf16-window").folder,
                         .device = "cpu",
                         .kv_cache_tokens = 320,
                         .max_batch_tokens = 16};
  ASSERT_OK_AND_ASSIGN(const auto backend, LoadBackend(options));
  EXPECT_EQ(backend->capacity().CacheTokens(), 320);
  EXPECT_EQ(backend->capacity().max_context, (40 - 5) * 16);

  options.max_context = 560;
  EXPECT_OK(LoadBackend(options));
  options.max_context = 561;
  EXPECT_THAT(LoadBackend(options),
              FailsWith("--kv-cache-tokens is only 320, enough for a context of 560"));
}

TEST(WindowSizes, ADecodeStepUploadsOnlyTheWindow) {
  const TestModel model = TestModel::Named("mistral-fp4");
  auto device = std::make_unique<QueuedDevice>(64 << 20);
  const std::shared_ptr<QueuedDevice::Counts> counts = device->counts;
  ASSERT_OK_AND_ASSIGN(const auto backend, StartBackend(std::move(device), {}, model.Options("")));
  const StepRow row{.position = 2000, .tokens = {1}, .page_tables = {{0, 1, 2}}, .sample = true};
  *counts = {};
  ASSERT_OK(backend->Forward({{SlotReset{}}, {row}}));
  EXPECT_LT(counts->uploaded_bytes, 256);
}

std::vector<std::string> WindowedModels() {
  std::vector<std::string> names;
  for (const std::filesystem::path& folder : ModelFolders()) {
    const absl::StatusOr<ModelSpec> spec = LoadModelSpec(*OpenCheckpoint(CheckpointIn(folder)));
    const auto slides = [](const LayerSpec& layer) {
      return layer.has_attention() && layer.attention().window > 0;
    };
    const bool is_tiny = folder.parent_path() == DataPath("models");
    if (is_tiny && spec.ok() && std::ranges::any_of(spec->layers, slides)) {
      names.push_back(folder.filename());
    }
  }
  return names;
}

class Windowed : public testing::TestWithParam<std::tuple<std::string, std::string>> {
 protected:
  static constexpr int kChunk = 13;

  void SetUp() override {
    const auto& [device, name] = GetParam();
    DeviceOrSkip(device);
    model_ = TestModel::Named(name);
    options_ = model_.Options(device);
    options_.max_running = 4;
    options_.max_batch_tokens = kChunk;
    for (const TestModel::Case& entry : model_.cases) {
      longest_ = std::max<int>(longest_, entry.prompt_ids.size() + entry.greedy_ids.size());
    }
  }

  TestModel model_;
  BackendOptions options_;
  int longest_ = 0;
};

// The driver writes to a page as soon as it has left a window.
TEST_P(Windowed, OverwritingReleasedPagesChangesNothing) {
  ASSERT_OK_AND_ASSIGN(const auto backend, LoadBackend(options_));
  const Capacity& capacity = backend->capacity();
  Cramped cramped(*backend, static_cast<int>(capacity.PagesOfSequence(longest_)));
  ASSERT_OK_AND_ASSIGN(const auto actual, Drive(cramped, model_.Sequences(), {.running = 1}));
  model_.ExpectMatches(actual);

  // The scheduler takes free pages first, so in a cache this large none is written twice. It cuts
  // other chunks than the driver, which only on the CPU changes no bit.
  if (options_.device != "cpu") return;
  ASSERT_GE(capacity.pages, capacity.PagesOfTokens(longest_));
  std::vector<Output> expected;
  for (const TestModel::Case& entry : model_.cases) {
    Served served(*backend, /*prefix_cache=*/true);
    served.Add(0, entry, /*score_prompt=*/true);
    ASSERT_OK(served.Run());
    expected.push_back(served.outputs[0]);
  }
  ExpectIdentical(actual, expected);
}

TEST_P(Windowed, AHitPastTheWindowGivesTheProducersAnswer) {
  ASSERT_OK_AND_ASSIGN(const auto backend, LoadBackend(options_));
  Cramped cramped(*backend, static_cast<int>(backend->capacity().PagesOfSequence(longest_)) + 1);
  const TestModel::Case& entry = model_.cases.back();
  Served served(cramped, /*prefix_cache=*/true);
  for (const RequestId id : {0, 1}) {
    served.Add(id, entry, /*score_prompt=*/false);
    ASSERT_OK(served.Run());
    ExpectContinuation(served.outputs[id], entry, model_.tolerance.worst);
  }
  const int step = cramped.capacity().ResumeTokens();
  EXPECT_EQ(served.counts().cached_tokens, (entry.prompt_ids.size() - 1) / step * step);
  for (const CacheGroup& group : cramped.capacity().groups) {
    EXPECT_GT(served.counts().cached_tokens, group.window);
  }
}

TEST_P(Windowed, APreemptionPastTheWindowGivesTheProducersAnswer) {
  options_.max_running = 1;
  ASSERT_OK_AND_ASSIGN(const auto backend, LoadBackend(options_));
  const TestModel::Case& victim = model_.cases.back();
  const TestModel::Case& urgent = model_.cases.front();
  for (const bool prefix_cache : {true, false}) {
    Served served(*backend, prefix_cache);
    served.Add(0, victim, /*score_prompt=*/false, /*priority=*/1);
    ASSERT_OK(served.Run([&] { return served.outputs[0].generated.size() >= 2; }));
    served.Add(1, urgent, /*score_prompt=*/false);
    ASSERT_OK(served.Run());
    EXPECT_EQ(served.counts().preemptions, 1);
    ExpectContinuation(served.outputs[0], victim, model_.tolerance.worst);
    ExpectContinuation(served.outputs[1], urgent, model_.tolerance.worst);
  }
}

std::string NameOf(const testing::TestParamInfo<Windowed::ParamType>& info) {
  const auto& [device, model] = info.param;
  return absl::StrCat(device, "_", absl::StrReplaceAll(model, {{"-", "_"}}));
}

INSTANTIATE_TEST_SUITE_P(, Windowed,
                         testing::Combine(testing::Values("cpu", "cuda"),
                                          testing::ValuesIn(WindowedModels())),
                         NameOf);

}  // namespace
}  // namespace nibble::test
