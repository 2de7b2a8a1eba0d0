#include "backend/checkpoint/weight_files.h"

#include <algorithm>
#include <map>
#include <set>
#include <utility>

#include "absl/strings/numbers.h"
#include "absl/strings/str_format.h"
#include "absl/strings/str_join.h"
#include "absl/strings/str_split.h"
#include "base/json_file.h"

namespace nibble {
namespace {

using Names = std::set<std::string>;

constexpr char kSingleFile[] = "model.safetensors";
constexpr std::string_view kExtension = ".safetensors";

// Files named STEM-00001-of-00003.safetensors and so on, where STEM starts with "model".
struct ShardSet {
  std::string stem;
  int count = 0, digits = 0;

  std::string Name(int shard) const {
    return absl::StrFormat("%s-%0*d-of-%0*d.safetensors", stem, digits, shard, digits, count);
  }
  // gpt-oss has one more, which is number 0.
  Names All(const Names& present) const {
    Names names;
    for (int shard = present.contains(Name(0)) ? 0 : 1; shard <= count; ++shard) {
      names.insert(Name(shard));
    }
    return names;
  }
  friend auto operator<=>(const ShardSet&, const ShardSet&) = default;
};

std::optional<ShardSet> ShardSetOf(std::string_view name) {
  if (!name.starts_with("model") || !name.ends_with(kExtension) ||
      name.find('/') != std::string_view::npos) {
    return std::nullopt;
  }
  name.remove_suffix(kExtension.size());
  const std::vector<std::string> parts = absl::StrSplit(Text(name), '-');
  if (parts.size() < 4 || parts[parts.size() - 2] != "of") return std::nullopt;
  ShardSet set{.stem = absl::StrJoin(parts.begin(), parts.end() - 3, "-"),
               .digits = static_cast<int>(parts.back().size())};
  if (!absl::SimpleAtoi(parts.back(), &set.count) || set.count < 1 || set.count > 9999) {
    return std::nullopt;
  }
  return set;
}

absl::StatusOr<Names> ShardsInIndex(std::string_view text) {
  ASSIGN_OR_RETURN(const JsonNode index, JsonNode::Parse(text, kWeightIndexFile));
  ASSIGN_OR_RETURN(const auto tensors, index["weight_map"].Members());
  if (tensors.empty()) return index["weight_map"].Error("names no tensors; download it again");
  Names shards;
  for (const auto& [tensor, file] : tensors) {
    ASSIGN_OR_RETURN(std::string name, file.Get<std::string>());
    shards.insert(std::move(name));
  }
  return shards;
}

// Lists the files of `wanted` that are not present, as in "a, b, c and 4 more". The result is empty
// if there are none.
std::string Missing(const Names& wanted, const Names& present) {
  constexpr size_t kListed = 3;
  std::vector<std::string> missing;
  std::ranges::set_difference(wanted, present, std::back_inserter(missing));
  if (missing.size() <= kListed) return absl::StrJoin(missing, ", ");
  return absl::StrCat(absl::StrJoin(missing.begin(), missing.begin() + kListed, ", "), " and ",
                      missing.size() - kListed, " more");
}

absl::Status MissingShards(const std::string& missing) {
  return absl::NotFoundError(
      absl::StrCat("the checkpoint lacks ", missing, "; download the model again"));
}

absl::Status NoWeights(const Names& files) {
  std::string advice = "download the model's weights, or measure speed with --random-weights";
  for (const std::string& name : files) {
    if (name.ends_with(kExtension)) {
      advice = name + " is not read under that name; use a checkpoint in transformers' layout";
      break;
    }
    if ((name.starts_with("pytorch_model") && name.ends_with(".bin")) || name.ends_with(".pth")) {
      advice = name +
               " is a PyTorch pickle, which is not supported; load the model in transformers and "
               "call save_pretrained to write safetensors";
    }
  }
  return absl::NotFoundError(
      absl::StrCat("found neither ", kSingleFile, " nor its shards: ", advice));
}

absl::Status TwoSets(const std::string& first, const std::string& second) {
  return Invalid("there are two sets of weights, one with ", first, " and one with ", second,
                 ", and nothing tells which is current; remove the set that is out of date");
}

// Chooses among files that no index names. `index_fault` says why there is none to follow.
absl::StatusOr<WeightFiles> ChooseByName(const Names& present, const std::string& index_fault) {
  std::map<ShardSet, std::string> sets;  // Each has the name of its first file that is present.
  for (const std::string& name : present) {
    if (std::optional<ShardSet> set = ShardSetOf(name)) sets.emplace(*std::move(set), name);
  }
  if (present.contains(kSingleFile)) {
    if (sets.empty()) return WeightFiles{.names = {kSingleFile}};
    return TwoSets(kSingleFile, sets.begin()->second);
  }
  // An incomplete set counts too, since it may be a newer one that has not all arrived.
  if (sets.size() > 1) return TwoSets(sets.begin()->second, sets.rbegin()->second);
  if (sets.size() == 1) {
    const Names shards = sets.begin()->first.All(present);
    if (const std::string missing = Missing(shards, present); !missing.empty()) {
      return MissingShards(missing);
    }
    return WeightFiles{.names = {shards.begin(), shards.end()},
                       .warning = absl::StrCat(kWeightIndexFile, " ", index_fault,
                                               "; using the shards from ", *shards.begin(), " on")};
  }
  const auto is_auto_gptq = [](const std::string& name) {
    return name.starts_with("gptq_model-") && name.ends_with(kExtension);
  };
  if (std::ranges::count_if(present, is_auto_gptq) != 1) return NoWeights(present);
  return WeightFiles{.names = {*std::ranges::find_if(present, is_auto_gptq)}};
}

}  // namespace

absl::StatusOr<WeightFiles> ChooseWeightFiles(std::span<const std::string> files,
                                              std::optional<std::string_view> index,
                                              WeightSource source) {
  const Names present(files.begin(), files.end());
  const auto is_safetensors = [](const std::string& name) { return name.ends_with(kExtension); };
  const bool single_file_alone =
      present.contains(kSingleFile) && std::ranges::count_if(present, is_safetensors) == 1;
  if (!index || single_file_alone) return ChooseByName(present, "is missing");

  ASSIGN_OR_RETURN(const Names shards, ShardsInIndex(*index));
  const std::string missing = Missing(shards, present);
  const auto first =
      std::ranges::find_if(shards, [&](const std::string& name) { return present.contains(name); });
  if (first == shards.end()) {
    // Converters often copy the index of the checkpoint that they started from.
    absl::StatusOr<WeightFiles> chosen =
        ChooseByName(present, absl::StrCat("names missing files (", missing, ")"));
    return absl::IsNotFound(chosen.status()) ? MissingShards(missing) : chosen;
  }
  if (present.contains(kSingleFile) && !shards.contains(kSingleFile)) {
    return TwoSets(kSingleFile, *first);
  }
  if (!missing.empty()) return MissingShards(missing);
  // Copying a new set's shards into a used folder leaves the old set's index in force.
  for (const std::string& name : present) {
    const std::optional<ShardSet> set = ShardSetOf(name);
    const auto is_of_set = [&](const std::string& shard) { return ShardSetOf(shard) == set; };
    if (source == WeightSource::kFolder && set && std::ranges::none_of(shards, is_of_set)) {
      return TwoSets(*first, name);
    }
  }
  return WeightFiles{.names = {shards.begin(), shards.end()}};
}

}  // namespace nibble
