#include "backend/checkpoint/gguf/tower.h"

#include <set>
#include <string>
#include <utility>
#include <vector>

#include "absl/strings/str_replace.h"
#include "backend/checkpoint/folder_checkpoint.h"
#include "backend/checkpoint/gguf/file_names.h"
#include "backend/checkpoint/gguf/tower_config.h"
#include "backend/checkpoint/gguf/weights.h"
#include "backend/checkpoint/weight_files.h"
#include "backend/options.h"

namespace nibble::gguf {
namespace {

namespace fs = std::filesystem;

constexpr char kPatchWeight[] = "v.patch_embd.weight";
constexpr char kSecondFrame[] = "v.patch_embd.weight.1";

// What llama.cpp's converter calls one of a TowerSpec's tensors.
std::string Stored(const std::string& name) {
  return absl::StrReplaceAll(name, {{"visual.patch_embed.proj", "v.patch_embd"},
                                    {"visual.pos_embed", "v.position_embd"},
                                    {"visual.blocks", "v.blk"},
                                    {"norm1", "ln1"},
                                    {"norm2", "ln2"},
                                    {"attn.qkv", "attn_qkv"},
                                    {"attn.proj", "attn_out"},
                                    {"mlp.linear_fc1", "ffn_up"},
                                    {"mlp.linear_fc2", "ffn_down"},
                                    {"visual.merger.norm", "v.post_ln"},
                                    {"visual.merger.linear_fc1", "mm.0"},
                                    {"visual.merger.linear_fc2", "mm.2"},

                                    {"vision_tower.patch_embedder.", "v."},
                                    {"input_proj", "patch_embd"},
                                    {"position_embedding_table", "position_embd.weight"},
                                    {"vision_tower.encoder.layers", "v.blk"},
                                    {"input_layernorm", "ln1"},
                                    {"pre_feedforward_layernorm", "ln2"},
                                    {"post_attention_layernorm", "attn_post_norm"},
                                    {"post_feedforward_layernorm", "ffn_post_norm"},
                                    {"self_attn.o_proj", "attn_out"},
                                    {"self_attn.", "attn_"},
                                    {"mlp.", "ffn_"},
                                    {"_proj", ""},
                                    {".linear.", "."},
                                    {"vision_tower.std", "v.std"},
                                    {"embed_vision.embedding_projection", "mm.input_projection"}});
}

class MmprojWeights final : public TowerWeights {
 public:
  MmprojWeights(Files files, int patch_side) : files_(std::move(files)), side_(patch_side) {}

  absl::Status Open(const TowerSpec& tower) const {
    std::set<std::string> used;
    for (const MatrixSpec& spec : tower.Matrices()) {
      RETURN_IF_ERROR(Matrix(spec).status());
      used.insert(Stored(spec.name));
    }
    for (const TensorSpec& spec : tower.Tensors()) {
      RETURN_IF_ERROR(Floats(spec).status());
      used.insert(Stored(spec.name));
    }
    if (std::holds_alternative<TensorSpec>(tower.patch_weight)) used.insert(kSecondFrame);
    for (const auto& [name, tensor] : files_.tensors()) {
      const bool is_audio = name.starts_with("a.") || name.starts_with("mm.a.");
      if (!is_audio && !used.contains(name))
        return tensor.Error("has no place in the model's tower");
    }
    return absl::OkStatus();
  }

  absl::StatusOr<MatrixSource> Matrix(const MatrixSpec& spec) const override {
    ASSIGN_OR_RETURN(const Tensor* tensor, files_.Require(Stored(spec.name)));
    RETURN_IF_ERROR(tensor->CheckType());
    if (tensor->name != kPatchWeight) {
      RETURN_IF_ERROR(tensor->CheckShape({spec.rows, spec.columns}));
      return Rows(*tensor, 0, spec.rows, {});
    }
    // The converter has made it a convolution, whose channels come first.
    RETURN_IF_ERROR(tensor->CheckShape({spec.rows, 3, side_, side_}));
    Tensor flat = *tensor;
    flat.shape = {spec.rows, spec.columns};
    return Rows(flat, 0, spec.rows, {.columns = {.outer = spec.columns / 3, .inner = 3}});
  }

  absl::StatusOr<std::vector<float>> Floats(const TensorSpec& spec) const override {
    const std::string name = Stored(spec.name);
    if (name != kPatchWeight) return Read(name, spec.shape.empty() ? Shape{1} : spec.shape);

    // Each of the two frames has a convolution of its own.
    const Shape shape = {spec.shape[0], 3, side_, side_};
    ASSIGN_OR_RETURN(const std::vector<float> first, Read(kPatchWeight, shape));
    ASSIGN_OR_RETURN(const std::vector<float> second, Read(kSecondFrame, shape));
    std::vector<float> values;
    for (int64_t at = 0, area = side_ * side_; at < std::ssize(first); at += area) {
      values.insert(values.end(), first.begin() + at, first.begin() + at + area);
      values.insert(values.end(), second.begin() + at, second.begin() + at + area);
    }
    return values;
  }

  void Release(const MatrixSource& source) const override { files_.Evict(source.data); }
  absl::Status CheckUnchanged() const override { return files_.CheckUnchanged(); }

 private:
  using Shape = std::vector<int64_t>;

  absl::StatusOr<std::vector<float>> Read(const std::string& name, const Shape& shape) const {
    ASSIGN_OR_RETURN(const Tensor* tensor, files_.Require(name));
    return tensor->Floats(shape);
  }

  Files files_;
  int64_t side_;
};

// A repository may keep a split model in a folder of its own, below its mmproj files.
absl::StatusOr<fs::path> FindMmproj(const fs::path& model) {
  std::error_code error;
  fs::path folder = fs::absolute(model, error).parent_path();
  const auto choose = [&] {
    return ChooseMmproj(ListFolder(folder).value_or(std::vector<std::string>()),
                        model.filename().native());
  };
  absl::StatusOr<std::string> name = choose();
  if (absl::IsNotFound(name.status()) && ShardName::Parse(model.native())) {
    folder = folder.parent_path();
    name = choose();
  }
  if (name.ok()) return folder / *name;
  return Invalid(name.status().message(), "; give the model's vision tower with --mmproj");
}

}  // namespace

absl::StatusOr<TowerSource> OpenTower(const fs::path& file, const ModelSpec& decoder,
                                      const ImageOptions& options) {
  ASSIGN_OR_RETURN(const Files model, Files::Open(file));
  if (!TakesTower(model)) {
    if (options.mmproj.empty()) return absl::NotFoundError(kNoTower);
    return Invalid("--mmproj needs a model of Qwen3.5's or Gemma 4's kind");
  }
  ASSIGN_OR_RETURN(const fs::path path, options.mmproj.empty() ? FindMmproj(file) : options.mmproj);
  absl::StatusOr<Files> mmproj = Files::Open(path);
  if (!mmproj.ok()) return Invalid(mmproj.status().message());  // A missing file is a fault.
  absl::StatusOr<TowerSpec> spec = TranslateTower(model, *mmproj, decoder, options.max_tokens);
  RETURN_IF_ERROR(model.CheckUnchanged());
  RETURN_IF_ERROR(spec.status());
  auto weights = std::make_unique<MmprojWeights>(*std::move(mmproj), spec->patch_side);
  RETURN_IF_ERROR(weights->Open(*spec));
  return TowerSource{*std::move(spec), std::move(weights)};
}

}  // namespace nibble::gguf
