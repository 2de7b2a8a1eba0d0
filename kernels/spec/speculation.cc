#include "kernels/spec/speculation.h"

#include <climits>

#include "kernels/spec/buffer_check.h"
#include "kernels/spec/sizes.h"

namespace nibble {

absl::Status PlaceRowsParams::Validate() const {
  RETURN_IF_ERROR(CheckExtents(kName, {{"groups", groups}, {"tokens", tokens}}, INT_MAX));
  RETURN_IF_ERROR(CheckExtents(kName, {{"decode_rows", decode_rows}, {"width", width}}, tokens));
  RETURN_IF_ERROR(CheckExtents(kName, {{"page_tokens", page_tokens}, {"slots", slots}}));
  if (rows < decode_rows) return Invalid(kName, ": decode_rows is more than rows");
  if (passes != 0 && passes != width - 1) return Invalid(kName, ": passes cannot be ", passes);
  if (pass_advance == 0 || pass_advance == 1) return absl::OkStatus();
  return Invalid(kName, ": pass_advance must be 0 or 1, but is ", pass_advance);
}

absl::Status PlaceRowsBuffers::Check(const PlaceRowsParams& params) const {
  const size_t tokens = params.tokens, slots = params.slots, groups = params.groups;
  const size_t drafts = Elements(params.passes, params.decode_rows);
  return CheckBuffers(params.kName, {{"planned", planned.size(), Elements(params.decode_rows, 1)},
                                     {"recent", recent.size(), slots},
                                     {"accepted", accepted.size(), slots},
                                     {"ids", ids.size(), tokens},
                                     {"positions", positions.size(), tokens},
                                     {"places", places.size(), groups * tokens},
                                     {"rows", rows.size(), groups * params.rows},
                                     {"draft.ids", draft.ids.size(), drafts},
                                     {"draft.positions", draft.positions.size(), drafts},
                                     {"draft.places", draft.places.size(), groups * drafts},
                                     {"draft.rows", draft.rows.size(), groups * drafts},
                                     {"draft.samples", draft.samples.size(), drafts}});
}

absl::Status AcceptParams::Validate() const {
  RETURN_IF_ERROR(CheckExtents(kName, {{"rows", rows}, {"width", width}}, INT_MAX));
  RETURN_IF_ERROR(CheckExtents(kName, {{"slots", slots}, {"vocabulary", vocabulary}}));
  if (forced_tokens == 0 || (forced_tokens >= 1 && forced_tokens <= 1 + kMaxDrafts)) {
    return absl::OkStatus();
  }
  return Invalid(kName, ": forced_tokens cannot be ", forced_tokens);
}

absl::Status AcceptBuffers::Check(const AcceptParams& params) const {
  const size_t rows = params.rows, slots = params.slots, count = rows * params.width;
  return CheckBuffers(params.kName, {{"samples", samples.size(), count},
                                     {"tokens", tokens.size(), count},
                                     {"ids", ids.size(), params.width > 1 ? count : 0},
                                     {"sources", sources.size(), sources.empty() ? 0 : count},
                                     {"states", states.size(), slots * params.vocabulary},
                                     {"recent", recent.size(), slots},
                                     {"accepted", accepted.size(), slots},
                                     {"kept", kept.size(), rows},
                                     {"last_sources", last_sources.size(), rows}});
}

}  // namespace nibble
