#pragma once

#include <string>
#include <string_view>

#include "base/status.h"
#include "server/grammar/schema/json.h"

namespace nibble::grammar {

// A value in a caller's schema, and its place there.
struct Source {
  bool Has(std::string_view key) const { return json.Find(key) != nullptr; }
  // The key or the index must exist.
  Source operator[](std::string_view key) const {
    return {*json.Find(key), path + '/' + Printable(key)};
  }
  Source At(size_t index) const { return {*json.items[index], absl::StrCat(path, "/", index)}; }

  template <class... Pieces>
  absl::Status Error(const Pieces&... pieces) const {
    return Invalid(path, " ", pieces...);
  }

  const Json& json;
  std::string path;  // This is a path such as #/properties/age, escaped and fit for a message.
};

}  // namespace nibble::grammar
