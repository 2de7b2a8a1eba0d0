#pragma once

#include <filesystem>
#include <string>
#include <utility>

namespace nibble {

// Where a checkpoint is, and how its config differs from the saved one. The two travel together, so
// that the changes meant for one model cannot reach another.
struct CheckpointSource {
  CheckpointSource() = default;
  CheckpointSource(std::filesystem::path place,  // NOLINT(*-explicit-*)
                   std::string overrides = "")
      : path(std::move(place)), config_overrides(std::move(overrides)) {}

  std::filesystem::path path;
  std::string config_overrides;  // A JSON merge patch (RFC 7386), or empty.
};

}  // namespace nibble
