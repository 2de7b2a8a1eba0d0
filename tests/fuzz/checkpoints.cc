// The files of a checkpoint.
#include <cmath>

#include "backend/checkpoint/adapter_config.h"
#include "backend/checkpoint/folder_checkpoint.h"
#include "backend/checkpoint/formats.h"
#include "backend/checkpoint/generation_config.h"
#include "backend/checkpoint/weight_files.h"
#include "backend/model/model_spec.h"
#include "base/check.h"
#include "tests/backend/checkpoint/edited.h"
#include "tests/fuzz/targets.h"
#include "tests/support/files.h"

namespace nibble::fuzz {
namespace {

using test::DataPath;
using test::ReadFile;
using test::WriteFile;

constexpr int kRows = 2, kColumns = 64;

// A header and its data, for tensors of the module `m`.
std::string Module(std::initializer_list<std::array<std::string, 4>> tensors) {
  std::string header = R"({"__metadata__":{"format":"pt"})", data;
  for (const auto& [suffix, dtype, shape, bytes] : tensors) {
    absl::StrAppend(&header, ",\"m.", suffix, R"(":{"dtype":")", dtype, R"(","shape":[)", shape,
                    R"(],"data_offsets":[)", data.size(), ",", data.size() + bytes.size(), "]}");
    data += bytes;
  }
  return Join(header + "}", data);
}

std::vector<std::string> SafetensorsSeeds() {
  const auto bytes = [](size_t count) { return std::string(count, '<'); };
  const std::string plain = R"({"shape":[2,64],"blocksize":64})";
  const std::string nested =
      R"({"shape":[2,64],"blocksize":32,"nested_blocksize":256,"nested_offset":0.5})";
  return {
      Module({{"weight", "BF16", "2,64", bytes(256)}}),
      Module({{"weight", "U32", "2,8", bytes(64)},
              {"scales", "F16", "2,2", bytes(8)},
              {"biases", "F16", "2,2", bytes(8)}}),
      Module({{"weight", "U32", "2,8", bytes(64)}, {"scales", "U8", "2,2", bytes(4)}}),
      Module({{"qweight", "I32", "64,1", bytes(256)},
              {"qzeros", "I32", "2,1", bytes(8)},
              {"scales", "F16", "2,2", bytes(8)}}),
      Module({{"qweight", "I32", "8,2", bytes(64)},
              {"qzeros", "I32", "1,1", bytes(4)},
              {"scales", "F16", "1,2", bytes(4)},
              {"g_idx", "I32", "64", std::string(256, 0)}}),
      Module({{"weight_packed", "I32", "2,16", bytes(128)},
              {"weight_zero_point", "I32", "1,1", bytes(4)},
              {"weight_scale", "BF16", "2,1", bytes(4)}}),
      Module({{"weight", "F8_E4M3", "2,64", bytes(128)},
              {"weight_scale_inv", "BF16", "1,1", bytes(2)}}),
      Module({{"weight", "F8_E4M3", "2,64", bytes(128)},
              {"weight_scale", "F32", "1,1,1,1", bytes(4)}}),
      Module({{"weight", "F8_E4M3", "2,64", bytes(128)}, {"weight_scale", "U8", "2,2", bytes(4)}}),
      Module({{"weight", "I8", "2,64", bytes(128)}, {"weight_scale", "F16", "2,1", bytes(4)}}),
      Module({{"weight", "U8", "2,32", bytes(64)},
              {"weight_scale", "F8_E4M3", "2,4", bytes(8)},
              {"weight_scale_2", "F32", "", bytes(4)}}),
      Module({{"weight_packed", "U8", "2,32", bytes(64)},
              {"weight_scale", "F8_E4M3", "2,4", bytes(8)},
              {"weight_global_scale", "F32", "1", bytes(4)}}),
      Module({{"weight", "U32", "2,8", bytes(64)}, {"scales", "U8", "2,4", bytes(8)}}),
      Module({{"weight", "F8_E4M3", "2,6,64", bytes(768)},
              {"weight_scale_inv", "F32", "2,3,2", bytes(48)}}),
      Module({{"weight", "U32", "2,6,8", bytes(384)},
              {"scales", "U8", "2,6,4", bytes(48)},
              {"global_scale", "F32", "2", bytes(8)}}),
      Module({{"weight", "U8", "64,1", bytes(64)},
              {"weight.absmax", "F32", "2", bytes(8)},
              {"weight.quant_map", "F32", "16", bytes(64)},
              {"weight.quant_state.bitsandbytes__fp4", "U8", absl::StrCat(plain.size()), plain}}),
      Module({{"weight", "BF16", "32,1", bytes(64)},
              {"weight.absmax", "U8", "4", bytes(4)},
              {"weight.quant_map", "F32", "16", bytes(64)},
              {"weight.nested_absmax", "F32", "1", bytes(4)},
              {"weight.nested_quant_map", "F32", "256", bytes(1024)},
              {"weight.quant_state.bitsandbytes__nf4", "U8", absl::StrCat(nested.size()), nested}}),
  };
}

bool ReadsAsFile(const std::string& bytes) {
  static const test::TempFolder folder;
  const std::string names[] = {"model.safetensors"};
  WriteFile(folder.path() / names[0], bytes);
  const absl::StatusOr<TensorTable> table = TensorTable::Open(folder.path(), names);
  if (!table.ok()) return false;
  for (const auto& [name, tensor] : table->all()) {
    NIBBLE_CHECK(bytes.find(AsText(tensor.bytes)) != std::string::npos);
  }
  ReadVector(*table, {"m.weight", kColumns}).IgnoreError();
  const absl::StatusOr<MatrixSource> matrix = ReadMatrix(*table, {}, "m.weight", {kRows, kColumns});
  NIBBLE_CHECK(!matrix.ok() || test::Decode(*matrix).size() == kRows * kColumns);
  // In this stack of two experts, one block of scales spans each gate and its up projection.
  DecodedScales decoded;
  const absl::StatusOr<Pieces> stack = ReadStack(*table, {.blocks = {ScaleBlock{2, 32}}},
                                                 "m.weight", {2, 3, kColumns, true}, 2, decoded);
  for (const MatrixSource& piece : stack.value_or(Pieces())) {
    NIBBLE_CHECK(test::Decode(piece).size() == 3 * kColumns);
  }
  return matrix.ok() || stack.ok();
}

bool RunSafetensors(std::string_view input) {
  const auto [header, data] = Split(input);
  return ReadsAsFile(std::string(input)) || ReadsAsFile(test::Container(header, data));
}

// config.json, and a text that is read as each of the files beside it.
std::vector<std::string> ConfigSeeds() {
  std::vector<std::string> seeds;
  for (const auto& model : std::filesystem::directory_iterator(DataPath("models"))) {
    if (!std::filesystem::exists(model.path() / "config.json")) continue;
    seeds.push_back(
        Join(ReadFile(model.path() / "config.json"),
             R"({"eos_token_id":[1,2],"do_sample":true,"temperature":0.6,"top_k":20,)"
             R"("peft_type":"LORA","r":4,"use_rslora":true,"alpha_pattern":{"q_proj":2},)"
             R"("top_p":0.9,"weight_map":{"a":"m-00001-of-00001.safetensors"}})"));
  }
  std::ranges::sort(seeds);
  return seeds;
}

bool RunConfigs(std::string_view input) {
  static const test::TempFolder folder;
  const auto [config, other] = Split(input);
  WriteFile(folder.path() / "config.json", config);
  WriteFile(folder.path() / "generation_config.json", other);

  const std::vector<std::string> files = {kWeightIndexFile, "m-00001-of-00001.safetensors", other};
  if (const auto chosen = ChooseWeightFiles(files, other); chosen.ok()) {
    for (const std::string& name : chosen->names) NIBBLE_CHECK(std::ranges::count(files, name) > 0);
  }
  if (const auto generation = LoadGenerationConfig(FolderCheckpoint(folder.path()));
      generation.ok()) {
    NIBBLE_CHECK(std::isfinite(generation->sampling.temperature.value_or(0)));
    NIBBLE_CHECK(generation->sampling.top_p.value_or(1) > 0 &&
                 generation->sampling.top_p.value_or(1) <= 1);
    NIBBLE_CHECK(generation->sampling.repetition_penalty.value_or(1) > 0);
  }
  if (const auto node = JsonNode::Parse(config, "config.json"); node.ok()) {
    ReadConventions(*node, *node, *node).IgnoreError();
  }
  const absl::StatusOr<AdapterConfig> adapter = AdapterConfig::Parse(other, kAdapterConfigFile);
  NIBBLE_CHECK(!adapter.ok() || std::isfinite(adapter->Of("a.q_proj").scale));
  const absl::StatusOr<ModelSpec> spec = LoadModelSpec(FolderCheckpoint(folder.path()));
  NIBBLE_CHECK(!spec.ok() || (spec->vocabulary_size > 0 && !spec->layers.empty()));
  return spec.ok();
}

}  // namespace

const Target kSafetensors{"safetensors", SafetensorsSeeds, RunSafetensors};
const Target kConfigs{"configs", ConfigSeeds, RunConfigs};

}  // namespace nibble::fuzz
