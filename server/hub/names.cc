#include "server/hub/names.h"

#include <algorithm>
#include <vector>

#include "absl/strings/ascii.h"
#include "absl/strings/match.h"
#include "absl/strings/str_split.h"
#include "base/status.h"

namespace nibble {
namespace {

bool IsHex(std::string_view text) {
  return text.find_first_not_of("0123456789abcdef") == text.npos;
}

// "--" separates the owner from the name in the cache.
bool IsOwnerOrName(absl::string_view part) {
  const auto is_word = [](char c) { return absl::ascii_isalnum(c) || c == '_'; };
  return !part.empty() && part.size() <= 96 && is_word(part.front()) && is_word(part.back()) &&
         !absl::StrContains(part, "--") && !absl::StrContains(part, "..") &&
         std::ranges::all_of(part, [&](char c) { return is_word(c) || c == '-' || c == '.'; });
}

}  // namespace

std::optional<ModelId> ModelId::Parse(std::string_view text) {
  ModelId id;
  std::string rest(text);
  if (const size_t colon = rest.find(':'); colon != rest.npos) {
    id.tag = rest.substr(colon + 1, rest.find('@', colon) - colon - 1);
    if (!StaysInside(id.tag)) return std::nullopt;
    rest.erase(colon, 1 + id.tag.size());
  }
  const size_t at = rest.find('@');
  id.repository = rest.substr(0, at);
  if (at != rest.npos) id.revision = rest.substr(at + 1);
  const std::vector<absl::string_view> parts = absl::StrSplit(id.repository, '/');
  if (parts.size() > 2 || !std::ranges::all_of(parts, IsOwnerOrName) || !StaysInside(id.revision)) {
    return std::nullopt;
  }
  return id;
}

bool IsSha1(std::string_view text) { return text.size() == 40 && IsHex(text); }

bool IsSha256(std::string_view text) { return text.size() == 64 && IsHex(text); }

bool StaysInside(std::string_view relative_path) {
  for (const absl::string_view part : absl::StrSplit(Text(relative_path), '/')) {
    if (part.empty() || part == "." || part == "..") return false;
  }
  return std::ranges::none_of(relative_path, absl::ascii_iscntrl);
}

}  // namespace nibble
