// The names that the user and the Hub supply. They become paths in the cache, so each is checked.
#pragma once

#include <cstdint>
#include <optional>
#include <string>
#include <string_view>

namespace nibble {

struct ModelId {
  // Nothing unless the text is [OWNER/]NAME[:TAG][@REVISION] by the Hub's rules. The tag may also
  // come last.
  static std::optional<ModelId> Parse(std::string_view text);

  std::string repository;
  std::string revision = "main";
  std::string tag;  // Chooses among GGUF files, unless it is empty.
};

struct RemoteFile {
  std::string name;
  std::string hash;  // The ETag: git's SHA-1 of a small file, and the SHA-256 of a large one.
  int64_t bytes = 0;
};

// Both accept only lower-case hexadecimal.
bool IsSha1(std::string_view text);
bool IsSha256(std::string_view text);

// Whether a path, joined to a folder, names something inside that folder.
bool StaysInside(std::string_view relative_path);

}  // namespace nibble
