#include "backend/runtime/startup/tower_choice.h"

#include <filesystem>
#include <functional>
#include <numeric>
#include <string>
#include <utility>
#include <vector>

#include "absl/strings/str_replace.h"
#include "backend/runtime/tower/tower.h"

namespace nibble {
namespace {

// A tower may shorten the context to no less than this share.
constexpr double kLeastContextShare = 0.75;

absl::StatusOr<TowerSizes> Measure(const TowerSource& source, const DeviceProfile& profile) {
  const TowerSpec& spec = source.spec;
  TowerSizes sizes{.workspace_bytes = Tower::WorkspaceBytes(spec),
                   .row_tokens = spec.two_way ? spec.format.max_tokens() : 0};
  for (const MatrixSpec& matrix : spec.Matrices()) {
    ASSIGN_OR_RETURN(const MatrixSource stored, source.weights->Matrix(matrix));
    sizes.weight_bytes += profile.matrix_bytes(stored.loaded_shape());
  }
  // The two large ones are kept in 16 bits, and the vectors count for little.
  for (const TensorSpec& tensor : spec.Tensors()) {
    sizes.weight_bytes += std::accumulate(tensor.shape.begin(), tensor.shape.end(), sizeof(Bf16),
                                          std::multiplies<>());
  }
  return sizes;
}

}  // namespace

absl::StatusOr<TowerChoice> ChooseTower(const BackendOptions& options, const DeviceProfile& profile,
                                        const Checkpoint& checkpoint, const ModelSpec& spec,
                                        const PlanWithTower& plan_with) {
  if (!options.images.enabled) return absl::NotFoundError("it was started with --no-images");
  ASSIGN_OR_RETURN(TowerSource source,
                   checkpoint.OpenTower(spec, options.images, options.random_weights));
  ASSIGN_OR_RETURN(const TowerSizes sizes, Measure(source, profile));
  ASSIGN_OR_RETURN(const MemoryPlan without, plan_with({}));
  absl::StatusOr<MemoryPlan> plan = plan_with(sizes);
  if (plan.ok() && plan->context < kLeastContextShare * without.context) {
    plan = absl::ResourceExhaustedError(
        absl::StrCat("it would leave a context of only ", plan->context,
                     " tokens; lower --max-context or --max-image-tokens"));
  }
  RETURN_IF_ERROR(InContext("the vision tower does not fit", plan.status()));
  return TowerChoice{std::move(source), *std::move(plan)};
}

absl::Status WithoutFolders(const absl::Status& cause, const BackendOptions& options) {
  std::vector<std::pair<std::string, std::string>> removals;
  for (const std::filesystem::path& file : {options.folder.path, options.images.mmproj}) {
    std::error_code ignored;
    const std::filesystem::path whole = std::filesystem::absolute(file, ignored).parent_path();
    if (std::filesystem::is_directory(file, ignored) && file.has_relative_path())
      removals.emplace_back(file / "", "");
    // A split model's mmproj file may be one folder up.
    for (const std::filesystem::path& folder : {file.parent_path(), whole, whole.parent_path()}) {
      if (folder.has_relative_path()) removals.emplace_back(folder / "", "");
    }
  }
  return {cause.code(), absl::StrReplaceAll(cause.message(), removals)};
}

}  // namespace nibble
