#include "server/app/check_model.h"

#include <cerrno>
#include <cstdlib>
#include <cstring>
#include <filesystem>

#include "absl/strings/str_format.h"
#include "absl/strings/str_join.h"
#include "backend/checkpoint/checkpoint.h"
#include "backend/open/estimate.h"
#include "base/format_bytes.h"
#include "server/app/find_checkpoints.h"
#include "server/app/model_reader.h"

namespace nibble {
namespace {

namespace fs = std::filesystem;

template <class... Pieces>
std::string Line(const char* name, const Pieces&... pieces) {
  return absl::StrCat(absl::StrFormat("%-16s", name), pieces..., "\n");
}

std::string Report(const ModelEstimate& estimate, size_t adapters) {
  std::string report;
  const auto line = [&](const char* name, const auto&... pieces) {
    report += Line(name, pieces...);
  };
  line("supported", "yes");
  line("architecture", estimate.architecture);
  line("weight_formats", absl::StrJoin(estimate.weight_formats, ", "));
  if (adapters > 0) line("adapters", adapters);
  line("drafter", estimate.drafter);
  if (!absl::IsNotFound(estimate.images)) {
    line("images", estimate.images.ok() ? "yes" : "no: ", estimate.images.message());
  }
  line("weights", FormatBytes(estimate.weight_bytes));
  line("workspaces", FormatBytes(estimate.workspace_bytes));
  line("kv_cache", FormatBytes(estimate.cache_bytes), " for one request of ", estimate.context,
       " tokens");
  line("memory",
       FormatBytes(estimate.weight_bytes + estimate.workspace_bytes + estimate.cache_bytes),
       estimate.on_gpu ? " on a GPU, beside what CUDA itself takes" : " on the CPU");
  return report;
}

// Once a model has been found, a file or a tensor that it lacks is a fault of the model.
absl::Status AsVerdict(const absl::Status& status) {
  return absl::IsNotFound(status) ? Invalid(status.message()) : status;
}

absl::Status CheckSmallFiles(const Flags& flags, const CheckpointPaths& found,
                             const ModelSpec& spec) {
  ASSIGN_OR_RETURN(const auto chat_template, ReadTemplateFlag(flags));
  ASSIGN_OR_RETURN(const auto reader, ModelReader::Open(flags, found.base, spec, chat_template));
  return reader->ReadVariants(found).status();
}

const char* Obstacle(absl::StatusCode code) {
  switch (code) {
    case absl::StatusCode::kNotFound:
      return "not found";
    case absl::StatusCode::kPermissionDenied:
      return "access refused";
    case absl::StatusCode::kUnavailable:
      return "the Hub cannot be reached";
    default:
      return "the files cannot be fetched";
  }
}

}  // namespace

absl::StatusOr<std::string> CheckModel(const Flags& flags) {
  std::error_code ignored;
  std::string scratch = fs::temp_directory_path(ignored) / "nibble-check-XXXXXX";
  if (mkdtemp(scratch.data()) == nullptr) {
    return absl::FailedPreconditionError(
        absl::StrCat("cannot make ", scratch, ": ", std::strerror(errno), "; set TMPDIR"));
  }
  ScratchFolders temporary;
  temporary.Add(scratch);

  BackendOptions options = flags.backend;
  const auto check_configs = [&](const CheckpointPaths& found) {
    options.folder = {found.base, flags.config_overrides};
    options.adapters = found.adapters;
    options.draft.folder = found.drafter;
    return AsVerdict(CheckConfigs(options).status());
  };
  ASSIGN_OR_RETURN(const CheckpointPaths found, FindCheckpoints(flags, check_configs, scratch));
  options.folder = {found.base, flags.config_overrides};
  options.draft.folder = found.drafter;
  const auto is_header = [&](const fs::path& path) { return path.native().starts_with(scratch); };
  const bool headers_only = is_header(found.base);
  const absl::StatusOr<ModelEstimate> estimate =
      EstimateModel(options, headers_only || is_header(found.drafter));
  RETURN_IF_ERROR(AsVerdict(estimate.status()));
  // A GGUF file's header has its tokenizer.
  if (!headers_only || fs::is_regular_file(found.base, ignored)) {
    ASSIGN_OR_RETURN(const ModelSpec spec, LoadModelSpec(*OpenCheckpoint(options.folder)));
    RETURN_IF_ERROR(AsVerdict(CheckSmallFiles(flags, found, spec)));
  }
  return Report(*estimate, found.adapters.size());
}

std::string FailedCheckReport(const absl::Status& failure) {
  if (absl::IsInvalidArgument(failure)) return Line("supported", "no");
  return Line("supported", "unknown") + Line("cause", Obstacle(failure.code()));
}

}  // namespace nibble
