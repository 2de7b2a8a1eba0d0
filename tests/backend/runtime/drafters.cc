#include "tests/backend/runtime/drafters.h"

#include <algorithm>
#include <nlohmann/json.hpp>

#include "backend/checkpoint/safetensors.h"
#include "backend/checkpoint/weight_files.h"
#include "backend/cpu/load.h"
#include "backend/cuda/fused_blocks.h"
#include "backend/cuda/profile.h"
#include "backend/runtime/startup/start.h"
#include "kernels/cpu/open.h"
#include "kernels/cuda/device/open.h"
#include "kernels/spec/stored.h"
#include "tests/backend/runtime/queued_device.h"
#include "tests/kernels/support/buffer.h"
#include "tests/kernels/support/devices.h"

namespace nibble::test {
namespace {

// CopyRows moves any 32-bit values as pairs of bf16.
template <class T>
std::span<Bf16> AsPairs(std::span<T> values) {
  return {reinterpret_cast<Bf16*>(values.data()), 2 * values.size()};
}

}  // namespace

std::vector<std::string> DrafterNames() {
  std::vector<std::string> names;
  for (const auto& entry : std::filesystem::directory_iterator(DataPath("drafters"))) {
    if (exists(entry.path() / "expected.json")) names.push_back(entry.path().filename());
  }
  std::ranges::sort(names);
  return names;
}

TestDrafter::TestDrafter(const std::string& name) : folder(DataPath("drafters") / name) {
  const auto json = nlohmann::json::parse(ReadFile(folder / "expected.json"));
  target = TestModel::Named(json.at("target"));
  if (exists(folder / kMtpFile)) {
    CopyWithConfig(target.folder, combined_.path(), "{}");
    WriteFile(combined_.path() / kMtpFile, ReadFile(folder / kMtpFile));
    target.folder = combined_.path();
  }
  const TensorTable recorded = Must(TensorTable::Open(folder, {{"expected.safetensors"}}));
  for (const int index : json.at("cases")) {
    const TestModel::Case& entry = target.cases.at(index);
    Case& added =
        cases.emplace_back(Case{entry.prompt_ids, static_cast<int>(entry.prompt_ids.size())});
    added.ids.insert(added.ids.end(), entry.greedy_ids.begin(), entry.greedy_ids.end());
    const auto tensor = [&](const char* kind) {
      return Must(recorded.Require(absl::StrCat(index, ".", kind)));
    };
    const int64_t kept = tensor("logits")->shape.back();
    head_rows = static_cast<int>(kept) * kLogitStride;
    added.drafts.resize(entry.greedy_ids.size());
    for (size_t at = 0; at < added.drafts.size() * kTestDrafts; ++at) {
      Draft& draft = added.drafts[at / kTestDrafts].emplace_back();
      draft.token = static_cast<int>(FloatAt(tensor("drafts")->bytes.data(), FloatType::kF32, at));
      draft.margin = FloatAt(tensor("margins")->bytes.data(), FloatType::kF32, at);
      const std::byte* logits = tensor("logits")->bytes.data();
      for (int i = 0; i < kept; ++i) {
        draft.logits.push_back(FloatAt(logits, FloatType::kF16, at * kept + i));
      }
    }
  }
}

BackendOptions TestDrafter::Options(const std::string& device) const {
  BackendOptions options = target.Options(device);
  const bool is_inside = target.folder == combined_.path();
  options.draft = {is_inside ? DraftOptions::Source::kMtp : DraftOptions::Source::kFolder, folder,
                   kTestDrafts};
  options.kv_cache_tokens *= 2;
  return options;
}

class WatchedBackend::Watcher final : public Drafter {
 public:
  Watcher(std::unique_ptr<Drafter> drafter, Device& device, int slots, int rows)
      : logits(device, size_t{1} * slots * kTestDrafts * rows),
        drafts(device, size_t{1} * slots * kTestDrafts),
        replacements(device, std::vector<int32_t>(size_t{1} * slots * kTestDrafts)),
        head_rows(rows),
        drafter_(std::move(drafter)) {}

  const DrafterNeeds& needs() const override { return drafter_->needs(); }
  absl::Status Absorb(const StepOutcome& outcome) override { return drafter_->Absorb(outcome); }

  absl::Status Draft(const DraftRound& round) override {
    RETURN_IF_ERROR(drafter_->Draft(round));
    Device& device = round.step.device;
    const int rows = round.step.rows, each = 2 * head_rows, made = 2 * kTestDrafts;
    for (size_t j = 0; j < kTestDrafts; ++j) {
      RETURN_IF_ERROR(Execute(device, CopyRowsParams{rows, each, each, kTestDrafts * each},
                              {AsPairs(round.logits).subspan(j * rows * each),
                               AsPairs(logits.span()).subspan(j * each),
                               {},
                               round.slots}));
    }
    const std::span<Bf16> ids = AsPairs(round.ids.subspan(1));
    RETURN_IF_ERROR(Execute(device, CopyRowsParams{rows, made, made + 2, made},
                            {ids, AsPairs(drafts.span()), {}, round.slots}));
    return Execute(device, CopyRowsParams{rows, made, made, made + 2},
                   {AsPairs(replacements.span()), ids, round.slots, {}});
  }

  const Buffer<float> logits;                  // [slots][kTestDrafts][head_rows]
  const Buffer<int32_t> drafts, replacements;  // [slots][kTestDrafts]
  const int head_rows;

 private:
  std::unique_ptr<Drafter> drafter_;
};

WatchedBackend::WatchedBackend(const BackendOptions& options, int head_rows) {
  const bool on_gpu = options.device == "cuda";
  std::unique_ptr<Device> owned = options.device == "queued"
                                      ? std::make_unique<QueuedDevice>(256 << 20)
                                      : Must(on_gpu ? OpenCudaDevice({}) : OpenCpuDevice(1));
  DeviceProfile profile = on_gpu ? GpuProfile(options) : CpuProfile();
#ifdef NIBBLE_HAS_CUDA
  if (on_gpu && options.fusion) profile.build_layers = BuildFusedLayers;
#endif
  profile.wrap_drafter = [&, &device = *owned](std::unique_ptr<Drafter> drafter) {
    auto watcher =
        std::make_unique<Watcher>(std::move(drafter), device, options.max_running, head_rows);
    watcher_ = watcher.get();
    return watcher;
  };
  backend_ = Must(StartBackend(std::move(owned), profile, options));
}

void WatchedBackend::ReplaceDrafts(int slot, const std::vector<TokenId>& drafts) const {
  std::vector<int32_t> all = watcher_->replacements.Read();
  std::ranges::copy(drafts, all.begin() + slot * kTestDrafts);
  watcher_->replacements.Write(all);
}

std::vector<float> WatchedBackend::Logits(int slot, int draft) const {
  const std::vector<float> all = watcher_->logits.Read();
  const auto first = all.begin() + (slot * kTestDrafts + draft) * watcher_->head_rows;
  return {first, first + watcher_->head_rows};
}

std::vector<TokenId> WatchedBackend::Drafts(int slot) const {
  const std::vector<int32_t> all = watcher_->drafts.Read();
  return {all.begin() + slot * kTestDrafts, all.begin() + (slot + 1) * kTestDrafts};
}

}  // namespace nibble::test
