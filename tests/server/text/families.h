// The small tokenizers of tests/data/tokenizers.
#pragma once

#include <cstdint>
#include <filesystem>
#include <memory>
#include <string>
#include <string_view>
#include <vector>

#include "backend/checkpoint/folder_checkpoint.h"
#include "server/text/tokenizer.h"
#include "tests/support/files.h"

namespace nibble::test {

using Ids = std::vector<int32_t>;

inline constexpr const char* kFamilies[] = {"llama2",      "mistral", "gemma",   "llama3",
                                            "nemo",        "qwen",    "qwen3_5", "smollm2",
                                            "added_flags", "unknowns"};

// In every one of them.
inline constexpr int32_t kBos = 1;
inline constexpr int32_t kEos = 2;

inline std::filesystem::path FamilyFolder(const std::string& family) {
  return DataPath("tokenizers") / family;
}

inline std::unique_ptr<Tokenizer> LoadFamily(const std::string& family) {
  return Tokenizer::Load(FolderCheckpoint(FamilyFolder(family))).value();
}

inline Ids PlainIds(const Tokenizer& tokenizer, std::string_view text) {
  return tokenizer.Encode(text, /*add_special_tokens=*/false).value();
}

}  // namespace nibble::test
