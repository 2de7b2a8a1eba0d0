#pragma once

#include <filesystem>
#include <functional>
#include <string>
#include <vector>

#include "server/flags.h"

namespace nibble {

// The folders that --model and --lora stand for.
struct Checkpoints {
  struct Variant {
    std::vector<std::string> names;
    int adapter;  // Among `adapters`, or kNoAdapter.
  };

  std::filesystem::path base;
  std::vector<std::filesystem::path> adapters;
  std::vector<Variant> variants;  // The first is that of --model.
};

// Downloads what is missing. `check` runs once, as soon as it can: before the base's weights come.
// A `headers_folder` is as ResolveOptions has it.
absl::StatusOr<Checkpoints> FindCheckpoints(
    const Flags& flags, const std::function<absl::Status(const Checkpoints&)>& check,
    const std::filesystem::path& headers_folder = {});

}  // namespace nibble
