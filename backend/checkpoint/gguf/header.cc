#include "backend/checkpoint/gguf/header.h"

#include <algorithm>
#include <bit>
#include <cstring>
#include <utility>

#include "absl/strings/ascii.h"
#include "absl/strings/escaping.h"
#include "backend/checkpoint/mapped_file.h"
#include "base/json_file.h"
#include "base/math.h"
#include "kernels/spec/gguf_blocks.h"

namespace nibble::gguf {
namespace {

static_assert(std::endian::native == std::endian::little);

constexpr std::string_view kMagic = "GGUF";
constexpr uint32_t kMaxRank = 4;
constexpr double kDefaultAlignment = 32, kMaxAlignment = 1 << 30;

template <class T>
double NumberAt(const std::byte* bytes) {
  T value;
  std::memcpy(&value, bytes, sizeof value);
  return static_cast<double>(value);
}

struct ValueType {
  size_t size;
  double (*read)(const std::byte*);
};
template <class T>
constexpr ValueType kNumber = {sizeof(T), NumberAt<T>};

// A value's type is an index into kValueTypes.
constexpr uint32_t kString = 8, kList = 9;
constexpr ValueType kValueTypes[] = {kNumber<uint8_t>,
                                     kNumber<int8_t>,
                                     kNumber<uint16_t>,
                                     kNumber<int16_t>,
                                     kNumber<uint32_t>,
                                     kNumber<int32_t>,
                                     kNumber<float>,
                                     kNumber<uint8_t>,
                                     {},
                                     {},
                                     kNumber<uint64_t>,
                                     kNumber<int64_t>,
                                     kNumber<double>};

// The names of the tensor types that GgufTypes() lacks.
constexpr std::pair<uint32_t, const char*> kOtherTypes[] = {
    {0, "F32"},    {1, "F16"},    {9, "Q8_1"},    {15, "Q8_K"},  {16, "IQ2_XXS"}, {17, "IQ2_XS"},
    {19, "IQ1_S"}, {22, "IQ2_S"}, {24, "I8"},     {25, "I16"},   {26, "I32"},     {27, "I64"},
    {28, "F64"},   {29, "IQ1_M"}, {30, "BF16"},   {34, "TQ1_0"}, {35, "TQ2_0"},   {40, "NVFP4"},
    {41, "Q1_0"},  {42, "Q2_0"},  {43, "F8_E4M3"}};

// Reads fields in order. It keeps the first fault, after which every field is zero or empty.
class Cursor {
 public:
  Cursor(std::span<const std::byte> bytes, uint64_t file_size, std::string file)
      : bytes_(bytes), file_size_(file_size), file_(std::move(file)) {}

  const absl::Status& status() const { return status_; }
  bool ok() const { return status_.ok(); }
  uint64_t position() const { return position_; }
  std::span<const std::byte> Since(uint64_t start) const {
    return bytes_.subspan(start, position_ - start);
  }

  template <class... Pieces>
  void Fail(const Pieces&... pieces) {
    if (ok()) status_ = Invalid(file_, pieces...);
  }

  std::span<const std::byte> Take(uint64_t size) {
    if (size > kMaxHeaderSize - position_) {
      Fail(" has a header of more than ", kMaxHeaderSize >> 20, " MiB, which is the limit");
    } else if (position_ + size > file_size_) {
      Fail(" is truncated: its ", file_size_, " bytes end within the header", kDownloadAgain);
    } else if (position_ + size > bytes_.size()) {
      status_.Update(absl::OutOfRangeError("the header goes on"));
    }
    if (!ok()) return {};
    position_ += size;
    return Since(position_ - size);
  }

  template <class T>
  T Read() {
    T value{};
    std::ranges::copy(Take(sizeof value), reinterpret_cast<std::byte*>(&value));
    return value;
  }

  uint64_t ReadCount(uint64_t limit, const char* what) {
    const auto count = Read<uint64_t>();
    if (count > limit) Fail(" has ", count, " ", what, ", but the limit is ", limit);
    return ok() ? count : 0;
  }

  std::string_view ReadString() { return AsText(Take(Read<uint64_t>())); }
  std::string ReadName() {
    return std::string(AsText(Take(ReadCount(kMaxNameSize, "bytes in one name"))));
  }

 private:
  std::span<const std::byte> bytes_;
  uint64_t file_size_, position_ = 0;
  std::string file_;
  absl::Status status_;
};

void ReadMagicAndVersion(Cursor& cursor, std::string_view start) {
  if (start.starts_with(kGitLfsPointerStart)) return cursor.Fail(" ", kGitLfsPointerAdvice);
  if (!kMagic.starts_with(start.substr(0, kMagic.size()))) {
    return cursor.Fail(
        " is not a GGUF file; give one, or the folder that holds config.json and the safetensors "
        "files");
  }
  cursor.Take(kMagic.size());
  const auto version = cursor.Read<uint32_t>();
  if (version == 2 || version == 3) return;  // They differ only in allowing big-endian files.
  if (version == 3 << 24) return cursor.Fail(" is big-endian, which is not supported");
  cursor.Fail(" has GGUF version ", version, ", but only 2 and 3 are supported");
}

Value ReadValue(Cursor& cursor, const std::string& key) {
  Value value{.type = cursor.Read<uint32_t>()};
  if (value.type == kList) {
    value.type = cursor.Read<uint32_t>();
    value.count = cursor.ReadCount(kMaxListSize, "items in one list");
  }
  const uint64_t start = cursor.position();
  if (value.type == kList) {
    cursor.Fail(": key ", Escaped(key), " is a list of lists, which is not supported");
  } else if (value.type >= std::size(kValueTypes)) {
    cursor.Fail(": key ", Escaped(key), " has the unknown type ", value.type, kDownloadAgain);
  } else if (value.type == kString) {
    for (uint64_t item = 0; item < value.count && cursor.ok(); ++item) cursor.ReadString();
  } else {
    cursor.Take(value.count * kValueTypes[value.type].size);
  }
  value.bytes = cursor.Since(start);
  return value;
}

// The offset of the result counts from the start of the data.
TensorEntry ReadTensor(Cursor& cursor, const std::string& name) {
  const auto fail = [&](const auto&... pieces) {
    cursor.Fail(": tensor ", Escaped(name), pieces..., kDownloadAgain);
  };
  const auto rank = cursor.Read<uint32_t>();
  if (rank > kMaxRank) fail(" has ", rank, " dimensions, but the limit is ", kMaxRank);
  TensorEntry tensor;
  int64_t weights = 1;
  for (uint32_t axis = 0; axis < rank && cursor.ok(); ++axis) {
    const auto size = cursor.Read<int64_t>();
    if (size < 1 || __builtin_mul_overflow(weights, size, &weights) || weights > INT64_MAX / 4) {
      fail(" has the impossible size ", size);
    }
    tensor.shape.push_back(size);
  }
  while (!tensor.shape.empty() && tensor.shape.back() == 1) tensor.shape.pop_back();
  if (tensor.shape.empty()) tensor.shape = {1};
  std::ranges::reverse(tensor.shape);
  tensor.type = cursor.Read<uint32_t>();
  tensor.offset = cursor.Read<uint64_t>();
  if (!cursor.ok()) return tensor;

  if (const std::optional<FloatType> type = tensor.float_type()) {
    tensor.size = weights * BytesOf(*type);
  } else if (const GgufTraits* traits = FindGgufType(static_cast<int>(tensor.type))) {
    if (tensor.shape.back() % traits->block_weights != 0) {
      fail(" has ", tensor.shape.back(), " columns, which are not whole blocks of ",
           tensor.type_name());
    }
    tensor.size = weights / traits->block_weights * traits->block_bytes;
  }
  return tensor;
}

absl::StatusOr<uint64_t> ReadAlignment(const Header& header, const std::string& file) {
  double alignment = kDefaultAlignment;
  if (const auto key = header.keys.find("general.alignment"); key != header.keys.end()) {
    const std::optional<std::vector<double>> numbers = key->second.Numbers();
    alignment = numbers && numbers->size() == 1 ? numbers->front() : 0;
  }
  if (alignment >= 1 && alignment <= kMaxAlignment &&
      std::has_single_bit(static_cast<uint64_t>(alignment))) {
    return static_cast<uint64_t>(alignment);
  }
  return Invalid(file, ": key general.alignment must be a power of two", kDownloadAgain);
}

// Makes the offsets count from the start of the file, and checks that each tensor has bytes of its
// own there.
absl::Status PlaceTensors(Header& header, uint64_t file_size, const std::string& file) {
  ASSIGN_OR_RETURN(const uint64_t alignment, ReadAlignment(header, file));
  const uint64_t start = std::min(RoundUp(header.size, alignment), file_size);
  const uint64_t data_size = file_size - start;
  std::multimap<uint64_t, std::pair<const std::string, TensorEntry>*> by_offset;
  for (auto& entry : header.tensors) by_offset.emplace(entry.second.offset, &entry);
  uint64_t end = 0;
  for (const auto& [offset, entry] : by_offset) {
    auto& [name, tensor] = *entry;
    if (offset > data_size || tensor.size > data_size - offset) {
      return Invalid(file, " is truncated: its ", file_size, " bytes end before tensor ",
                     Escaped(name), " does", kDownloadAgain);
    }
    if (offset < end || offset % alignment != 0) {
      return Invalid(file, ": tensor ", Escaped(name),
                     offset < end ? " overlaps another" : " is not aligned", kDownloadAgain);
    }
    end = offset + tensor.size;
    tensor.offset += start;
  }
  return absl::OkStatus();
}

}  // namespace

std::string Escaped(std::string_view name) {
  constexpr size_t kShown = 200;
  return absl::CHexEscape(Text(name.substr(0, kShown))) + (name.size() > kShown ? "..." : "");
}

std::optional<std::vector<double>> Value::Numbers() const {
  if (type == kString) return std::nullopt;
  std::vector<double> numbers(count);
  const auto& [size, read] = kValueTypes[type];
  for (size_t item = 0; item < count; ++item) numbers[item] = read(&bytes[item * size]);
  return numbers;
}

std::optional<std::vector<std::string_view>> Value::Strings() const {
  if (type != kString) return std::nullopt;
  // The lengths are checked again, since a mapped file can change.
  Cursor cursor(bytes, bytes.size(), "");
  std::vector<std::string_view> strings(count);
  for (std::string_view& text : strings) text = cursor.ReadString();
  return strings;
}

std::optional<FloatType> TensorEntry::float_type() const {
  switch (type) {
    case 0:
      return FloatType::kF32;
    case 1:
      return FloatType::kF16;
    case 30:
      return FloatType::kBf16;
    default:
      return std::nullopt;
  }
}

bool TensorEntry::has_supported_type() const {
  return float_type() || FindGgufType(static_cast<int>(type)) != nullptr;
}

std::string TensorEntry::type_name() const {
  if (const GgufTraits* traits = FindGgufType(static_cast<int>(type))) {
    return absl::AsciiStrToUpper(traits->name);
  }
  for (const auto& [id, name] : kOtherTypes) {
    if (id == type) return name;
  }
  return absl::StrCat("number ", type);
}

absl::StatusOr<Header> Header::Parse(std::span<const std::byte> start, uint64_t file_size,
                                     const std::string& file) {
  Cursor cursor(start, file_size, file);
  ReadMagicAndVersion(cursor, AsText(start));
  const uint64_t tensors = cursor.ReadCount(kMaxEntries, "tensors");
  const uint64_t keys = cursor.ReadCount(kMaxEntries, "keys");
  Header header;
  for (uint64_t index = 0; index < keys && cursor.ok(); ++index) {
    const std::string key = cursor.ReadName();
    if (!header.keys.emplace(key, ReadValue(cursor, key)).second) {
      cursor.Fail(" has key ", Escaped(key), " twice", kDownloadAgain);
    }
  }
  for (uint64_t index = 0; index < tensors && cursor.ok(); ++index) {
    const std::string name = cursor.ReadName();
    if (!header.tensors.emplace(name, ReadTensor(cursor, name)).second) {
      cursor.Fail(" has tensor ", Escaped(name), " twice", kDownloadAgain);
    }
  }
  RETURN_IF_ERROR(cursor.status());
  header.size = cursor.position();
  RETURN_IF_ERROR(PlaceTensors(header, file_size, file));
  return header;
}

}  // namespace nibble::gguf
