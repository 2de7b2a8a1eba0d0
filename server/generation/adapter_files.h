// Finds adapters among the subfolders of --lora-dir, whose files may change at any time.
#pragma once

#include <filesystem>
#include <string>
#include <string_view>
#include <vector>

#include "base/status.h"

namespace nibble {

struct AdapterFiles {
  bool operator==(const AdapterFiles&) const = default;

  std::filesystem::path folder;  // Without links.
  // The adapter's name, and the identity, size and times of each of its files. It differs after any
  // change to them.
  std::string version;
};

// NOT_FOUND unless `root` has a subfolder of that name with an adapter's config. Any other error
// says why it cannot be used, such as a link that leads out of `root`.
absl::StatusOr<AdapterFiles> FindAdapterFiles(const std::filesystem::path& root,
                                              std::string_view name);

// The names of the subfolders that have an adapter's config, sorted.
std::vector<std::string> ListAdapters(const std::filesystem::path& root);

}  // namespace nibble
