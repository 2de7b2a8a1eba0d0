// Qwen3-Next's config and joined projections. weights_test.cc checks its whole checkpoints.
#include <gmock/gmock.h>
#include <gtest/gtest.h>

#include <filesystem>
#include <list>
#include <set>
#include <string>
#include <vector>

#include "backend/checkpoint/drafter_weights.h"
#include "backend/checkpoint/gathered_rows.h"
#include "backend/model/drafters/drafter_spec.h"
#include "tests/backend/checkpoint/edited.h"
#include "tests/backend/checkpoint/edited_gguf.h"
#include "tests/backend/checkpoint/load_config.h"
#include "tests/support/checkpoints.h"
#include "tests/support/status.h"

namespace nibble::test {
namespace {

using testing::AllOf;
using testing::ElementsAre;
using Quantize = MatrixSource::Quantize;

const std::string kQkvz = "model.layers.0.linear_attn.in_proj_qkvz";

std::vector<float> RowsOf(const MatrixSource& source, const std::vector<int>& rows) {
  const std::vector<float> all = Decode(source);
  const int64_t columns = source.shape.columns;
  std::vector<float> some;
  for (const int row : rows) {
    some.insert(some.end(), all.begin() + row * columns, all.begin() + (row + 1) * columns);
  }
  return some;
}

TEST(Qwen3Next, MissingKeysTakeTheClassDefaults) {
  ASSERT_OK_AND_ASSIGN(const ModelSpec model, Load("qwen3_next"));
  EXPECT_EQ(model.layers.size(), 48);
  EXPECT_EQ(model.hidden_size, 2048);
  EXPECT_EQ(model.vocabulary_size, 151936);
  EXPECT_EQ(model.max_context, 32768);
  EXPECT_FALSE(model.tied_head);
  EXPECT_THAT(model.layers[2].recurrence().heads, testing::FieldsAre(16, 32, 128));
  const LayerSpec& layer = model.layers[3];
  EXPECT_EQ(layer.attention().kv_heads, 2);
  EXPECT_EQ(layer.attention().query.weight.rows, 2 * 16 * 256);
  EXPECT_EQ(layer.attention().rotation, (Rotation{256, 64, 64, 1e4}));
  EXPECT_EQ(layer.feed_forward->width, 512);
  EXPECT_EQ(layer.mixture->experts, 512);
  EXPECT_EQ(layer.mixture->top_k, 10);
  EXPECT_EQ(layer.mixture->width, 512);
  EXPECT_TRUE(layer.mixture->renormalize);
}

TEST(Qwen3Next, TwoKeysChooseTheDenseLayers) {
  ASSERT_OK_AND_ASSIGN(const ModelSpec model, Load("qwen3_next", R"(, "num_hidden_layers": 4,
      "decoder_sparse_step": 2, "mlp_only_layers": [-1, 3, 99])"));
  std::vector<int> widths;
  for (const LayerSpec& layer : model.layers) widths.push_back(layer.feed_forward->width);
  EXPECT_THAT(widths, ElementsAre(5632, 512, 5632, 5632));
  EXPECT_EQ(model.Banks().size(), 2);
}

TEST(Qwen3Next, AFaultNamesTheKeyOrTheStoredTensor) {
  EXPECT_THAT(Load("qwen3_next", R"(, "num_experts": 0)"), FailsWith("num_experts must be"));
  EXPECT_THAT(Load("qwen3_next", R"(, "linear_value_head_dim": 64)"),
              FailsWith("linear_value_head_dim (64) must equal"));
  const auto bf16 = [] { return Edited("qwen3-next-bf16"); };
  EXPECT_THAT(bf16().Remove(kQkvz + ".weight").Open(),
              FailsWith("has no tensor " + kQkvz + ".weight"));
  EXPECT_THAT(bf16().InConfig(R"(num_key_heads": 2)", R"(num_key_heads": 1)").Open(),
              FailsWith(kQkvz + ".weight has shape [256, 64], but config.json implies [224, 64]"));
  // Other programs join Qwen3.5's projections under the same names, but in another order.
  EXPECT_THAT(Edited("qwen3-next-fp8").InConfig("qwen3_next", "qwen3_5_moe_text").Open(),
              FailsWith("has no tensor model.layers.0.linear_attn.in_proj_qkv.weight"));
}

TEST(Qwen3Next, ThePartsKeepTheirBlocksOfScalesAndTakeQuantize) {
  const FolderCheckpoint checkpoint(ModelFolder("qwen3-next-fp8"));
  ASSERT_OK_AND_ASSIGN(const ModelSpec model, LoadModelSpec(checkpoint));
  ASSERT_OK_AND_ASSIGN(const auto weights, checkpoint.OpenWeights(model, Quantize::kNf4));
  const RecurrenceLayerSpec& layer = model.layers[0].recurrence();
  EXPECT_EQ(weights->Matrix(layer.qkv.weight)->scale_rows, 16);
  EXPECT_EQ(weights->Matrix(layer.gate.weight)->format_name(), "fp8");
  EXPECT_EQ(weights->Matrix(layer.decay.weight)->format_name(), "nf4");
}

// The layer is a copy of the model's own attention layer.
TEST(Qwen3Next, ItsMtpLayerIsFound) {
  const Edited stored("qwen3-next-fp8");
  Edited edited = stored;
  const std::string layer = "model.layers.1.";
  for (const auto& [name, entry] : stored.tensors()) {
    if (name.starts_with(layer)) edited.Set("mtp.layers.0." + name.substr(layer.size()), entry);
  }
  for (const std::string norm : {"norm", "pre_fc_norm_embedding", "pre_fc_norm_hidden"}) {
    edited.Set("mtp." + norm + ".weight", stored.Get("model.norm.weight"));
  }
  edited.Set("mtp.fc.weight", {"BF16", {64, 128}, std::string(64 * 128 * 2, 0)});
  EXPECT_OK(edited.Open());

  const TempFolder folder;
  edited.Write(folder);
  const FolderCheckpoint checkpoint(folder.path());
  ASSERT_OK_AND_ASSIGN(const ModelSpec model, LoadModelSpec(checkpoint));
  ASSERT_OK_AND_ASSIGN(const DrafterSpec drafter, ReadDrafterSpec(*checkpoint.Config(), model));
  EXPECT_EQ(drafter.kind, "mtp");
  EXPECT_OK(checkpoint.OpenDrafterWeights(drafter));
}

// The file is Qwen3.5's under the other architecture, with its projections joined by hand.
TEST(Qwen3Next, AGgufFileKeepsTheOrderOfHeadsAndMayJoinBothMatrices) {
  EditedGguf file("qwen3.5-moe-gguf");  // It has 2 key heads and 8 value heads, of size 32.
  file.RenameKeys("qwen35moe.", "qwen3next.").Set("general.architecture", "qwen3next");
  // Each weight is the number of its row.
  const auto put = [&](const std::string& name, int rows, int columns) {
    EditedGguf::Entry& entry = file.tensors["blk.0." + name] = {EditedGguf::kF32, {rows, columns}};
    for (int row = 0; row < rows; ++row) {
      for (int i = 0; i < columns; ++i) entry.bytes += Field(static_cast<float>(row));
    }
  };
  file.Remove("blk.0.ssm_beta.weight").Remove("blk.0.ssm_alpha.weight");
  file.SetFloats("blk.0.ssm_dt.bias", {0, 1, 2, 3, 4, 5, 6, 7});
  put("ssm_ba.weight", 16, 64);
  put("attn_gate.weight", 256, 64);
  for (const bool is_older : {false, true}) {
    if (is_older) {
      file.Remove("blk.0.attn_qkv.weight").Remove("blk.0.attn_gate.weight");
      put("ssm_in.weight", 640, 64);
    }
    const TempFolder folder;
    const auto checkpoint = OpenCheckpoint(file.Write(folder));
    ASSERT_OK_AND_ASSIGN(const ModelSpec model, LoadModelSpec(*checkpoint));
    ASSERT_OK_AND_ASSIGN(const auto weights, checkpoint->OpenWeights(model, Quantize::kNo));
    const auto every = [&](int step, const ProjectionSpec& projection) {
      const std::vector<float> all = Decode(weights->Matrix(projection.weight).value());
      std::vector<int> rows;
      for (size_t i = 0; i < all.size(); i += size_t{64} * step) {
        rows.push_back(static_cast<int>(all[i]));
      }
      return rows;
    };
    const RecurrenceLayerSpec& layer = model.layers[0].recurrence();
    EXPECT_THAT(every(1, layer.beta), ElementsAre(0, 1, 2, 3, 8, 9, 10, 11));
    EXPECT_THAT(every(1, layer.decay), ElementsAre(4, 5, 6, 7, 12, 13, 14, 15));
    EXPECT_THAT(weights->Vector(layer.decay_bias).value(), ElementsAre(0, 1, 2, 3, 4, 5, 6, 7));
    if (is_older) {
      EXPECT_THAT(every(64, layer.gate), ElementsAre(192, 256, 512, 576));
      EXPECT_THAT(every(32, layer.qkv),
                  ElementsAre(0, 320, 32, 352, 64, 96, 128, 160, 384, 416, 448, 480));
    } else {
      EXPECT_THAT(every(64, layer.gate), ElementsAre(0, 64, 128, 192));
    }
  }
}

void ExpectGathered(const MatrixSource& source, const std::vector<int>& rows) {
  std::list<std::vector<std::byte>> memory;
  const auto part = GatherRows(source, rows, /*headers_only=*/false, memory);
  const WeightFormat& format = source.shape.format;
  if (format.kind == WeightFormat::Kind::kTable && source.shape.columns % format.group != 0) {
    EXPECT_THAT(part.status(), FailsWith("that span its rows"));
    return;
  }
  ASSERT_OK(part.status());
  EXPECT_EQ(part->format_name(), source.format_name());
  EXPECT_TRUE(Decode(*part) == RowsOf(source, rows));
  ASSERT_OK_AND_ASSIGN(const MatrixSource unread,
                       GatherRows(source, rows, /*headers_only=*/true, memory));
  EXPECT_EQ(unread.shape, part->shape);
}

TEST(GatherRows, ChangesNoWeightInAnyProducersFormat) {
  std::set<Layout> layouts;
  for (const auto& entry : std::filesystem::directory_iterator(ModelFolder(""))) {
    if (CheckpointIn(entry.path()).empty()) continue;
    const auto checkpoint = OpenCheckpoint(CheckpointIn(entry.path()));
    ASSERT_OK_AND_ASSIGN(const ModelSpec model, LoadModelSpec(*checkpoint));
    ASSERT_OK_AND_ASSIGN(const auto weights, checkpoint->OpenWeights(model, Quantize::kNo));
    for (const MatrixSpec& spec : model.Matrices()) {
      if (spec.name.find("layers.1.") == std::string::npos || spec.rows < 32) continue;
      SCOPED_TRACE(entry.path().string() + " " + spec.name);
      ASSERT_OK_AND_ASSIGN(MatrixSource source, weights->Matrix(spec));
      source.stored_rows = {};
      // These rows cut through packed words and blocks of scales, and fill no whole word.
      const int last = spec.rows - 1;
      ExpectGathered(source, {last - 1, last, 0, 1, 10, 11, 20, 21, 6, 7, 15});
      layouts.insert(source.layout);
    }
  }
  EXPECT_EQ(layouts.size(), static_cast<int>(Layout::kGguf) + 1);
}

}  // namespace
}  // namespace nibble::test
