#include "backend/checkpoint/template_files.h"

#include <utility>
#include <vector>

#include "absl/strings/strip.h"
#include "base/json_file.h"

namespace nibble {
namespace {

namespace fs = std::filesystem;

constexpr char kUsual[] = "default", kWithTools[] = "tool_use";

using SourcesByName = std::map<std::string, TemplateSource>;

absl::StatusOr<SourcesByName> FromJinjaFiles(const fs::path& folder) {
  SourcesByName sources;
  const std::pair<const char*, const char*> files[] = {
      {kUsual, "chat_template.jinja"},
      {kUsual, "additional_chat_templates/default.jinja"},
      {kWithTools, "additional_chat_templates/tool_use.jinja"}};
  for (const auto& [name, file] : files) {
    absl::StatusOr<TemplateSource> source = ReadTemplateFile(folder / file);
    if (absl::IsNotFound(source.status())) continue;
    ASSIGN_OR_RETURN(sources[name], std::move(source));
  }
  return sources;
}

// Its `chat_template` is a string, or a list of objects with a name and a template.
absl::StatusOr<SourcesByName> FromJsonFile(const fs::path& file) {
  ASSIGN_OR_RETURN(const JsonNode document, JsonNode::ReadIfExists(file));
  const JsonNode node = document["chat_template"];
  const std::string origin = file.filename().string() + ": chat_template";
  SourcesByName sources;
  if (node.is_string()) {
    ASSIGN_OR_RETURN(std::string text, node.Get<std::string>());
    if (!text.empty()) sources[kUsual] = {origin, std::move(text)};
    return sources;
  }
  ASSIGN_OR_RETURN(const std::vector<JsonNode> items, node.Items());
  for (const JsonNode& item : items) {
    ASSIGN_OR_RETURN(const std::string name, item["name"].Get<std::string>());
    if (name != kUsual && name != kWithTools) continue;
    ASSIGN_OR_RETURN(std::string text, item["template"].Get<std::string>());
    sources[name] = {absl::StrCat(origin, " ", name), std::move(text)};
  }
  return sources;
}

}  // namespace

absl::StatusOr<TemplateSource> ReadTemplateFile(const fs::path& file) {
  ASSIGN_OR_RETURN(const std::string text, ReadWholeFile(file));
  if (text.starts_with(kGitLfsPointerStart)) {
    return Invalid(file.string(), " ", kGitLfsPointerAdvice);
  }
  return TemplateSource{file.filename(), std::string(absl::StripPrefix(text, "\xEF\xBB\xBF"))};
}

absl::StatusOr<TemplateSources> ReadTemplates(const fs::path& folder) {
  ASSIGN_OR_RETURN(SourcesByName sources, FromJinjaFiles(folder));
  for (const char* file : {"tokenizer_config.json", "chat_template.json"}) {
    if (sources.contains(kUsual)) break;
    ASSIGN_OR_RETURN(SourcesByName more, FromJsonFile(folder / file));
    sources.merge(more);
  }
  if (!sources.contains(kUsual)) return absl::NotFoundError("the model has no chat template");
  TemplateSources chosen{std::move(sources[kUsual])};
  if (sources.contains(kWithTools)) chosen.with_tools = std::move(sources[kWithTools]);
  return chosen;
}

absl::StatusOr<std::map<std::string, std::string>> ReadNamedTokens(const fs::path& folder) {
  std::map<std::string, std::string> tokens;
  for (const char* file : {"tokenizer_config.json", "special_tokens_map.json"}) {
    ASSIGN_OR_RETURN(const JsonNode config, JsonNode::ReadIfExists(folder / file));
    for (const JsonNode& group :
         {config, config["extra_special_tokens"], config["model_specific_special_tokens"]}) {
      if (!group.is_object()) continue;
      ASSIGN_OR_RETURN(const auto members, group.Members());
      for (const auto& [name, value] : members) {
        const JsonNode spelling = value.is_object() ? value["content"] : value;
        if (!name.ends_with("_token") || !spelling.is_string()) continue;
        ASSIGN_OR_RETURN(std::string text, spelling.Get<std::string>());
        tokens.emplace(name, std::move(text));
      }
    }
  }
  return tokens;
}

}  // namespace nibble
