// A NaN in a checkpoint must fail the load or the request, wherever it is. No kernel may turn it
// into a number, as a maximum or a clamp would.
#include <gmock/gmock.h>
#include <gtest/gtest.h>

#include "backend/open/load.h"
#include "tests/backend/checkpoint/edited.h"
#include "tests/backend/runtime/device_fixture.h"
#include "tests/support/status.h"

namespace nibble::test {
namespace {

using Quantize = MatrixSource::Quantize;

// Puts a NaN in the last column of each row, so that every token and every expert meets one.
Edited::Entry WithNans(Edited::Entry entry) {
  const size_t element_bytes = entry.dtype == "F32" ? 4 : 2;
  const size_t row_bytes = element_bytes * (entry.shape.empty() ? 1 : entry.shape.back());
  for (size_t end = row_bytes; end <= entry.bytes.size(); end += row_bytes) {
    entry.bytes.replace(end - element_bytes, element_bytes, element_bytes, '\xff');
  }
  return entry;
}

class NonFinite : public OnEachDevice {
 protected:
  absl::StatusOr<std::vector<Output>> Run(const Edited& checkpoint, const TestModel& model,
                                          Quantize quantize) {
    const TempFolder folder;
    checkpoint.Write(folder);
    BackendOptions options = model.Options(GetParam());
    options.folder = folder.path();
    options.quantize = quantize;
    options.max_running = 1;
    ASSIGN_OR_RETURN(const auto backend, LoadBackend(options));
    return Drive(*backend, {{.prompt = model.cases[0].prompt_ids, .generate = 2}});
  }

  // Spoils each tensor whose name holds `part` in turn. A tensor that the run does not read, such
  // as an expert that no token takes, must leave every bit as it was.
  void SpoilEach(const std::string& name, const std::string& part, Quantize quantize) {
    const TestModel model = TestModel::Named(name);
    const Edited clean(name);
    ASSERT_OK_AND_ASSIGN(const auto expected, Run(clean, model, quantize));
    int failures = 0;
    for (const auto& [tensor, entry] : clean.tensors()) {
      if (tensor.find(part) == std::string::npos) continue;
      if (entry.dtype != "BF16" && entry.dtype != "F16" && entry.dtype != "F32") continue;
      SCOPED_TRACE(absl::StrCat(name, ": ", tensor));
      const auto outputs = Run(Edited(clean).Set(tensor, WithNans(entry)), model, quantize);
      if (outputs.ok()) {
        ExpectIdentical(*outputs, expected);
      } else {
        // The loader checks vectors, which are small, and names them.
        EXPECT_THAT(outputs, testing::AnyOf(FailsWith("logits are not finite"), FailsWith(tensor)));
        ++failures;
      }
    }
    EXPECT_GT(failures, 0);
  }
};
NIBBLE_ON_EACH_DEVICE(NonFinite);

TEST_P(NonFinite, Dense) {
  SpoilEach("qwen3-bf16-window", "", Quantize::kNo);
  SpoilEach("llama-affine4", "layers.0.", Quantize::kNo);
}

TEST_P(NonFinite, GemmaMixture) { SpoilEach("gemma4-moe-bf16", "layers.0.", Quantize::kNo); }

TEST_P(NonFinite, RecurrentMixture) {
  SpoilEach("qwen3.5-moe-affine4", "layers.0.", Quantize::kNo);
  SpoilEach("qwen3.5-moe-affine4", "self_attn", Quantize::kNo);
}

TEST_P(NonFinite, QuantizedWhileLoading) {
  SpoilEach("qwen3-bf16-window", "layers.0.mlp", Quantize::kAffine4);
  SpoilEach("qwen3-bf16-window", "layers.0.mlp", Quantize::kNf4);
  SpoilEach("qwen3-bf16-window", "layers.0.mlp", Quantize::kFp8);
  SpoilEach("qwen3-bf16-window", "layers.0.mlp", Quantize::kNvfp4);
}

TEST_P(NonFinite, AFaultOfEveryTokenFailsTheLoad) {
  Edited checkpoint("qwen3-bf16-window");
  const std::string tensor = "model.layers.1.mlp.down_proj.weight";
  checkpoint.Set(tensor, WithNans(checkpoint.Get(tensor)));
  EXPECT_THAT(Run(checkpoint, TestModel::Named("qwen3-bf16-window"), Quantize::kNo),
              FailsWith("Download or convert"));
}

}  // namespace
}  // namespace nibble::test
