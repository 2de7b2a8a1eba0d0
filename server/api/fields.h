#pragma once

#include <initializer_list>
#include <optional>
#include <set>
#include <string>
#include <string_view>
#include <type_traits>
#include <utility>
#include <vector>

#include "base/json_file.h"
#include "base/status.h"

namespace nibble {

// Reads the fields of a request, and remembers which, so that none is dropped unseen.
class Fields {
 public:
  explicit Fields(JsonNode body) : body_(std::move(body)) {}

  // `name` must outlive this.
  JsonNode Take(std::string_view name) {
    taken_.insert(name);
    return body_[name];
  }

  // For the fields of one route that cannot change its answer.
  void Ignore(std::initializer_list<std::string_view> names) { taken_.insert(names); }
  // Takes the field only if it has the value that `json` spells, which asks for nothing.
  void IgnoreIf(std::string_view name, std::string_view json);

  // Leaves `value` alone if the field is absent or null. An error waits for status().
  template <class T>
  void Read(std::string_view name, T& value) {
    if (const JsonNode node = Take(name); node.present()) status_.Update(Assign(node, value));
  }

  // The first error of Read.
  const absl::Status& status() const { return status_; }
  // Refuses by name a field that was not taken, unless ignoring it cannot change the answer.
  absl::Status CheckRest() const;

  template <class T>
  static absl::Status Assign(const JsonNode& node, T& value) {
    using Stored = std::conditional_t<std::is_same_v<T, float>, double, T>;
    ASSIGN_OR_RETURN(value, node.Get<Stored>());
    return absl::OkStatus();
  }
  template <class T>
  static absl::Status Assign(const JsonNode& node, std::optional<T>& value) {
    return Assign(node, value.emplace());
  }
  template <class T>
  static absl::Status Assign(const JsonNode& node, std::vector<T>& values) {
    ASSIGN_OR_RETURN(const std::vector<JsonNode> items, node.Items());
    for (const JsonNode& item : items) RETURN_IF_ERROR(Assign(item, values.emplace_back()));
    return absl::OkStatus();
  }

 private:
  const JsonNode body_;
  std::set<std::string_view> taken_;
  absl::Status status_;
};

// UNIMPLEMENTED, naming the node.
template <class... Pieces>
absl::Status Unsupported(const JsonNode& node, const Pieces&... pieces) {
  return absl::UnimplementedError(node.Error(pieces...).message());
}

// UNIMPLEMENTED for a part, a block or a tool of a type that is not built. `supported` lists those
// that are.
absl::Status UnsupportedType(const JsonNode& node, const char* supported);

// Refuses by name an object, such as a message or a part, with a key that clients put media under.
absl::Status RefuseMedia(const JsonNode& node);

}  // namespace nibble
