// Chooses which files of a folder or a Hub repository hold the weights.
#pragma once

#include <optional>
#include <span>
#include <string>
#include <string_view>
#include <vector>

#include "base/status.h"

namespace nibble {

inline constexpr char kWeightIndexFile[] = "model.safetensors.index.json";
// Where compressed-tensors puts a model's MTP layer. The index need not name it.
inline constexpr char kMtpFile[] = "model_mtp.safetensors";

struct WeightFiles {
  std::vector<std::string> names;  // Sorted, and all among the files given.
  std::string warning;             // For the log, unless it is empty.
};

// In a folder, a set of shards that the index does not name is refused. A Hub repository may keep
// stale shards, since only the indexed files are downloaded.
enum class WeightSource { kFolder, kHub };

// Follows the index if it names any file that is there. Otherwise it takes model.safetensors, or
// with a warning a k-of-n set at the top level. It refuses whenever the result might be an older
// set of weights than the folder's owner meant. An error names the missing files, the two sets, or
// the unsupported kind of weights that it found instead; the caller adds where it looked.
//
// `files` are relative paths, and `index` is the text of kWeightIndexFile if that is among them.
absl::StatusOr<WeightFiles> ChooseWeightFiles(std::span<const std::string> files,
                                              std::optional<std::string_view> index,
                                              WeightSource source = WeightSource::kFolder);

}  // namespace nibble
