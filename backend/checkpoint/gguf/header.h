// The header of one GGUF file: its keys, and the list of its tensors.
#pragma once

#include <cstddef>
#include <cstdint>
#include <map>
#include <optional>
#include <span>
#include <string>
#include <string_view>
#include <vector>

#include "base/status.h"
#include "kernels/spec/weights.h"

namespace nibble::gguf {

// The largest real headers take 16 MB, and their longest lists have 515,000 items.
inline constexpr uint64_t kMaxHeaderSize = 64 << 20;
inline constexpr uint64_t kMaxEntries = 1 << 16;  // Of keys, and of tensors.
inline constexpr uint64_t kMaxNameSize = 1024;
inline constexpr uint64_t kMaxListSize = 1 << 22;

inline constexpr char kDownloadAgain[] = "; download the file again";

// Makes a name from a file safe to put in a message.
std::string Escaped(std::string_view name);

// A view of a key's value. A single value counts as a list of one.
struct Value {
  // Each returns nothing if the items are of another type. A bool is the number 0 or 1.
  std::optional<std::vector<double>> Numbers() const;
  std::optional<std::vector<std::string_view>> Strings() const;

  uint32_t type = 0;  // Of an item.
  uint64_t count = 1;
  std::span<const std::byte> bytes;
};

struct TensorEntry {
  // Returns nothing unless the type is F32, F16 or BF16.
  std::optional<FloatType> float_type() const;
  bool has_supported_type() const;
  std::string type_name() const;  // Such as "Q4_K".

  uint32_t type = 0;
  // The columns come last, as in transformers. Leading sizes of 1 are left out.
  std::vector<int64_t> shape;
  // Its place in the file, which holds all of it. The size is 0 if the type is not supported.
  uint64_t offset = 0, size = 0;
};

struct Header {
  // `start` is the first bytes of `file`, which has `file_size` in all. The values view `start`.
  // OUT_OF_RANGE means that the file may be sound, but its header goes on past `start`.
  static absl::StatusOr<Header> Parse(std::span<const std::byte> start, uint64_t file_size,
                                      const std::string& file);

  std::map<std::string, Value> keys;
  std::map<std::string, TensorEntry> tensors;
  uint64_t size = 0;  // In bytes, without the padding that follows.
};

}  // namespace nibble::gguf
