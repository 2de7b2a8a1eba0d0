#include "backend/checkpoint/weight_files.h"

#include <algorithm>
#include <set>
#include <utility>

#include "absl/strings/numbers.h"
#include "absl/strings/str_format.h"
#include "absl/strings/str_join.h"
#include "absl/strings/str_split.h"
#include "backend/model/config.h"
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

  Names All() const {
    Names names;
    for (int shard = 1; shard <= count; ++shard) {
      names.insert(
          absl::StrFormat("%s-%0*d-of-%0*d.safetensors", stem, digits, shard, digits, count));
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

// Such as "a, b, c and 4 more", or empty if all of `wanted` are there.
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
    if (name.ends_with(".gguf")) {
      advice = name + " " + kGgufAdvice;
    } else if ((name.starts_with("pytorch_model") && name.ends_with(".bin")) ||
               name.ends_with(".pth")) {
      advice = name +
               " is a PyTorch pickle, which is not supported; load the model in transformers and "
               "call save_pretrained to write safetensors";
    }
  }
  return absl::NotFoundError(
      absl::StrCat("found neither ", kSingleFile, " nor its shards: ", advice));
}

}  // namespace

absl::StatusOr<WeightFiles> ChooseWeightFiles(std::span<const std::string> files,
                                              std::optional<std::string_view> index) {
  const Names present(files.begin(), files.end());
  if (present.contains(kSingleFile)) return WeightFiles{.names = {kSingleFile}};

  std::string missing;
  if (index) {
    ASSIGN_OR_RETURN(const Names shards, ShardsInIndex(*index));
    missing = Missing(shards, present);
    if (missing.empty()) return WeightFiles{.names = {shards.begin(), shards.end()}};
  }
  const std::string index_fault =
      absl::StrCat(kWeightIndexFile,
                   index ? absl::StrCat(" names missing files (", missing, ")") : " is missing");

  std::set<ShardSet> sets;
  for (const std::string& name : present) {
    if (std::optional<ShardSet> set = ShardSetOf(name)) sets.insert(*std::move(set));
  }
  std::vector<Names> complete;
  for (const ShardSet& set : sets) {
    Names shards = set.All();
    const std::string lacking = Missing(shards, present);
    if (lacking.empty()) complete.push_back(std::move(shards));
    if (missing.empty()) missing = lacking;
  }
  if (complete.size() > 1) {
    return Invalid(index_fault, ", and both ", *complete[0].begin(), " and ", *complete[1].begin(),
                   " start a complete set of shards; remove the set that is out of date");
  }
  const auto is_auto_gptq = [](const std::string& name) {
    return name.starts_with("gptq_model-") && name.ends_with(kExtension);
  };
  if (missing.empty() && complete.empty() && std::ranges::count_if(present, is_auto_gptq) == 1) {
    return WeightFiles{.names = {*std::ranges::find_if(present, is_auto_gptq)}};
  }
  if (complete.empty()) return missing.empty() ? NoWeights(present) : MissingShards(missing);
  return WeightFiles{.names = {complete[0].begin(), complete[0].end()},
                     .warning = absl::StrCat(index_fault, "; using the shards from ",
                                             *complete[0].begin(), " on")};
}

}  // namespace nibble
