#pragma once

#include <string_view>
#include <vector>

#include "base/status.h"
#include "server/guard/caller.h"

namespace nibble {

// A set of API keys. It keeps only their digests, and none of its errors holds a key.
class ApiKeys {
 public:
  // `text` has a key a line. Blank lines, those that start with #, and the space around a key are
  // ignored.
  static absl::StatusOr<ApiKeys> Parse(std::string_view text);

  bool empty() const { return keys_.empty(); }

  // These keys and those of NIBBLE_API_KEY, which count as line 0.
  ApiKeys WithVariable(const ApiKeys& variable) const;
  // Those of these keys that are still a word of `text`, outside its comments. This lets a key be
  // revoked by a file that Parse refuses.
  ApiKeys StillIn(std::string_view text) const;

  // The key of an Authorization header, or UNAUTHENTICATED. The time that the search takes says
  // nothing about any key.
  absl::StatusOr<AcceptedKey> Find(std::string_view authorization) const;

 private:
  std::vector<AcceptedKey> keys_;
};

}  // namespace nibble
