#pragma once

#include <array>
#include <string_view>
#include <vector>

#include "base/status.h"

namespace nibble {

// The keys of --api-key-file. It keeps only their digests, and no error of it holds a key.
class ApiKeys {
 public:
  // A key a line. Blank lines, those that start with #, and the space around a key are ignored.
  static absl::StatusOr<ApiKeys> Parse(std::string_view text);

  bool empty() const { return keys_.empty(); }

  // The line of the key in an Authorization header, or UNAUTHENTICATED. The time that it takes
  // says nothing about any key.
  absl::StatusOr<int> Find(std::string_view authorization) const;

 private:
  struct Key {
    std::array<unsigned char, 32> digest;
    int line;
  };

  std::vector<Key> keys_;
};

}  // namespace nibble
