#include "backend/checkpoint/gguf/file_names.h"

#include <algorithm>
#include <iterator>
#include <set>

#include "absl/strings/ascii.h"
#include "absl/strings/match.h"
#include "absl/strings/numbers.h"
#include "absl/strings/str_format.h"
#include "absl/strings/str_split.h"
#include "absl/strings/strip.h"
#include "backend/checkpoint/gguf/header.h"

namespace nibble::gguf {
namespace {

using Names = std::vector<std::string>;

constexpr char kExtension[] = ".gguf";

// Repositories keep drafters, calibration data and vision towers beside their models, and macOS
// leaves files of attributes.
constexpr const char* kOtherStarts[] = {"mtp-", "dflash-", "eagle3-", "dspark-", "imatrix", "._"};

// Whether a name in lower case has a type such as q4_k_m or iq3_s.
bool NamesAType(const std::string& name) {
  for (size_t at = name.find('q'); at != std::string::npos; at = name.find('q', at + 1)) {
    if (at + 2 < name.size() && absl::ascii_isdigit(name[at + 1]) && name[at + 2] == '_')
      return true;
  }
  return false;
}

std::string LowerName(const std::string& path) {
  return absl::AsciiStrToLower(path.substr(path.rfind('/') + 1));
}

// The words of a file's name that tell one model from another, and not one of its types or parts.
Names ModelWords(const std::string& path) {
  constexpr const char* kOthers[] = {"bf16",      "f16", "f32",    "fp16",
                                     "mxfp4_moe", "ud",  "mmproj", "model"};
  Names words = absl::StrSplit(Stem(LowerName(path)), absl::ByAnyChar("-."));
  std::erase_if(words, [&](const std::string& word) {
    return NamesAType(word) || std::ranges::count(kOthers, word) > 0;
  });
  return words;
}

bool IsModel(const std::string& path) {
  const std::string name = LowerName(path);
  const auto starts = [&](const char* start) { return name.starts_with(start); };
  // A model that was quantized with an importance matrix may say so after its type.
  const bool is_imatrix = name.ends_with("imatrix.gguf") && !NamesAType(name);
  return path.ends_with(kExtension) && std::ranges::none_of(kOtherStarts, starts) && !is_imatrix &&
         !absl::StrContains(name, "mmproj");
}

// A split model goes by its first shard, whether or not that is among `files`.
Names Models(std::span<const std::string> files) {
  std::set<std::string> models;
  for (const std::string& name : files) {
    if (!IsModel(name)) continue;
    const std::optional<ShardName> shard = ShardName::Parse(name);
    models.insert(shard ? shard->Of(1) : name);
  }
  // Some repositories have one model both whole and split.
  Names distinct(models.begin(), models.end());
  std::erase_if(distinct, [&](const std::string& model) {
    return ShardName::Parse(model) && models.contains(Stem(model) + kExtension);
  });
  return distinct;
}

bool HasTag(const std::string& path, std::string_view tag) {
  const std::string text = absl::AsciiStrToLower("/" + path + "/");
  const std::string word = absl::AsciiStrToLower(Text(tag));
  const auto parts_words = [&](size_t at) { return absl::StrContains("-./", text[at]); };
  for (size_t at = text.find(word, 1); at != std::string::npos; at = text.find(word, at + 1)) {
    const size_t end = at + word.size();
    if (end < text.size() && (parts_words(at - 1) || text[at - 1] == '_') && parts_words(end))
      return true;
  }
  return false;
}

// Unsloth's UD-Q4_K_M counts as Q4_K_M only where there is no plain one.
Names WithTag(Names models, std::string_view tag) {
  std::erase_if(models, [&](const std::string& model) { return !HasTag(model, tag); });
  Names plain = models;
  const std::string dynamic = absl::StrCat("UD-", Text(tag));
  std::erase_if(plain, [&](const std::string& model) { return HasTag(model, dynamic); });
  return plain.empty() ? models : plain;
}

std::string Listed(const Names& models) {
  constexpr size_t kListed = 40;
  std::string list;
  for (size_t index = 0; index < std::min(models.size(), kListed); ++index) {
    absl::StrAppend(&list, index > 0 ? ", " : "", Escaped(models[index]));
  }
  if (models.size() > kListed) absl::StrAppend(&list, " and ", models.size() - kListed, " more");
  return list;
}

absl::StatusOr<Names> FilesOfOne(const Names& models, std::span<const std::string> files,
                                 const char* advice) {
  if (models.empty()) return absl::NotFoundError("there is no GGUF model");
  if (models.size() > 1) return Invalid("there are several GGUF models; ", advice, Listed(models));
  const std::optional<ShardName> shard = ShardName::Parse(models[0]);
  if (!shard) return models;
  Names shards;
  for (int number = 1; number <= shard->count; ++number) {
    if (std::ranges::count(files, shards.emplace_back(shard->Of(number))) > 0) continue;
    return absl::NotFoundError(absl::StrCat("the shard ", Escaped(shards.back()), " is missing"));
  }
  return shards;
}

}  // namespace

std::optional<ShardName> ShardName::Parse(std::string_view name) {
  constexpr size_t kEnd = std::string_view("-00001-of-00003.gguf").size();
  if (name.size() < kEnd) return std::nullopt;
  const absl::string_view end = Text(name.substr(name.size() - kEnd));
  ShardName shard{.stem = std::string(name.substr(0, name.size() - kEnd))};
  if (absl::SimpleAtoi(end.substr(1, 5), &shard.number) &&
      absl::SimpleAtoi(end.substr(10, 5), &shard.count) && shard.number >= 1 &&
      shard.number <= shard.count && shard.Of(shard.number) == name) {
    return shard;
  }
  return std::nullopt;
}

std::string ShardName::Of(int other) const {
  return absl::StrFormat("%s-%05d-of-%05d.gguf", stem, other, count);
}

std::string Stem(std::string_view name) {
  const std::optional<ShardName> shard = ShardName::Parse(name);
  return shard ? shard->stem : std::string(absl::StripSuffix(Text(name), kExtension));
}

bool HoldsOnlyGguf(std::span<const std::string> files) {
  const auto is_safetensors = [](const std::string& name) {
    return name.ends_with(".safetensors");
  };
  return std::ranges::any_of(files, IsModel) && std::ranges::none_of(files, is_safetensors);
}

absl::StatusOr<Names> ChooseOnlyModel(std::span<const std::string> files) {
  return FilesOfOne(Models(files), files, "give one of these files: ");
}

absl::StatusOr<Names> ChooseByTag(std::span<const std::string> files, std::string_view tag) {
  // A whole name also chooses a file that is no model by itself, such as a drafter.
  if (tag.ends_with(kExtension) && !ShardName::Parse(tag) && std::ranges::count(files, tag) > 0) {
    return Names{std::string(tag)};
  }
  const Names models = Models(files);
  Names chosen = WithTag(models, tag.empty() ? "Q4_K_M" : tag);
  if (tag.empty() && chosen.empty()) chosen = WithTag(models, "Q8_0");
  if (tag.empty() && chosen.empty()) chosen = models;
  if (chosen.empty() && !models.empty()) {
    return absl::NotFoundError(
        absl::StrCat("no GGUF model has the tag ", Escaped(tag), "; there are ", Listed(models)));
  }
  return FilesOfOne(chosen, files, "put a tag or a name after a colon to choose among ");
}

absl::StatusOr<std::string> ChooseMmproj(std::span<const std::string> files,
                                         const std::string& model) {
  Names all;
  for (const std::string& path : files) {
    const std::string name = LowerName(path);
    if (path.ends_with(kExtension) && absl::StrContains(name, "mmproj") &&
        !name.starts_with("._")) {
      all.push_back(path);
    }
  }
  if (all.empty()) return absl::NotFoundError("there is no mmproj file beside the model");
  std::ranges::sort(all);

  // A tower with another name than the model's is taken only where no other model could own it.
  const auto named_as = [](const std::string& path) {
    return
        [words = ModelWords(path)](const std::string& other) { return ModelWords(other) == words; };
  };
  Names towers;
  std::ranges::copy_if(all, std::back_inserter(towers), named_as(model));
  if (std::ranges::all_of(Models(files), named_as(model)) &&
      std::ranges::all_of(all, named_as(all[0]))) {
    towers = all;
  }
  if (towers.empty())
    return Invalid("it is not clear whether the model's mmproj file is among ", Listed(all));
  for (const char* type : {"BF16", "F16", "F32", "Q8_0"}) {
    if (const Names typed = WithTag(towers, type); !typed.empty()) return typed[0];
  }
  return towers[0];
}

}  // namespace nibble::gguf
