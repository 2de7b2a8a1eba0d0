// Reads JSON files, with errors that name the file and the key.
#pragma once

#include <cstdint>
#include <filesystem>
#include <memory>
#include <nlohmann/json_fwd.hpp>
#include <optional>
#include <string>
#include <string_view>
#include <utility>
#include <vector>

#include "base/status.h"

namespace nibble {

// What a clone made without Git LFS holds in place of a large file, and what to say after its name.
inline constexpr char kGitLfsPointerStart[] = "version https://git-lfs";
inline constexpr char kGitLfsPointerAdvice[] =
    "is a Git LFS pointer, not the file itself; run `git lfs pull` in its repository";

// The bytes of a file. NOT_FOUND if there is none.
absl::StatusOr<std::string> ReadWholeFile(const std::filesystem::path& path);

// A place in a JSON document, which may hold nothing: a missing key and null are both absent.
// Nodes share the document and never change it, so they are cheap to copy and safe across threads.
//
//   ASSIGN_OR_RETURN(const JsonNode config, JsonNode::Read(folder / "config.json"));
//   ASSIGN_OR_RETURN(const double factor, config["rope_scaling"]["factor"].GetOr(1.0));
class JsonNode {
 public:
  JsonNode() = default;  // Absent.

  // The document must be an object. It may start with a byte-order mark, and hold Infinity and NaN
  // as Python writes them. `source` is what errors call the text. NOT_FOUND if there is no file.
  static absl::StatusOr<JsonNode> Parse(std::string_view text, std::string source);
  static absl::StatusOr<JsonNode> Of(nlohmann::json root, std::string source);
  static absl::StatusOr<JsonNode> Read(const std::filesystem::path& path);
  // As Read, but an absent node if there is no file.
  static absl::StatusOr<JsonNode> ReadIfExists(const std::filesystem::path& path);

  bool present() const { return value_ != nullptr; }
  bool is_object() const;
  bool is_array() const;
  bool is_string() const;
  size_t size() const;                   // Of an array or an object.
  bool Has(std::string_view key) const;  // Even if its value is null.

  // Absent if this node is. If this node is not an object, reading the result fails and says so.
  JsonNode operator[](std::string_view key) const;

  // T is bool, int, int64_t, double or std::string. An integer may be written as 4096.0.
  // A value of another type is an error, and for Get so is an absent one.
  template <class T>
  absl::StatusOr<T> Get() const;
  template <class T>
  absl::StatusOr<T> GetOr(T fallback) const {
    if (!present() && fault_.ok()) return fallback;
    return Get<T>();
  }
  template <class T>
  absl::StatusOr<std::optional<T>> GetOptional() const {
    if (!present() && fault_.ok()) return std::optional<T>();
    ASSIGN_OR_RETURN(T value, Get<T>());
    return std::optional<T>(std::move(value));
  }

  // Of an array, and of an object in the order of its keys. Both are empty if the node is absent.
  absl::StatusOr<std::vector<JsonNode>> Items() const;
  absl::StatusOr<std::vector<std::pair<std::string, JsonNode>>> Members() const;

  // The value itself, or null if absent: for bulk data such as a vocabulary. It lives as long as
  // any node of the document.
  const nlohmann::json& raw() const;

  // INVALID_ARGUMENT, such as "config.json: rope_scaling.factor must be positive".
  template <class... Pieces>
  absl::Status Error(const Pieces&... pieces) const {
    return Invalid(Place(), " ", pieces...);
  }

 private:
  struct Document;

  JsonNode Child(const nlohmann::json* value, std::string path) const;
  std::string Place() const;
  absl::Status Mismatch(const char* expected) const;

  std::shared_ptr<const Document> document_;
  const nlohmann::json* value_ = nullptr;
  std::string path_;
  absl::Status fault_;  // Set if a node above this one is not an object.
};

}  // namespace nibble
