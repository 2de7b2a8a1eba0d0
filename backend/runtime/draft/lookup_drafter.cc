#include "backend/runtime/draft/lookup_drafter.h"

#include <climits>

namespace nibble {
namespace {

// The history follows the pages of the cache group that sees furthest back.
class LookupDrafter final : public Drafter {
 public:
  const DrafterNeeds& needs() const override { return needs_; }

  absl::Status UseCache(Device& device, const KvCache& cache) override {
    const CacheLayout& layout = cache.layout();
    int furthest = 0;
    size_t places = 0;
    for (size_t layer = 0; layer < layout.layers.size(); ++layer) {
      if (!layout.layers[layer]) continue;
      const CacheGroup& group = layout.groups[layout.layers[layer]->group];
      const int reach = group.window == 0 ? INT_MAX : group.window;
      if (reach <= furthest) continue;
      furthest = reach;
      layer_ = layer;
      window_ = group.window;
      places = static_cast<size_t>(cache.pages()) * group.page_scale * layout.page_tokens;
    }
    history_ = {};
    ASSIGN_OR_RETURN(history_, device.Allocate<int32_t>(places));
    return absl::OkStatus();
  }

  absl::Status Draft(const DraftRound& round) override {
    const Pass& pass = round.step;
    const LayerCache& cache = pass.caches[layer_];
    return Execute(
        pass.device, LookupParams{pass.rows, pass.width, cache.shape.page_tokens, window_},
        LookupBuffers{cache.rows, cache.pages, history_.span(), round.ids, round.guesses});
  }

  absl::Status Absorb(const StepOutcome& outcome) override {
    const Pass& pass = outcome.step;
    return Execute(pass.device, RememberTokensParams{pass.tokens},
                   RememberTokensBuffers{pass.ids, pass.caches[layer_].places, history_.span()});
  }

 private:
  const DrafterNeeds needs_ = LookupNeeds();
  size_t layer_ = 0;  // A layer of that group.
  int window_ = 0;
  Array<int32_t> history_;
};

}  // namespace

std::unique_ptr<Drafter> MakeLookupDrafter() { return std::make_unique<LookupDrafter>(); }

}  // namespace nibble
