#include "backend/model/joined_matrices.h"

#include <string>
#include <utility>

#include "absl/strings/strip.h"
#include "backend/model/decoder.h"

namespace nibble {
namespace {

constexpr char kJoinedQkv[] = "in_proj_qkvz.qkv.weight";

}  // namespace

std::vector<int> JoinedMatrix::RowsOf(const Part& part) const {
  const int pitch = whole.rows / key_heads;
  std::vector<int> rows;
  int first = part.first;
  for (const int section : part.sections) {
    for (int head = 0; head < key_heads; ++head) {
      for (int row = 0; row < section; ++row) rows.push_back(head * pitch + first + row);
    }
    first += section;
  }
  return rows;
}

void JoinProjections(int index, RecurrenceLayerSpec& layer) {
  const std::string prefix = LayerModule(index, "linear_attn.");
  layer.qkv.weight.name = prefix + kJoinedQkv;
  layer.gate.weight.name = prefix + "in_proj_qkvz.z.weight";
  layer.beta.weight.name = prefix + "in_proj_ba.b.weight";
  layer.decay.weight.name = prefix + "in_proj_ba.a.weight";
}

std::vector<JoinedMatrix> JoinedMatrices(const RecurrenceLayerSpec& layer) {
  absl::string_view prefix = layer.qkv.weight.name;
  if (!absl::ConsumeSuffix(&prefix, kJoinedQkv)) return {};
  const auto join = [&](const char* name, const MatrixSpec& first, std::vector<int> sections,
                        const MatrixSpec& second) {
    const int heads = layer.heads.key_heads;
    return JoinedMatrix{
        .whole = {std::string(prefix) + name, first.rows + second.rows, first.columns},
        .key_heads = heads,
        .parts = {{{first, 0, std::move(sections)},
                   {second, first.rows / heads, {second.rows / heads}}}}};
  };
  const int dim = layer.heads.dim, values = layer.heads.value_heads / layer.heads.key_heads;
  return {
      join("in_proj_qkvz.weight", layer.qkv.weight, {dim, dim, values * dim}, layer.gate.weight),
      join("in_proj_ba.weight", layer.beta.weight, {values}, layer.decay.weight)};
}

std::vector<JoinedMatrix> JoinedMatrices(const ModelSpec& model) {
  std::vector<JoinedMatrix> all;
  for (const LayerSpec& layer : model.layers) {
    if (!layer.has_recurrence()) continue;
    for (JoinedMatrix& joined : JoinedMatrices(layer.recurrence()))
      all.push_back(std::move(joined));
  }
  return all;
}

}  // namespace nibble
