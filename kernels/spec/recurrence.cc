#include "kernels/spec/recurrence.h"

#include <climits>
#include <cmath>

#include "kernels/spec/buffer_check.h"
#include "kernels/spec/sampling.h"
#include "kernels/spec/sizes.h"

namespace nibble {

absl::Status RecurrentHeads::Validate() const {
  if (!has_usable_dim()) return Invalid("recurrence: dim must be ", kDims, ", but is ", dim);
  RETURN_IF_ERROR(CheckExtents("recurrence", {{"key_heads", key_heads}}));
  RETURN_IF_ERROR(CheckExtents("recurrence", {{"value_heads", value_heads}}, UINT16_MAX));
  if (value_heads % key_heads != 0) {
    return Invalid("recurrence: value_heads (", value_heads, ") must be a multiple of key_heads (",
                   key_heads, ")");
  }
  return absl::OkStatus();
}

absl::Status RecurrenceParams::Validate() const {
  RETURN_IF_ERROR(heads.Validate());
  RETURN_IF_ERROR(CheckExtents("recurrence", {{"tokens", tokens}}));
  RETURN_IF_ERROR(CheckExtents("recurrence", {{"rows", rows}}, UINT16_MAX));
  RETURN_IF_ERROR(CheckExtents("recurrence", {{"page_entries", page_entries}}));
  RETURN_IF_ERROR(CheckExtents(
      "recurrence",
      {{"slabs", pool.slabs}, {"pages", pool.pages}, {"slab_page_bytes", pool.slab_page_bytes}}));
  if (decode_rows < 0 || decode_rows > rows) {
    return Invalid("recurrence: decode_rows must be from 0 to rows (", rows, "), but is ",
                   decode_rows);
  }
  if (width < 1 || width > 1 + kMaxDrafts ||
      (width > 1 && (decode_rows != rows || rows * width != tokens))) {
    return Invalid("recurrence: width cannot be ", width, " with ", tokens, " tokens in ", rows,
                   " rows, of which ", decode_rows, " decode");
  }
  if (pool.slab_page_bytes % 16 != 0 || pool.slab_page_bytes < heads.cell_bytes()) {
    return Invalid("recurrence: slab_page_bytes must be a multiple of 16 and at least ",
                   heads.cell_bytes(), ", but is ", pool.slab_page_bytes);
  }
  if (first_cell < 0 || first_cell > INT_MAX - heads.cells()) {
    return Invalid("recurrence: first_cell cannot be ", first_cell);
  }
  if (!std::isfinite(eps) || eps < 0) {
    return Invalid("recurrence: eps must be finite and not negative, but is ", eps);
  }
  if (qkv_pitch < heads.channels() || gate_pitch < heads.value_width() ||
      decay_pitch < heads.value_heads || beta_pitch < heads.value_heads) {
    return Invalid("recurrence: an input's pitch is less than its width");
  }
  if (qkv_pitch % 8 != 0 || gate_pitch % 8 != 0) {
    return Invalid("recurrence: qkv_pitch and gate_pitch must be multiples of 8, but are ",
                   qkv_pitch, " and ", gate_pitch);
  }
  return absl::OkStatus();
}

size_t RecurrenceParams::output_elements() const {
  return static_cast<size_t>(tokens) * heads.value_width();
}

absl::Status RecurrenceBuffers::Check(const RecurrenceParams& params) const {
  const RecurrentHeads& heads = params.heads;
  const auto input = [&](int pitch, int width) {
    return Elements(params.tokens - 1, pitch) + width;
  };
  const size_t value_heads = heads.value_heads, row_count = params.rows,
               entries = params.page_entries;
  RETURN_IF_ERROR(CheckBuffers(
      params.kName,
      {{"qkv", qkv.size(), input(params.qkv_pitch, heads.channels())},
       {"gate", gate.size(), input(params.gate_pitch, heads.value_width())},
       {"decay", decay.size(), input(params.decay_pitch, heads.value_heads)},
       {"beta", beta.size(), input(params.beta_pitch, heads.value_heads)},
       {"convolution", convolution.size(), Elements(heads.channels(), kConvolutionWidth)},
       {"decay_log", decay_log.size(), value_heads},
       {"decay_bias", decay_bias.size(), value_heads},
       {"norm_weight", norm_weight.size(), static_cast<size_t>(heads.dim)},
       {"rows", rows.size(), row_count},
       {"pages", pages.size(), entries},
       {"pool", pool.size(), params.pool.bytes()},
       {"y", y.size(), params.output_elements()},
       {"log", log.size(), params.width > 1 ? Elements(params.tokens, heads.log_pitch()) : 0}}));
  return CheckAligned(params.kName, {{"qkv", qkv.data()},
                                     {"gate", gate.data()},
                                     {"convolution", convolution.data()},
                                     {"norm_weight", norm_weight.data()},
                                     {"pool", pool.data()},
                                     {"y", y.data()}});
}

absl::Status RecurrenceCommitParams::Validate() const {
  RETURN_IF_ERROR(heads.Validate());
  RETURN_IF_ERROR(CheckExtents(kName, {{"rows", rows}, {"width", width}}, INT_MAX));
  RETURN_IF_ERROR(CheckExtents(kName, {{"layers", layers}}, UINT16_MAX));
  RETURN_IF_ERROR(CheckExtents(kName, {{"layers", layers}, {"cells", heads.cells()}}, INT_MAX));
  // The log is read element by element, so its pitch need not be a multiple of 8.
  RecurrenceParams last = Layer(layers - 1);
  last.qkv_pitch = last.gate_pitch = heads.channels();
  return last.Validate();
}

absl::Status RecurrenceCommitBuffers::Check(const RecurrenceCommitParams& params) const {
  const RecurrentHeads& heads = params.heads;
  const size_t row_count = params.rows, entries = params.page_entries;
  RETURN_IF_ERROR(CheckBuffers(
      params.kName,
      {{"log", log.size(), Elements(params.layers, params.rows * params.width, heads.log_pitch())},
       {"convolution", convolution.size(),
        Elements(params.layers, heads.channels(), kConvolutionWidth)},
       {"decay_log", decay_log.size(), Elements(params.layers, heads.value_heads)},
       {"decay_bias", decay_bias.size(), Elements(params.layers, heads.value_heads)},
       {"rows", rows.size(), row_count},
       {"kept", kept.size(), row_count},
       {"pages", pages.size(), entries},
       {"pool", pool.size(), params.pool.bytes()}}));
  return CheckAligned(params.kName, {{"convolution", convolution.data()}, {"pool", pool.data()}});
}

}  // namespace nibble
