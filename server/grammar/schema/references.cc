#include "server/grammar/schema/references.h"

#include <optional>
#include <vector>

#include "absl/strings/ascii.h"
#include "absl/strings/escaping.h"
#include "absl/strings/numbers.h"
#include "absl/strings/str_replace.h"
#include "absl/strings/str_split.h"

namespace nibble::grammar {
namespace {

std::string PercentDecoded(std::string_view text) {
  std::string decoded;
  for (size_t i = 0; i < text.size(); ++i) {
    const bool escape = text[i] == '%' && i + 2 < text.size() &&
                        absl::ascii_isxdigit(text[i + 1]) && absl::ascii_isxdigit(text[i + 2]);
    decoded += escape ? absl::HexStringToBytes(Text(text.substr(i + 1, 2)))[0] : text[i];
    if (escape) i += 2;
  }
  return decoded;
}

// Resolves a URI reference that has no fragment.
std::string Join(const std::string& base, std::string_view reference) {
  if (reference.empty()) return base;
  if (reference.find(':') < reference.find('/')) return std::string(reference);
  if (reference.starts_with('/')) {
    const size_t host = base.find("//");
    return base.substr(0, host == base.npos ? 0 : base.find('/', host + 2)).append(reference);
  }
  std::string folder = base.substr(0, base.rfind('/') + 1);
  if (reference.starts_with("./")) reference.remove_prefix(2);
  for (; reference.starts_with("../") && folder.size() > 1; reference.remove_prefix(3)) {
    folder.resize(folder.rfind('/', folder.size() - 2) + 1);
  }
  return folder.append(reference);
}

std::optional<Source> Follow(const Source& start, const std::string& pointer) {
  const Json* json = &start.json;
  const std::vector<std::string> steps = absl::StrSplit(pointer, '/');
  for (size_t i = 1; json && i < steps.size(); ++i) {
    size_t index = 0;
    const bool is_item = absl::SimpleAtoi(steps[i], &index) && index < json->items.size();
    json = is_item ? json->items[index].get()
                   : json->Find(absl::StrReplaceAll(steps[i], {{"~1", "/"}, {"~0", "~"}}));
  }
  if (!json) return std::nullopt;
  return Source{*json, start.path + Printable(pointer)};
}

const std::string* StringAt(const Json& json, std::string_view key) {
  const Json* value = json.Find(key);
  return value && value->kind == Json::kString ? &value->text : nullptr;
}

}  // namespace

References::References(const Source& root, Budget& budget) : root_(root), budget_(budget) {
  std::string path = root.path;
  Scan(root.json, path, &named_.emplace("", root).first->first, /*holds_names=*/false);
}

void References::Scan(const Json& json, std::string& path, const std::string* base,
                      bool holds_names) {
  if (const std::string* id = StringAt(json, json.Find("$id") ? "$id" : "id")) {
    if (!budget_.Spend(30 + (base->size() + path.size()) / 4)) return;
    const size_t hash = std::min(id->find('#'), id->size());
    const std::string uri = Join(*base, std::string_view(*id).substr(0, hash));
    if (hash + 1 < id->size()) {
      named_.emplace(uri + id->substr(hash), Source{json, path});
    } else {
      base = &named_.emplace(uri, Source{json, path}).first->first;
    }
  }
  if (const std::string* anchor = StringAt(json, "$anchor")) {
    if (!budget_.Spend(30 + (base->size() + path.size()) / 4)) return;
    named_.emplace(*base + '#' + *anchor, Source{json, path});
  }
  if (json.Find("$ref")) bases_[&json] = base;

  const auto scan = [&](const Json& part, const std::string& step, bool names) {
    const size_t size = path.size();
    Scan(part, path.append("/").append(step), base, names);
    path.resize(size);
  };
  for (size_t i = 0; i < json.items.size(); ++i) scan(*json.items[i], std::to_string(i), false);
  for (const auto& [key, value] : json.members) {
    const bool is_data = key == "const" || key == "enum" || key == "default" || key == "examples";
    if (value->kind < Json::kArray || (is_data && !holds_names)) continue;
    const bool names =
        key.ends_with("roperties") ? key[0] == 'p' : key == "$defs" || key == "definitions";
    scan(*value, Printable(key), names && !holds_names);
  }
}

absl::StatusOr<Source> References::Target(const Source& schema) const {
  const Source reference = schema["$ref"];
  if (reference.json.kind != Json::kString) return reference.Error("must be a string");
  const std::string& text = reference.json.text;
  const size_t hash = std::min(text.find('#'), text.size());
  const std::string fragment = PercentDecoded(text.substr(std::min(hash + 1, text.size())));
  const auto base = bases_.find(&schema.json);
  const std::string uri = Join(base == bases_.end() ? "" : *base->second, text.substr(0, hash));
  budget_.Spend(20 + uri.size() / 8);

  if (const auto found = named_.find(uri + '#' + fragment); found != named_.end()) {
    if (!fragment.starts_with('/')) return found->second;
  }
  const auto resource = named_.find(uri);
  if (resource == named_.end()) {
    return reference.Error("names ", Printable(text), ", but other documents are not read");
  }
  if (fragment.empty() || fragment.starts_with('/')) {
    if (const auto target = Follow(resource->second, fragment)) return *target;
    // Many schemas give their parts an id as a mere label, and still point from the root.
    if (const auto target = Follow(root_, fragment); target && hash == 0) return *target;
  }
  return reference.Error("names ", Printable(text), ", which is not in the schema");
}

}  // namespace nibble::grammar
