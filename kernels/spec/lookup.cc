#include "kernels/spec/lookup.h"

#include <climits>

#include "kernels/spec/buffer_check.h"
#include "kernels/spec/sampling.h"
#include "kernels/spec/sizes.h"

namespace nibble {

absl::Status RememberTokensParams::Validate() const {
  return CheckExtents(kName, {{"tokens", tokens}});
}

absl::Status RememberTokensBuffers::Check(const RememberTokensParams& params) const {
  const size_t tokens = params.tokens;
  return CheckBuffers(params.kName,
                      {{"ids", ids.size(), tokens}, {"places", places.size(), tokens}});
}

absl::Status LookupParams::Validate() const {
  RETURN_IF_ERROR(CheckExtents(kName, {{"width", width}}, 1 + kMaxDrafts));
  RETURN_IF_ERROR(CheckExtents(kName, {{"rows", rows}, {"width", width}}, INT_MAX));
  if (page_tokens <= 0 || page_tokens % 4 != 0) {
    return Invalid(kName, ": page_tokens must be a multiple of 4, but is ", page_tokens);
  }
  if (window < 0) return Invalid(kName, ": window must not be negative, but is ", window);
  return absl::OkStatus();
}

absl::Status LookupBuffers::Check(const LookupParams& params) const {
  const size_t row_count = params.rows;
  RETURN_IF_ERROR(CheckBuffers(params.kName, {{"rows", rows.size(), row_count},
                                              {"ids", ids.size(), row_count * params.width},
                                              {"guesses", guesses.size(), row_count}}));
  return CheckAligned(params.kName, {{"history", history.data()}});
}

}  // namespace nibble
