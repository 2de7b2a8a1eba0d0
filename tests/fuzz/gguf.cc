// A GGUF file, and all that is built from it.
#include "backend/checkpoint/checkpoint.h"
#include "backend/checkpoint/drafter_weights.h"
#include "backend/checkpoint/generation_config.h"
#include "backend/checkpoint/gguf/rope_factors.h"
#include "base/check.h"
#include "server/text/tokenizer.h"
#include "tests/backend/checkpoint/edited.h"
#include "tests/backend/checkpoint/edited_gguf.h"
#include "tests/fuzz/targets.h"

namespace nibble::fuzz {
namespace {

using Strings = std::vector<std::string>;

// The data of a file would draw most mutations away from its header. So an input is only the start
// of a file of this size, and the rest is bytes that are a negative number in every type.
constexpr size_t kFileSize = 384 << 10;
constexpr char kFiller = '\xB8';

std::vector<std::string> Seeds() {
  std::vector<std::string> seeds;
  for (const char* model : {"gemma3-gguf", "gemma4-gguf", "gemma4-moe-gguf", "granite-moe-gguf",
                            "mixtral-gguf", "qwen2-gguf", "qwen3.5-gguf", "qwen3.5-moe-gguf"}) {
    test::EditedGguf file(model);
    file.Set("tokenizer.ggml.tokens", Strings{"<unk>", "<s>", "</s>", "a", "b", "ab", "<0x20>"})
        .Set("tokenizer.ggml.token_type", std::vector{2, 3, 4, 1, 1, 1, 6})
        .Set("tokenizer.ggml.scores", std::vector<float>{0, 0, 0, -2, -3, -1, 0})
        .Set("tokenizer.ggml.merges", Strings{"a b"})
        .Set("tokenizer.chat_template", "{{ bos_token }}");
    // The seed keeps the one tensor that the config needs, which is written first.
    seeds.push_back(file.Bytes(gguf::kRopeFactors));
  }
  return seeds;
}

void ReadRows(const absl::StatusOr<MatrixSource>& source) {
  NIBBLE_CHECK(source.ok() && source->Validate().ok());
  const StoredMatrix stored = StoredMatrix::Of(*source);
  const int64_t last = int64_t{source->shape.rows} * source->shape.columns - 1;
  for (const int64_t index : {int64_t{0}, last / 2, last}) {
    [[maybe_unused]] const volatile float weight = stored.Weight(index, source->table);
  }
}

bool ReadsAsModel(const Checkpoint& checkpoint) {
  LoadGenerationConfig(checkpoint).IgnoreError();
  checkpoint.Templates().IgnoreError();
  checkpoint.SpecialTokens().IgnoreError();
  const auto tokenizer = Tokenizer::Load(checkpoint);
  if (tokenizer.ok()) {
    const auto ids = (*tokenizer)->Encode("ab <s>é", /*add_special_tokens=*/true);
    for (const int32_t id : ids.value()) NIBBLE_CHECK(id >= 0 && id < (*tokenizer)->size());
  }
  const absl::StatusOr<ModelSpec> spec = LoadModelSpec(checkpoint);
  if (!spec.ok()) return false;
  if (const absl::StatusOr<DrafterSpec> mtp = MtpOf(*spec); mtp.ok()) {
    checkpoint.OpenDrafterWeights(*mtp).IgnoreError();
  }
  const auto weights = checkpoint.OpenWeights(*spec, MatrixSource::Quantize::kNo);
  if (!weights.ok()) return false;
  for (const MatrixSpec& matrix : spec->Matrices()) ReadRows((*weights)->Matrix(matrix));
  for (const BankSpec& each : spec->Banks()) {
    const BankSource bank = (*weights)->Bank(each).value();
    NIBBLE_CHECK(bank.Validate().ok() && bank.shape() == each.shape);
    ReadRows(bank.up.empty() ? bank.experts.back() : bank.up.back());
  }
  return tokenizer.ok();
}

bool Run(std::string_view input) {
  // A header is judged the same however much of its file has been fetched.
  const auto bytes = std::as_bytes(std::span(input));
  const size_t size = std::max(input.size(), kFileSize);
  const absl::Status start = gguf::Header::Parse(bytes, size, "").status();
  std::string file(input);
  file.resize(size, kFiller);
  const absl::Status whole = gguf::Header::Parse(std::as_bytes(std::span(file)), size, "").status();
  NIBBLE_CHECK(!absl::IsOutOfRange(whole));
  NIBBLE_CHECK(absl::IsOutOfRange(start) || start.ok() == whole.ok());
  if (!whole.ok()) return false;

  static const test::TempFolder folder;
  test::WriteFile(folder.path() / "model.gguf", file);
  return ReadsAsModel(*OpenCheckpoint(folder.path() / "model.gguf"));
}

}  // namespace

const Target kGguf{"gguf", Seeds, Run};

}  // namespace nibble::fuzz
