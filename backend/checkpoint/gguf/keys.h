#pragma once

#include <climits>
#include <map>
#include <optional>
#include <set>
#include <string>
#include <string_view>
#include <utility>
#include <vector>

#include "backend/checkpoint/gguf/header.h"

namespace nibble::gguf {

// Reads the keys of a header that start with one prefix, and remembers which were asked for. An
// absent key gives nothing. So does one of the wrong type, and status() then has the first fault.
class Keys {
 public:
  // `values` must outlive it.
  Keys(const std::map<std::string, Value>& values, std::string file, std::string prefix)
      : values_(values), file_(std::move(file)), prefix_(std::move(prefix)) {}

  const absl::Status& status() const { return status_; }
  bool Has(const std::string& name) const { return values_.contains(prefix_ + name); }

  std::vector<double> Numbers(const std::string& name);
  std::vector<std::string_view> Strings(const std::string& name);
  // These two also take a list, such as one by layer, whose items are all equal.
  std::optional<double> Number(const std::string& name);
  std::optional<int> Integer(const std::string& name, int least = 0, int most = INT_MAX);
  std::optional<std::string_view> String(const std::string& name);
  bool Flag(const std::string& name, bool fallback);

  // Records a fault, such as "FILE: key llama.block_count is missing".
  template <class... Pieces>
  void Fail(const std::string& name, const Pieces&... pieces) {
    if (status_.ok()) status_ = Invalid(file_, ": key ", Escaped(prefix_ + name), " ", pieces...);
  }

  // The names that nothing has asked for.
  std::vector<std::string> Unread() const;

 private:
  const Value* Find(const std::string& name);

  const std::map<std::string, Value>& values_;
  std::string file_, prefix_;
  std::set<std::string> read_;
  absl::Status status_;
};

}  // namespace nibble::gguf
