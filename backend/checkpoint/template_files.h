// Where a checkpoint keeps its chat templates, and the tokens that they may name.
#pragma once

#include <filesystem>
#include <map>
#include <optional>
#include <string>

#include "base/status.h"

namespace nibble {

struct TemplateSource {
  std::string origin;  // Its file, and its place there.
  std::string text;
};

struct TemplateSources {
  TemplateSource usual;
  std::optional<TemplateSource> with_tools;
};

absl::StatusOr<TemplateSource> ReadTemplateFile(const std::filesystem::path& file);
// NOT_FOUND if the checkpoint has none.
absl::StatusOr<TemplateSources> ReadTemplates(const std::filesystem::path& folder);

// Spellings by name, such as bos_token.
absl::StatusOr<std::map<std::string, std::string>> ReadNamedTokens(
    const std::filesystem::path& folder);

}  // namespace nibble
