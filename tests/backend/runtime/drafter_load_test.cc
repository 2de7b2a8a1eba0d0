// Which drafters are refused, and what the others are expected to cost.
#include <gmock/gmock.h>

#include "backend/checkpoint/checkpoint.h"
#include "backend/checkpoint/weight_files.h"
#include "backend/model/drafters/drafter_spec.h"
#include "backend/open/estimate.h"
#include "backend/open/load.h"
#include "backend/runtime/startup/start.h"
#include "tests/backend/checkpoint/edited.h"
#include "tests/backend/runtime/drafters.h"
#include "tests/backend/runtime/queued_device.h"
#include "tests/kernels/support/devices.h"

namespace nibble::test {
namespace {

using Source = DraftOptions::Source;
using testing::ElementsAre;
using testing::HasSubstr;

std::string Refusal(const BackendOptions& options) {
  const absl::Status status = LoadBackend(options).status();
  EXPECT_EQ(EstimateModel(options, /*headers_only=*/false).status(), status);
  return std::string(status.message());
}

std::string RefusalWithConfig(const std::string& name, const std::string& patch) {
  const TestDrafter drafter(name);
  const TempFolder folder;
  CopyWithConfig(drafter.folder, folder.path(), patch);
  BackendOptions options = drafter.Options("cpu");
  options.draft.folder = folder.path();
  return Refusal(options);
}

std::string RefusalWithTensors(const std::string& name, const std::function<void(Edited&)>& edit) {
  const TestDrafter drafter(name);
  Edited edited(drafter.folder, "config.json", "model");
  edit(edited);
  const TempFolder folder;
  edited.Write(folder);
  BackendOptions options = drafter.Options("cpu");
  options.draft.folder = folder.path();
  return Refusal(options);
}

DrafterSpec SpecOf(const std::string& shape, const std::string& target, const char* patch = "{}") {
  const TempFolder folder;
  CopyWithConfig("bench/shapes/" + shape, folder.path(), patch);
  return Must(ReadDrafterSpec(Must(OpenCheckpoint(folder.path())->Config()),
                              Must(LoadModelSpec(*OpenCheckpoint({"bench/shapes/" + target})))));
}

TEST(DrafterLoad, RefusesAConfigByItsKey) {
  const std::tuple<const char*, const char*, const char*> cases[] = {
      {"eagle3-specforge", R"({"hidden_size": 128})", "hidden_size is 128, but the model's"},
      {"eagle3-narrow", R"({"target_hidden_size": 32})", "target_hidden_size is 32, but"},
      {"eagle3-specforge", R"({"vocab_size": 400})", "vocab_size is 400, but the model's"},
      {"eagle3-specforge", R"({"draft_vocab_size": 385})", "draft_vocab_size must be from 1 to"},
      {"eagle3-specforge", R"({"num_hidden_layers": 2})", "must have one layer"},
      {"eagle3-specforge", R"({"norm_before_fc": true})", "fc_norm cannot be set with"},
      {"eagle3-specforge", R"({"eagle_config": {"eagle_aux_hidden_state_layer_ids": [0, 1, 5]}})",
       "layer_ids[2] is 5, but the model has 5 layers"},
      {"eagle3-narrow", R"({"eagle_aux_hidden_state_layer_ids": null})", "model of 2 layers"},
      {"eagle3-speculators", R"({"speculators_model_type": "dspark"})",
       R"("dspark", which is not a supported drafter)"},
      {"dflash", R"({"architectures": ["Qwen3DSparkModel"]})",
       R"("Qwen3DSparkModel", which is not a supported drafter)"},
      {"dflash", R"({"architectures": ["Qwen3ForCausalLM"]})", "not a supported drafter"},
      {"dflash", R"({"dflash_config": {"projector_type": "domino"}})", "projector_type marks"},
      {"dflash", R"({"dflash_config": {"use_swa": true}})", "use_swa is not supported"},
      {"eagle3-narrow", R"({"spec_config": {"target_hidden_size": 32}})",
       "target_hidden_size is 32"},
      {"dflash", R"({"num_target_layers": 36})", "num_target_layers is 36, but the model's"},
      {"dflash", R"({"dflash_config": {"mask_token_id": 384}})", "mask_token_id is 384"},
      {"dflash", R"({"dflash_config": {"block_size": 3}})", "this drafter makes at most 2"},
      {"dflash2", R"({"dflash_config": {"selector_top_k": 21}})", "selector_top_k must be from"},
      {"dflash2", R"({"dflash_config": {"conv_group_size": 7}})", "must divide hidden_size"},
      {"dflash2", R"({"dflash_config": {"conv_kernel_size": 3}})", "kernel_projection.weight"},
      {"assistant", R"({"backbone_hidden_size": 32})", "backbone_hidden_size is 32, but"},
      {"assistant", R"({"text_config": {"sliding_window": 9}})", "sliding_window is 9, but"},
      {"assistant", R"({"text_config": {"head_dim": 64}})", "head_dim is 64, but"},
      {"assistant-ordered", R"({"num_centroids": 7})", "must divide vocab_size"},
      {"mtp-mlx4", R"({"text_config": {"hidden_size": 128}})", "hidden_size is 128, but"},
  };
  for (const auto& [name, patch, wanted] : cases) {
    EXPECT_THAT(RefusalWithConfig(name, patch), HasSubstr(wanted)) << name << " " << patch;
  }
}

TEST(DrafterLoad, RefusesTheDrafterOfAnotherFamily) {
  BackendOptions options = TestModel::Named("llama-bf16").Options("cpu");
  options.draft = {Source::kFolder, DataPath("drafters/mtp-mlx4")};
  EXPECT_THAT(Refusal(options), HasSubstr(R"("qwen3_5_mtp", but the model is a llama)"));
  options.draft.folder = DataPath("drafters/assistant");
  EXPECT_THAT(Refusal(options), HasSubstr("that this llama does not have"));
  EXPECT_EQ(CheckConfigs(options).status().message(), Refusal(options));  // Before any download.
  options.draft = {Source::kMtp};
  EXPECT_THAT(Refusal(options), HasSubstr("has no MTP layer"));
}

TEST(DrafterLoad, RefusesATensorByItsName) {
  EXPECT_THAT(RefusalWithTensors(
                  "dflash", [](Edited& e) { e.Set("markov_head.markov_w1", e.Get("fc.weight")); }),
              HasSubstr("markov_head.markov_w1 has no place"));
  EXPECT_THAT(RefusalWithTensors("eagle3-specforge", [](Edited& e) { e.Remove("d2t"); }),
              HasSubstr("has no tensor d2t"));
  EXPECT_THAT(
      RefusalWithTensors("eagle3-narrow", [](Edited& e) { e.Remove("embed_tokens.weight"); }),
      HasSubstr("has no tensor embed_tokens.weight"));
  for (const auto& [name, tensor] :
       {std::pair("eagle3-specforge", "d2t"),
        std::pair("assistant-ordered", "masked_embedding.token_ordering")}) {
    const auto spoil = [key = tensor](Edited& edited) {
      Edited::Entry entry = edited.Get(key);
      entry.bytes[8 * 5 + 4] = 1;
      edited.Set(key, entry);
    };
    EXPECT_THAT(RefusalWithTensors(name, spoil), HasSubstr("number 5, that is none of"));
  }
}

TEST(DrafterLoad, AutoTakesAnMtpLayerOnlyIfItIsWhole) {
  const TestDrafter drafter("mtp");
  BackendOptions options = drafter.Options("cpu");
  options.draft = {Source::kAuto};
  EXPECT_EQ(Must(LoadBackend(options))->info().drafter, "mtp");

  // A whole checkpoint can lend its layer to one that has lost it.
  BackendOptions without = TestModel::Named("qwen3.5-bf16").Options("cpu");
  without.draft = {Source::kAuto};
  EXPECT_EQ(Must(LoadBackend(without))->info().drafter, "lookup");
  without.draft = {Source::kFolder, options.folder.path};
  EXPECT_EQ(Must(LoadBackend(without))->info().drafter, "mtp");

  const TempFolder broken;
  Edited(options.folder.path, "config.json", "model_mtp").Remove("mtp.fc.weight").Write(broken);
  WriteFile(options.folder.path / kMtpFile, ReadFile(broken.path() / kMtpFile));
  EXPECT_EQ(Must(LoadBackend(options))->info().drafter, "lookup");
  options.draft = {Source::kMtp};
  EXPECT_THAT(Refusal(options), HasSubstr("has no tensor mtp.fc.weight"));
}

// The tiny model has one layer with a cache, so its MTP layer doubles a token's bytes.
TEST(DrafterLoad, AutoPassesOverAnMtpLayerThatWouldHalveTheContext) {
  const TestDrafter drafter("mtp");
  BackendOptions options = drafter.Options("cpu");
  options.max_context = options.kv_cache_tokens = 0;
  DeviceProfile profile;
  profile.max_cache_bytes = 128 << 10;
  const auto start = [&](Source source) {
    options.draft = {source};
    return Must(StartBackend(std::make_unique<QueuedDevice>(256 << 20), profile, options));
  };
  options.max_running = 1;
  ASSERT_LT(start(Source::kMtp)->capacity().max_context,
            0.75 * start(Source::kNone)->capacity().max_context);
  EXPECT_EQ(start(Source::kAuto)->info().drafter, "lookup");
}

TEST(DrafterLoad, WithRandomWeightsTheConfigDecidesOnMtp) {
  const TestModel model = TestModel::Named("qwen3.5-bf16");
  BackendOptions options = model.Options("cpu");
  options.random_weights = true;
  options.draft = {Source::kMtp};
  EXPECT_THAT(Refusal(options), HasSubstr("mtp_num_hidden_layers"));
  const TempFolder folder;
  CopyWithConfig(model.folder, options.folder.path = folder.path(),
                 R"({"mtp_num_hidden_layers": 1})");
  EXPECT_EQ(Must(LoadBackend(options))->info().drafter, "mtp");
}

TEST(DrafterLoad, EveryKindRunsOnRandomWeights) {
  for (const std::string& name : DrafterNames()) {
    const TestDrafter drafter(name);
    BackendOptions options = drafter.Options("cpu");
    if (options.draft.source == Source::kMtp) continue;
    options.random_weights = true;
    EXPECT_EQ(LoadBackend(options).status(), absl::OkStatus()) << name;
  }
}

TEST(DrafterLoad, TheEstimateCountsWhatIsLoaded) {
  for (const std::string& name : DrafterNames()) {
    SCOPED_TRACE(name);
    const TestDrafter drafter(name);
    const BackendOptions with = drafter.Options("cpu");
    BackendOptions without = with;
    without.draft = {};
    const ModelEstimate estimate = Must(EstimateModel(with, false));
    const ModelEstimate plain = Must(EstimateModel(without, false));
    EXPECT_TRUE(name.starts_with(estimate.drafter));
    EXPECT_GT(estimate.workspace_bytes, plain.workspace_bytes);
    // The estimate leaves out the norms, and the CPU's padding of the smallest matrices.
    const double counted = estimate.weight_bytes - plain.weight_bytes;
    const double loaded = Must(LoadBackend(with))->info().weight_bytes -
                          Must(LoadBackend(without))->info().weight_bytes;
    EXPECT_LE(counted, loaded);
    EXPECT_GE(counted, 0.75 * loaded);
  }
}

TEST(DrafterLoad, SharesTheTargetsMatricesWhereTheyServe) {
  const auto added_bytes = [](BackendOptions options, bool headers_only = false) {
    const size_t with = Must(EstimateModel(options, headers_only)).weight_bytes;
    options.draft = {};
    return with - Must(EstimateModel(options, headers_only)).weight_bytes;
  };
  constexpr size_t kFourBitTable = 384 * (64 / 2 + 4);
  // Headers alone cannot show that an embedding is a copy.
  const TestDrafter copy("eagle3-qwen3"), own("eagle3-speculators"), mtp("mtp");
  EXPECT_EQ(added_bytes(copy.Options("cpu"), true) - added_bytes(copy.Options("cpu")),
            kFourBitTable);
  EXPECT_EQ(added_bytes(own.Options("cpu"), true), added_bytes(own.Options("cpu")));

  BackendOptions options = mtp.Options("cpu");
  const size_t beside_bf16 = added_bytes(options);
  options.quantize = MatrixSource::Quantize::kAffine4;
  EXPECT_EQ(beside_bf16 - added_bytes(options), kFourBitTable);
}

TEST(DrafterLoad, SizesTheBenchmarkShapesForAGpu) {
  // The weights of each drafter, with the second copy of its keys and values.
  const std::tuple<const char*, const char*, double> cases[] = {
      {"llama-3.1-8b", "llama-3.1-8b-eagle3", 0.44e9},
      {"qwen3.5-27b", "qwen3.5-27b-dflash2", 1.98e9},
      {"qwen3.5-27b", nullptr, 0.435e9},
      {"qwen3.5-35b-a3b", nullptr, 0.85e9}};
  const std::filesystem::path shapes = "bench/shapes";
  for (const auto& [target, drafter, weights] : cases) {
    BackendOptions options{.folder = shapes / target,
                           .device = "cuda",
                           .quantize = MatrixSource::Quantize::kAffine4,
                           .random_weights = true};
    const size_t without = Must(EstimateModel(options, false)).weight_bytes;
    options.draft =
        drafter ? DraftOptions{Source::kFolder, shapes / drafter} : DraftOptions{Source::kMtp};
    const double added = Must(EstimateModel(options, false)).weight_bytes - without;
    EXPECT_NEAR(added / weights, 4.5 / 8, 0.01) << target;
  }
}

TEST(DrafterLoad, DFlashTakesGemmasEmbeddingScaleUnlessItHasItsOwn) {
  const TestDrafter drafter("dflash2");
  const auto read = [&](const char* patch) {
    const TempFolder folder;
    CopyWithConfig(drafter.folder, folder.path(), patch);
    return Must(
               ReadDrafterSpec(Must(OpenCheckpoint(folder.path())->Config()),
                               Must(LoadModelSpec(*OpenCheckpoint(drafter.Options("cpu").folder)))))
        .decoder;
  };
  EXPECT_EQ(read("{}").embedding_scale, 4);
  EXPECT_EQ(read(R"({"dflash_config": {"input_embedding_scale": null}})").embedding_scale, 8);
  EXPECT_FALSE(read(R"({"is_causal": null, "dflash_config": {"causal": true}})")
                   .layers[1]
                   .attention()
                   .two_way);
}

TEST(DrafterLoad, ReadsTheBenchmarkShapes) {
  EXPECT_THAT(SpecOf("llama-3.1-8b-eagle3", "llama-3.1-8b").taps, ElementsAre(2, 16, 29));
  const DrafterSpec dflash = SpecOf("qwen3.5-27b-dflash2", "qwen3.5-27b");
  EXPECT_THAT(dflash.taps, ElementsAre(6, 20, 34, 48, 62));
  EXPECT_EQ(dflash.decoder.layers[4].attention().window, 2048);
  EXPECT_TRUE(dflash.decoder.layers[4].attention().two_way);
  double weights = 0;
  for (const MatrixSpec& matrix : dflash.Matrices()) weights += 1.0 * matrix.rows * matrix.columns;
  EXPECT_NEAR(weights, 1.92e9, 0.01e9);
  EXPECT_THAT(SpecOf("qwen3.5-27b-dflash2", "qwen3.5-27b",
                     R"({"dflash_config": {"target_layer_ids": null}})")
                  .taps,
              ElementsAre(2, 17, 32, 47, 62));
}

}  // namespace
}  // namespace nibble::test
