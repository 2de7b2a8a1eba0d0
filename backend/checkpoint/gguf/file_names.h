// Chooses which GGUF files of a folder or a Hub repository make a model, by their names alone.
#pragma once

#include <optional>
#include <span>
#include <string>
#include <string_view>
#include <vector>

#include "base/status.h"

namespace nibble::gguf {

// The name of one part of a split file, such as STEM-00002-of-00003.gguf.
struct ShardName {
  static std::optional<ShardName> Parse(std::string_view name);

  // Returns the name of the shard with another number, from 1.
  std::string Of(int other) const;

  std::string stem;
  int number = 1, count = 1;
};

// Returns `name` without ".gguf", and without the numbers of a shard.
std::string Stem(std::string_view name);

// Whether the only weights among `files` are GGUF models.
bool HoldsOnlyGguf(std::span<const std::string> files);

// Returns the file, or all the shards, of one model among `files`, which are relative paths. An
// error lists the models that there are, and the caller adds where it looked.
//
// This one requires that there is only one model.
absl::StatusOr<std::vector<std::string>> ChooseOnlyModel(std::span<const std::string> files);
// This one takes the model that has `tag`, such as Q4_K_M, as a word of its path, in any case.
// With an empty tag it takes Q4_K_M, else Q8_0, else the only model.
absl::StatusOr<std::vector<std::string>> ChooseByTag(std::span<const std::string> files,
                                                     std::string_view tag);

// Returns the mmproj file among `files` that holds the vision tower of `model`, in the best of its
// types. NOT_FOUND if there is none, and another error if the names leave a doubt.
absl::StatusOr<std::string> ChooseMmproj(std::span<const std::string> files,
                                         const std::string& model);

}  // namespace nibble::gguf
