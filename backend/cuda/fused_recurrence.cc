#include <vector>

#include "backend/cuda/fused_block.h"
#include "backend/runtime/blocks/recurrence_core.h"

namespace nibble {
namespace {

// The four input projections in order, in as few stacks as suits their formats. Quantizers often
// leave the two small ones in 16 bits. A ring's stages are as large as a matrix's largest tiles, so
// those two then stay apart. The result is empty if one of the four has no fused form.
absl::StatusOr<std::vector<ProjectionStack>> StacksOf(const RecurrenceLayerSpec& spec,
                                                      const Loader& loader) {
  const ProjectionStack parts = {&spec.qkv, &spec.gate, &spec.decay, &spec.beta};
  ASSIGN_OR_RETURN(const MatrixSource gate, loader.weights().Matrix(spec.gate.weight));
  bool small_are_wider = false;
  for (const ProjectionSpec* small : {&spec.decay, &spec.beta}) {
    ASSIGN_OR_RETURN(const MatrixSource source, loader.weights().Matrix(small->weight));
    small_are_wider |= source.loaded_shape().format.kind == WeightFormat::Kind::kDense &&
                       gate.loaded_shape().format.kind != WeightFormat::Kind::kDense;
  }
  std::vector<ProjectionStack> stacks;
  for (auto first = parts.begin(); first != parts.end(); first += std::ssize(stacks.back())) {
    ProjectionStack& stack = stacks.emplace_back(first, parts.end());
    // The rows of a stack are its parts' pitch, which for the first two is a multiple of 8.
    if (first - parts.begin() < 2 && (small_are_wider || spec.heads.value_heads % 8 != 0))
      stack.resize(stack.size() - 2);
    for (; !stack.empty(); stack.pop_back()) {
      ASSIGN_OR_RETURN(const bool loads, StackedProjection::CanLoad(stack, {}, loader));
      if (loads) break;
    }
    if (stack.empty()) return std::vector<ProjectionStack>();
  }
  return stacks;
}

class FusedRecurrence : public FusedBlock {
 public:
  absl::Status Load(const RecurrenceLayerSpec& spec, int index,
                    const std::vector<ProjectionStack>& stacks, const FusedScratch& scratch,
                    Loader& loader) {
    RETURN_IF_ERROR(LoadEnds({&spec.norm, 1}, {}, scratch, loader));
    for (const ProjectionStack& parts : stacks) {
      Stack& stack = stacks_.emplace_back();
      ASSIGN_OR_RETURN(stack.projection, StackedProjection::Load(parts, {}, loader));
      for (const ProjectionSpec* part : parts) stack.part_rows.push_back(part->weight.rows);
    }
    ASSIGN_OR_RETURN(core_, RecurrenceCore::Load(spec, index, loader));
    ASSIGN_OR_RETURN(output_, StackedProjection::Load({&spec.output}, {}, loader));
    return absl::OkStatus();
  }

 private:
  struct Stack {
    StackedProjection projection;
    std::vector<int> part_rows;
  };

  absl::Status RunFused(const Call& call) override {
    RecurrenceCore::Input inputs[4], *next = inputs;
    std::span<Bf16> room = scratch().qkv.span();
    for (const Stack& stack : stacks_) {
      ASSIGN_OR_RETURN(const LinearSpec spec, stack.projection.SpecFor(call.pass.tokens));
      std::span<Bf16> y = room.first(spec->output_bytes() / sizeof(Bf16));
      room = room.subspan(y.size());
      RETURN_IF_ERROR(ProjectNormed(call.device, spec, call.Through(stack.projection), y));
      for (const int rows : stack.part_rows) {
        *next++ = {y, spec->matrix.rows};
        y = y.subspan(rows);
      }
    }
    ASSIGN_OR_RETURN(const std::span<const Bf16> y,
                     core_.Run(call.pass, {inputs[0], inputs[1], inputs[2], inputs[3]}));
    return call.AddProjected(y, output_);
  }

  std::vector<Stack> stacks_;
  RecurrenceCore core_;
  StackedProjection output_;
};

}  // namespace

MaybeFused MakeFusedRecurrence(const LayerSpec& layer, int index, const FusedScratch& scratch,
                               Loader& loader) {
  const RecurrenceLayerSpec& spec = layer.recurrence();
  if (spec.heads.value_width() % cuda::kTileColumns != 0) return nullptr;
  ASSIGN_OR_RETURN(const std::vector<ProjectionStack> stacks, StacksOf(spec, loader));
  if (stacks.empty()) return nullptr;
  auto block = std::make_unique<FusedRecurrence>();
  RETURN_IF_ERROR(block->Load(spec, index, stacks, scratch, loader));
  return block;
}

}  // namespace nibble
