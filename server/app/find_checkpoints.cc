#include "server/app/find_checkpoints.h"

#include <set>

#include "backend/checkpoint/adapter_config.h"
#include "backend/checkpoint/folder_checkpoint.h"
#include "server/hub/resolve.h"
#include "server/log/log.h"
#include "server/text/utf8.h"

namespace nibble {
namespace {

namespace fs = std::filesystem;

absl::Status CheckNames(const CheckpointPaths& found) {
  std::set<std::string> taken;
  for (const CheckpointPaths::Variant& variant : found.variants) {
    for (const std::string& name : std::set(variant.names.begin(), variant.names.end())) {
      if (taken.insert(name).second) continue;
      return Invalid("two models have the name ", Quoted(name),
                     "; change it in --lora or --served-model-name");
    }
  }
  return absl::OkStatus();
}

}  // namespace

absl::StatusOr<CheckpointPaths> FindCheckpoints(
    const Flags& flags, const std::function<absl::Status(const CheckpointPaths&)>& check,
    const fs::path& headers_folder) {
  CheckpointPaths found{.variants = {{flags.served_names, kNoAdapter}}};
  if (flags.served_names.empty()) found.variants[0].names = {DefaultModelName(flags.model)};
  const auto check_base = [&](const fs::path& folder) {
    found.base = folder;
    RETURN_IF_ERROR(CheckNames(found));
    return check(found);
  };
  const auto resolve = [&](const std::string& place, bool adapter) {
    const DraftOptions::Source draft = flags.backend.draft.source;
    ResolveOptions options{
        .config_only = flags.backend.random_weights && !adapter,
        .adapter = adapter,
        .mtp = draft == DraftOptions::Source::kAuto || draft == DraftOptions::Source::kMtp,
        .images = flags.backend.images.enabled && flags.backend.images.mmproj.empty(),
        .scratch = found.scratch,
        .check_before_weights = check_base};
    if (!headers_folder.empty())
      options.headers_folder = headers_folder / absl::StrCat(found.adapters.size());
    return ResolveModel(place, options);
  };
  const auto resolve_drafter = [&](bool config_only) -> absl::Status {
    if (flags.drafter.empty()) return absl::OkStatus();
    if (std::error_code ignored;
        flags.drafter.find('/') == std::string::npos && !fs::exists(flags.drafter, ignored)) {
      return Invalid("--draft must be auto, none, mtp, lookup, a folder or OWNER/NAME, but is \"",
                     flags.drafter, "\"");
    }
    ResolveOptions options{.config_only = config_only, .drafter = true, .scratch = found.scratch};
    if (!headers_folder.empty()) options.headers_folder = headers_folder / "drafter";
    const absl::StatusOr<fs::path> folder = ResolveModel(flags.drafter, options);
    RETURN_IF_ERROR(InContext("--draft", folder.status()));
    found.drafter = *folder;
    return absl::OkStatus();
  };

  RETURN_IF_ERROR(resolve_drafter(/*config_only=*/true));
  for (const auto& [name, place] : flags.adapters) {
    const absl::StatusOr<fs::path> folder = resolve(place, /*adapter=*/true);
    RETURN_IF_ERROR(InContext("--lora " + name, folder.status()));
    found.variants.push_back({{name}, static_cast<int>(found.adapters.size())});
    found.adapters.push_back(*folder);
  }

  absl::StatusOr<fs::path> folder = resolve(flags.model, /*adapter=*/false);
  RETURN_IF_ERROR(folder.status());
  std::vector<std::string> files;
  if (std::error_code ignored; !fs::is_regular_file(*folder, ignored)) {
    ASSIGN_OR_RETURN(files, ListFolder(*folder));
  }
  if (HoldsOnlyAnAdapter(files)) {
    const absl::StatusOr<AdapterConfig> config = AdapterConfig::Load(*folder);
    if (!config.ok()) return Invalid(config.status().message());  // It was found, but is unfit.
    const absl::StatusOr<std::string> base = config->Base();
    const std::string context =
        absl::StrCat("the base of ", flags.model,
                     " (to use another, give --model BASE --lora NAME=", flags.model, ")");
    RETURN_IF_ERROR(InContext(context, base.status()));
    found.variants[0].adapter = static_cast<int>(found.adapters.size());
    found.adapters.push_back(*folder);
    // An adapter's folder often has its base's name, which then means the adapter.
    const std::string base_name = DefaultModelName(*base);
    if (std::ranges::count(found.variants[0].names, base_name) == 0 &&
        ValidUtf8Bytes(base_name) == base_name.size())
      found.variants.push_back({{base_name}, kNoAdapter});
    folder = resolve(*base, /*adapter=*/false);
    RETURN_IF_ERROR(InContext(context, folder.status()));
  }
  if (found.base.empty()) RETURN_IF_ERROR(check_base(*folder));
  found.base = *folder;
  if (!flags.backend.random_weights) RETURN_IF_ERROR(resolve_drafter(/*config_only=*/false));
  return found;
}

}  // namespace nibble
