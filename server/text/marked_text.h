#pragma once

#include <cstddef>
#include <string>
#include <vector>

namespace nibble {

struct ByteRange {
  size_t begin = 0;
  size_t end = 0;

  bool operator==(const ByteRange&) const = default;
};

// A prompt that a template made, and which of its bytes came from the caller.
struct MarkedText {
  // Both methods take the byte range [begin, end).
  bool HasCallersText(size_t begin, size_t end) const;
  MarkedText Part(size_t begin, size_t end) const;

  std::string text;
  // The ranges are sorted, non-empty, disjoint, and of whole characters.
  std::vector<ByteRange> from_caller;
};

}  // namespace nibble
