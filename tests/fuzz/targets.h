// One target for each kind of input that we parse. A target takes any bytes, and aborts if the
// parser crashes or breaks a property. libFuzzer drives them, and so do seeded mutations in CI.
#pragma once

#include <string>
#include <string_view>
#include <vector>

#include "absl/strings/str_split.h"

namespace nibble::fuzz {

struct Target {
  const char* name;
  std::vector<std::string> (*seeds)();  // Each is accepted.
  bool (*run)(std::string_view input);  // Returns whether the parser accepted the input.
};

extern const Target kSafetensors, kGguf, kConfigs, kTokenizer, kJinja, kSchema, kRequests, kAnswers,
    kImages;
inline constexpr const Target* kTargets[] = {&kSafetensors, &kGguf,    &kConfigs,
                                             &kTokenizer,   &kJinja,   &kSchema,
                                             &kRequests,    &kAnswers, &kImages};

// An input of two parts has a NUL between them.
inline std::string Join(const std::string& first, const std::string& second) {
  return first + '\0' + second;
}
inline std::pair<std::string, std::string> Split(std::string_view input) {
  return absl::StrSplit(std::string(input), absl::MaxSplits('\0', 1));
}

}  // namespace nibble::fuzz
