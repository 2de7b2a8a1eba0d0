// A GGUF file in memory, to change and write.
#pragma once

#include <cstdint>
#include <filesystem>
#include <map>
#include <string>
#include <string_view>
#include <type_traits>
#include <utility>
#include <vector>

#include "backend/checkpoint/gguf/header.h"
#include "base/check.h"
#include "base/math.h"
#include "tests/support/files.h"

namespace nibble::test {

// Returns a number or a string as a GGUF file stores it.
template <class T>
std::string Field(const T& value) {
  if constexpr (std::is_arithmetic_v<T>) {
    return {reinterpret_cast<const char*>(&value), sizeof value};
  } else {
    const std::string_view text = value;
    return Field(uint64_t{text.size()}).append(text);
  }
}

class EditedGguf {
 public:
  static constexpr uint32_t kF32 = 0, kIq2S = 22;  // Types of tensors.
  static constexpr uint32_t kList = 9;             // A type of key.

  struct Entry {
    uint32_t type;
    std::vector<int64_t> shape;
    std::string bytes;
  };

  // Reads a file of tests/data/models.
  explicit EditedGguf(const std::string& model, const std::string& name = "model.gguf") {
    const std::string file = ReadFile(DataPath("models") / model / name);
    const auto header = gguf::Header::Parse(std::as_bytes(std::span(file)), file.size(), name);
    for (const auto& [key, value] : header.value().keys) {
      const auto* bytes = reinterpret_cast<const char*>(value.bytes.data());
      keys_[key] = value.count == 1 ? Field(value.type)
                                    : Field(kList) + Field(value.type) + Field(value.count);
      keys_[key].append(bytes, value.bytes.size());
    }
    for (const auto& [key, tensor] : header->tensors) {
      tensors[key] = {tensor.type, tensor.shape, file.substr(tensor.offset, tensor.size)};
    }
  }

  // T is int, float or text.
  template <class T>
  EditedGguf& Set(const std::string& key, const T& value) {
    keys_[key] = Field(kTypeOf<T>) + Field(value);
    return *this;
  }
  template <class T>
  EditedGguf& Set(const std::string& key, const std::vector<T>& items) {
    keys_[key] = Field(kList) + Field(kTypeOf<T>) + Field(uint64_t{items.size()});
    for (const T& item : items) keys_[key] += Field(item);
    return *this;
  }
  EditedGguf& SetFlag(const std::string& key, bool value) {
    keys_[key] = Field(uint32_t{7}) + Field(value);
    return *this;
  }
  EditedGguf& RenameKeys(const std::string& prefix, const std::string& other) {
    for (const auto& [key, value] : std::exchange(keys_, {})) {
      keys_[key.starts_with(prefix) ? other + key.substr(prefix.size()) : key] = value;
    }
    return *this;
  }
  EditedGguf& SetFloats(const std::string& tensor, const std::vector<float>& values) {
    Entry& entry = tensors[tensor] = {kF32, {std::ssize(values)}};
    for (const float value : values) entry.bytes += Field(value);
    return *this;
  }
  EditedGguf& Remove(const std::string& name) {
    NIBBLE_CHECK(keys_.erase(name) + tensors.erase(name) == 1);
    return *this;
  }

  // With `last`, the data of that tensor comes first, if there is one, and the result ends there.
  std::string Bytes(const std::string& last = "") const {
    std::string header = "GGUF" + Field(3) + Field(tensors.size()) + Field(keys_.size());
    std::string data = tensors.contains(last) ? Padded(tensors.at(last).bytes) : "";
    const size_t kept = last.empty() ? std::string::npos : data.size();
    for (const auto& [key, value] : keys_) header += Field(key) + value;
    for (const auto& [name, entry] : tensors) {
      header += Field(name) + Field(static_cast<int>(entry.shape.size()));
      for (size_t axis = entry.shape.size(); axis > 0; --axis) {
        header += Field(entry.shape[axis - 1]);
      }
      header += Field(entry.type) + Field(name == last ? 0 : data.size());
      if (name != last) data += Padded(entry.bytes);
    }
    return Padded(header) + data.substr(0, kept);
  }

  std::filesystem::path Write(const TempFolder& folder,
                              const std::string& name = "model.gguf") const {
    WriteFile(folder.path() / name, Bytes());
    return folder.path() / name;
  }

  std::map<std::string, Entry> tensors;

 private:
  template <class T>
  static constexpr uint32_t kTypeOf = std::is_same_v<T, int>     ? 5
                                      : std::is_same_v<T, float> ? 6
                                                                 : 8;

  static std::string Padded(std::string bytes) {
    bytes.resize(RoundUp<size_t>(bytes.size(), 32));
    return bytes;
  }

  std::map<std::string, std::string> keys_;  // Each with its type.
};

}  // namespace nibble::test
