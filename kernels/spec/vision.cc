#include "kernels/spec/vision.h"

#include <climits>
#include <cmath>

#include "kernels/spec/buffer_check.h"
#include "kernels/spec/sizes.h"

namespace nibble {

absl::Status PatchesParams::Validate() const {
  RETURN_IF_ERROR(CheckExtents(kName, {{"width", width}, {"height", height}}, INT_MAX / 3));
  RETURN_IF_ERROR(CheckExtents(kName, {{"side", side}, {"side", side}}, INT_MAX / 3));
  for (const float value : scale) RETURN_IF_ERROR(CheckFinite(kName, "scale", value));
  for (const float value : shift) RETURN_IF_ERROR(CheckFinite(kName, "shift", value));
  return CheckExtents(kName, {{"patches", patches}, {"side", side}, {"side", side}});
}

absl::Status PatchesBuffers::Check(const PatchesParams& p) const {
  return CheckBuffers(p.kName, {{"pixels", pixels.size(), Elements(p.height, p.width, 3)},
                                {"places", places.size(), Elements(p.patches, 1)},
                                {"y", y.size(), Elements(p.patches, p.side * p.side, 3)}});
}

absl::Status AddPositionsParams::Validate() const {
  RETURN_IF_ERROR(CheckExtents(kName, {{"patches", patches}, {"columns", columns}}));
  RETURN_IF_ERROR(CheckExtents(kName, {{"grid_rows", grid_rows}, {"grid_columns", grid_columns}}));
  RETURN_IF_ERROR(CheckExtents(
      kName, {{"side", side}, {"side", table == PositionTable::kSquare ? side : 2}}, INT_MAX));
  if (table == PositionTable::kAxes && (grid_rows > side || grid_columns > side)) {
    return Invalid(kName, ": a grid of ", grid_rows, " x ", grid_columns,
                   " patches is beyond the table's side of ", side);
  }
  return absl::OkStatus();
}

absl::Status AddPositionsBuffers::Check(const AddPositionsParams& p) const {
  return CheckBuffers(p.kName, {{"table", table.size(), Elements(p.table_rows(), p.columns)},
                                {"places", places.size(), Elements(p.patches, 1)},
                                {"y", y.size(), Elements(p.patches, p.columns)}});
}

absl::Status LayerNormParams::Validate() const {
  if (!std::isfinite(eps) || eps < 0) {
    return Invalid(kName, ": eps must be finite and not negative, but is ", eps);
  }
  return CheckExtents(kName, {{"rows", rows}, {"columns", columns}});
}

absl::Status LayerNormBuffers::Check(const LayerNormParams& p) const {
  const size_t count = Elements(p.rows, p.columns), columns = p.columns;
  return CheckBuffers(p.kName, {{"x", x.size(), count},
                                {"weight", weight.size(), columns},
                                {"bias", bias.size(), columns},
                                {"y", y.size(), count}});
}

absl::Status GeluParams::Validate() const { return CheckExtents(kName, {{"elements", elements}}); }

absl::Status GeluBuffers::Check(const GeluParams& p) const {
  return CheckBuffers(p.kName, {{"x", x.size(), static_cast<size_t>(p.elements)}});
}

absl::Status ClampParams::Validate() const {
  if (!(low <= high))
    return Invalid(kName, ": low (", low, ") must not be above high (", high, ")");
  return CheckExtents(kName, {{"elements", elements}});
}

absl::Status ClampBuffers::Check(const ClampParams& p) const {
  const auto count = static_cast<size_t>(p.elements);
  return CheckBuffers(p.kName, {{"x", x.size(), count}, {"y", y.size(), count}});
}

absl::Status AxialRopeParams::Validate() const {
  RETURN_IF_ERROR(CheckExtents(kName, {{"heads", heads}, {"head_dim", head_dim}}, INT_MAX));
  RETURN_IF_ERROR(
      CheckExtents(kName, {{"tokens", tokens}, {"heads", heads}, {"head_dim", head_dim}}));
  RETURN_IF_ERROR(CheckExtents(kName, {{"axes", axes}, {"parts", parts}, {"pairs", pairs}}));
  if (head_dim % parts != 0 || distance < pairs || distance > head_dim / parts - pairs) {
    return Invalid(kName, ": ", pairs, " pairs at a distance of ", distance, " do not fit each of ",
                   parts, " parts of a head of ", head_dim);
  }
  return CheckFinite(kName, "magnitude", magnitude);
}

absl::Status AxialRopeBuffers::Check(const AxialRopeParams& p) const {
  return CheckBuffers(p.kName, {{"x", x.size(), Elements(p.tokens, p.heads, p.head_dim)},
                                {"positions", positions.size(), Elements(p.tokens, p.axes)},
                                {"turns", turns.size(), Elements(p.parts, p.pairs)},
                                {"pair_axes", pair_axes.size(), Elements(p.parts, p.pairs)}});
}

absl::Status PoolParams::Validate() const {
  return CheckExtents(kName, {{"rows", rows}, {"group", group}, {"columns", columns}});
}

absl::Status PoolBuffers::Check(const PoolParams& p) const {
  const size_t columns = p.columns;
  return CheckBuffers(p.kName, {{"x", x.size(), Elements(p.rows, p.group, p.columns)},
                                {"scale", scale.size(), columns},
                                {"shift", shift.size(), columns},
                                {"y", y.size(), Elements(p.rows, p.columns)}});
}

}  // namespace nibble
