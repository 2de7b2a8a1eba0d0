#pragma once

#include <filesystem>
#include <functional>
#include <memory>
#include <string>
#include <vector>

#include "server/app/flags.h"
#include "server/hub/scratch_folders.h"

namespace nibble {

// The folders or GGUF files that --model, --lora and --draft stand for.
struct CheckpointPaths {
  struct Variant {
    std::vector<std::string> names;
    int adapter;  // Among `adapters`, or kNoAdapter.
  };

  std::filesystem::path base;
  std::vector<std::filesystem::path> adapters;
  std::filesystem::path drafter;  // Empty unless --draft names a checkpoint.
  std::vector<Variant> variants;  // The first is that of --model.
  // With --random-weights, the paths may be temporary copies of headers, which this keeps.
  std::shared_ptr<ScratchFolders> scratch = std::make_shared<ScratchFolders>();
};

// Downloads what is missing. `check` runs once, before the weights of the base and the drafter are
// downloaded. For `headers_folder`, see ResolveOptions.
absl::StatusOr<CheckpointPaths> FindCheckpoints(
    const Flags& flags, const std::function<absl::Status(const CheckpointPaths&)>& check,
    const std::filesystem::path& headers_folder = {});

}  // namespace nibble
