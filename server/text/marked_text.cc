#include "server/text/marked_text.h"

#include <algorithm>

namespace nibble {

bool MarkedText::HasCallersText(size_t begin, size_t end) const {
  const auto range = std::ranges::upper_bound(from_caller, begin, {}, &ByteRange::end);
  return range != from_caller.end() && range->begin < end;
}

MarkedText MarkedText::Part(size_t begin, size_t end) const {
  MarkedText part{text.substr(begin, end - begin)};
  for (auto range = std::ranges::upper_bound(from_caller, begin, {}, &ByteRange::end);
       begin < end && range != from_caller.end() && range->begin < end; ++range) {
    part.from_caller.push_back(
        {std::max(range->begin, begin) - begin, std::min(range->end, end) - begin});
  }
  return part;
}

}  // namespace nibble
