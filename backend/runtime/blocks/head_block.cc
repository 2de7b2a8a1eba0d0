#include <optional>
#include <utility>

#include "backend/runtime/blocks/block_parts.h"
#include "backend/runtime/blocks/plain_blocks.h"

namespace nibble {
namespace {

struct PlainHead final : Head {
  absl::Status Run(const Pass& pass, const HeadSlice& slice) override {
    const std::span<Bf16> normed = Take(pass.scratch.hidden, slice.rows, norm.columns());
    std::span<const Bf16> x = pass.residual;
    if (!slice.sources.empty()) {
      RETURN_IF_ERROR(Execute(pass.device, GatherParams{pass.tokens, slice.rows, norm.columns()},
                              GatherBuffers{pass.residual, slice.sources, normed}));
      x = normed;
    }
    RETURN_IF_ERROR(norm.Run(pass.device, x, normed));
    RETURN_IF_ERROR(projection.Run(pass.device, normed, slice.logits));
    if (!pass.adapters.empty()) RETURN_IF_ERROR(RunSaved(pass, slice, normed));
    if (!cap) return absl::OkStatus();
    return Execute(pass.device, SoftCapParams{slice.rows, projection.rows(), *cap},
                   SoftCapBuffers{slice.logits});
  }

  absl::Status RunSaved(const Pass& pass, const HeadSlice& slice, std::span<const Bf16> x) const {
    for (const auto& [adapter, matrix] : saved) {
      const std::span<float> logits = saved_logits.first(slice.logits.size());
      RETURN_IF_ERROR(Projection(matrix).Run(pass.device, x, logits));
      RETURN_IF_ERROR(TakeRows(pass, adapter, slice.sources, std::as_bytes(logits),
                               std::as_writable_bytes(slice.logits)));
    }
    return absl::OkStatus();
  }

  Norm norm;
  Projection projection;
  std::vector<SavedMatrix> saved;
  Array<float> saved_logits;
  std::optional<float> cap;
};

}  // namespace

absl::StatusOr<std::unique_ptr<Head>> MakeHead(const ModelSpec& spec,
                                               std::shared_ptr<const Matrix> matrix, Loader& loader,
                                               const Limits& limits) {
  auto head = std::make_unique<PlainHead>();
  ASSIGN_OR_RETURN(head->norm, Norm::Load(spec.final_norm, loader));
  head->projection = Projection(std::move(matrix));
  ASSIGN_OR_RETURN(head->saved, loader.LoadSaved(MatrixSpec::Role::kHead));
  if (!head->saved.empty()) {
    const size_t logits = static_cast<size_t>(limits.head_rows) * spec.vocabulary_size;
    ASSIGN_OR_RETURN(head->saved_logits, loader.device().Allocate<float>(logits));
  }
  head->cap = spec.logit_cap;
  return head;
}

}  // namespace nibble
