#include "base/nearest_name.h"

#include <algorithm>
#include <numeric>

#include "absl/strings/ascii.h"

namespace nibble {
namespace {

std::string Stem(std::string_view name) {
  std::string stem(name.substr(std::min(name.find_first_not_of('-'), name.size())));
  std::ranges::replace(stem, '_', '-');
  return absl::AsciiStrToLower(stem);
}

// The fewest insertions, deletions, replacements and swaps of neighbours that turn `a` into `b`.
size_t EditDistance(const std::string& a, const std::string& b) {
  std::vector<size_t> two_above, above, row(b.size() + 1);
  std::iota(row.begin(), row.end(), 0);
  for (size_t i = 1; i <= a.size(); ++i) {
    two_above.swap(above);
    above = row;
    row[0] = i;
    for (size_t j = 1; j <= b.size(); ++j) {
      row[j] = std::min({above[j] + 1, row[j - 1] + 1, above[j - 1] + (a[i - 1] != b[j - 1])});
      if (i > 1 && j > 1 && a[i - 1] == b[j - 2] && a[i - 2] == b[j - 1]) {
        row[j] = std::min(row[j], two_above[j - 2] + 1);
      }
    }
  }
  return row.back();
}

}  // namespace

std::optional<std::string> NearestName(std::string_view given,
                                       const std::vector<std::string>& names) {
  constexpr size_t kShortestPrefix = 3;
  const std::string typed = Stem(given);
  std::optional<std::string> nearest;
  size_t least = 0;
  for (const std::string& name : names) {
    const std::string stem = Stem(name);
    const size_t distance = EditDistance(typed, stem);
    const bool is_prefix = std::min(typed.size(), stem.size()) >= kShortestPrefix &&
                           (stem.starts_with(typed) || typed.starts_with(stem));
    if ((distance <= typed.size() / 4 || is_prefix) && (!nearest || distance < least)) {
      nearest = name;
      least = distance;
    }
  }
  return nearest;
}

}  // namespace nibble
