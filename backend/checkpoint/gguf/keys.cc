#include "backend/checkpoint/gguf/keys.h"

#include <algorithm>
#include <cmath>

namespace nibble::gguf {

const Value* Keys::Find(const std::string& name) {
  read_.insert(name);
  const auto found = values_.find(prefix_ + name);
  return found == values_.end() ? nullptr : &found->second;
}

std::vector<double> Keys::Numbers(const std::string& name) {
  const Value* value = Find(name);
  if (value == nullptr) return {};
  std::optional<std::vector<double>> numbers = value->Numbers();
  if (numbers && std::ranges::all_of(*numbers, [](double each) { return std::isfinite(each); })) {
    return *std::move(numbers);
  }
  Fail(name, "must hold finite numbers");
  return {};
}

std::vector<std::string_view> Keys::Strings(const std::string& name) {
  const Value* value = Find(name);
  if (value == nullptr) return {};
  if (auto strings = value->Strings()) return *std::move(strings);
  Fail(name, "must hold text");
  return {};
}

std::optional<double> Keys::Number(const std::string& name) {
  const std::vector<double> numbers = Numbers(name);
  if (!numbers.empty() && std::ranges::count(numbers, numbers[0]) == std::ssize(numbers)) {
    return numbers[0];
  }
  if (Has(name)) Fail(name, "must be one number, the same for all layers");
  return std::nullopt;
}

std::optional<int> Keys::Integer(const std::string& name, int least, int most) {
  const std::optional<double> number = Number(name);
  if (!number) return std::nullopt;
  if (*number >= least && *number <= most && *number == std::trunc(*number)) {
    return static_cast<int>(*number);
  }
  Fail(name, "must be an integer from ", least, " to ", most, ", but is ", *number);
  return std::nullopt;
}

std::optional<std::string_view> Keys::String(const std::string& name) {
  const std::vector<std::string_view> strings = Strings(name);
  if (strings.size() == 1) return strings[0];
  if (Has(name)) Fail(name, "must be one string");
  return std::nullopt;
}

bool Keys::Flag(const std::string& name, bool fallback) {
  return Number(name).value_or(fallback ? 1 : 0) != 0;
}

std::vector<std::string> Keys::Unread() const {
  std::vector<std::string> names;
  for (const auto& [key, value] : values_) {
    if (key.starts_with(prefix_) && !read_.contains(key.substr(prefix_.size()))) {
      names.push_back(key.substr(prefix_.size()));
    }
  }
  return names;
}

}  // namespace nibble::gguf
