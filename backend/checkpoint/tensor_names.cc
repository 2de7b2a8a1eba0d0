#include "backend/checkpoint/tensor_names.h"

#include <algorithm>
#include <cstring>
#include <utility>

#include "absl/strings/match.h"
#include "absl/strings/str_replace.h"
#include "absl/strings/strip.h"
#include "backend/checkpoint/formats.h"

namespace nibble {
namespace {

constexpr char kPlainPrefix[] = "model.";
// Where multimodal models keep their text decoder.
constexpr const char* kWrapperPrefixes[] = {"model.language_model.", "language_model.model.",
                                            "language_model."};

// transformers 5 renames these modules in memory, and can save them so.
constexpr std::pair<const char*, const char*> kRenames[] = {
    {".block_sparse_moe.", ".mlp."},
    {".router.layer.", ".router."},
};

// These belong to the decoder under any prefix. "score." is the head of a classifier.
constexpr const char* kDecoderModules[] = {"embed_tokens.", "layers.", "norm.", "lm_head.",
                                           "score."};

}  // namespace

std::string InnerName(absl::string_view name) {
  constexpr const char* kWrappers[] = {"base_model.", "model.", "language_model.", "_orig_mod."};
  while (std::ranges::any_of(kWrappers,
                             [&](const char* start) { return absl::ConsumePrefix(&name, start); }))
    continue;
  return std::string(name);
}

TensorNames::TensorNames(const TensorTable& tensors) : tensors_(tensors), prefix_(kPlainPrefix) {
  for (const std::string prefix : kWrapperPrefixes) {
    if (tensors.HasPrefix(prefix + "layers.")) prefix_ = prefix;
  }
}

std::vector<std::string> TensorNames::Spellings(const std::string& name) const {
  if (!name.starts_with(kPlainPrefix)) return {name, "language_model." + name};  // The head.
  std::vector<std::string> names = {prefix_ + name.substr(std::strlen(kPlainPrefix))};
  for (const auto& [from, to] : kRenames) {
    if (absl::StrContains(name, from)) names.push_back(absl::StrReplaceAll(names[0], {{from, to}}));
  }
  return names;
}

std::string TensorNames::Stored(const std::string& name) const {
  const std::vector<std::string> names = Spellings(name);
  for (const std::string& spelling : names) {
    if (FindWeights(tensors_, spelling) != nullptr) return spelling;
  }
  return names[0];
}

bool TensorNames::IsBesideDecoder(const std::string& stored) const {
  if (prefix_ == kPlainPrefix || stored.starts_with(prefix_)) return false;
  const std::string inner = InnerName(stored);
  return std::ranges::none_of(kDecoderModules,
                              [&](const char* module) { return inner.starts_with(module); });
}

}  // namespace nibble
