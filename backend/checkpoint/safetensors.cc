#include "backend/checkpoint/safetensors.h"

#include <bit>
#include <cstring>
#include <optional>
#include <utility>

#include "absl/strings/str_join.h"
#include "base/json_file.h"

namespace nibble {
namespace {

static_assert(std::endian::native == std::endian::little);

constexpr size_t kMaxDimensions = 32;
constexpr char kDownloadAgain[] = "; download the file again";

// The size of an element, or nothing for a dtype that no supported format uses. A tensor of such a
// dtype is an error only if the model needs it.
std::optional<int> BytesOfDtype(const std::string& dtype) {
  static constexpr std::pair<const char*, int> kSizes[] = {
      {"U8", 1},  {"I8", 1},  {"U16", 2}, {"I16", 2},     {"F16", 2},     {"BF16", 2},
      {"U32", 4}, {"I32", 4}, {"F32", 4}, {"F8_E4M3", 1}, {"F8_E8M0", 1},
  };
  for (const auto& [name, bytes] : kSizes) {
    if (dtype == name) return bytes;
  }
  return std::nullopt;
}

// `data` is all that follows the header.
absl::StatusOr<Tensor> ReadTensor(const std::string& file, const std::string& name,
                                  const JsonNode& entry, std::span<const std::byte> data) {
  Tensor tensor{.file = file, .name = name};
  ASSIGN_OR_RETURN(tensor.dtype, entry["dtype"].Get<std::string>());
  ASSIGN_OR_RETURN(tensor.shape, ReadSizes(entry["shape"]));
  ASSIGN_OR_RETURN(const std::vector<int64_t> offsets, ReadSizes(entry["data_offsets"]));
  if (offsets.size() != 2 || offsets[0] > offsets[1]) {
    return tensor.Error("has data_offsets that are not a start and an end", kDownloadAgain);
  }
  if (std::cmp_greater(offsets[1], data.size())) {
    return Invalid(file, " is truncated: tensor ", name, " ends ", offsets[1] - data.size(),
                   " bytes after the file does", kDownloadAgain);
  }
  tensor.bytes = data.subspan(offsets[0], offsets[1] - offsets[0]);

  if (const std::optional<int> element_bytes = BytesOfDtype(tensor.dtype)) {
    uint64_t needed = *element_bytes;
    bool overflow = false;
    for (const int64_t size : tensor.shape)
      overflow |= __builtin_mul_overflow(needed, size, &needed);
    if (overflow || needed != tensor.bytes.size()) {
      return tensor.Error("is ", tensor.Describe(), ", which does not match its ",
                          tensor.bytes.size(), " bytes", kDownloadAgain);
    }
  }
  return tensor;
}

absl::StatusOr<size_t> ReadHeaderSize(const std::string& file, std::span<const std::byte> bytes) {
  if (AsText(bytes).starts_with(kGitLfsPointerStart))
    return Invalid(file, " ", kGitLfsPointerAdvice);
  uint64_t size = 0;
  if (bytes.size() >= sizeof size) std::memcpy(&size, bytes.data(), sizeof size);
  if (size > kMaxHeaderBytes) return Invalid(file, " is not a safetensors file", kDownloadAgain);
  if (sizeof size + size > bytes.size()) {
    return Invalid(file, " is truncated: its ", bytes.size(), " bytes end within the header",
                   kDownloadAgain);
  }
  return size;
}

}  // namespace

absl::StatusOr<std::vector<int64_t>> ReadSizes(const JsonNode& list) {
  if (!list.is_array() || list.size() > kMaxDimensions) {
    return list.Error("must be a short list of sizes", kDownloadAgain);
  }
  ASSIGN_OR_RETURN(const std::vector<JsonNode> items, list.Items());
  std::vector<int64_t> sizes;
  for (const JsonNode& item : items) {
    ASSIGN_OR_RETURN(const int64_t size, item.Get<int64_t>());
    if (size < 0) return item.Error("is negative", kDownloadAgain);
    sizes.push_back(size);
  }
  return sizes;
}

std::string Tensor::Describe() const {
  return absl::StrCat(dtype, " [", absl::StrJoin(shape, ", "), "]");
}

absl::StatusOr<TensorTable> TensorTable::Open(const std::filesystem::path& folder,
                                              std::span<const std::string> files) {
  TensorTable table;
  table.place_ = files.size() == 1 ? folder / files[0] : folder;
  for (const std::string& file : files) {
    const absl::Status added = table.AddFile(folder / file);
    RETURN_IF_ERROR(table.CheckUnchanged());
    RETURN_IF_ERROR(added);
  }
  return table;
}

absl::Status TensorTable::AddFile(const std::filesystem::path& path) {
  ASSIGN_OR_RETURN(MappedFile mapped, MappedFile::Open(path));
  const std::span<const std::byte> bytes = files_.emplace_back(std::move(mapped)).bytes();
  const std::string file = path.string();
  ASSIGN_OR_RETURN(const size_t header_size, ReadHeaderSize(file, bytes));
  const std::span<const std::byte> body = bytes.subspan(sizeof(uint64_t));
  ASSIGN_OR_RETURN(const JsonNode header,
                   JsonNode::Parse(AsText(body.first(header_size)), "the header of " + file));
  ASSIGN_OR_RETURN(const auto entries, header.Members());
  for (const auto& [name, entry] : entries) {
    if (name == "__metadata__") continue;
    ASSIGN_OR_RETURN(Tensor tensor, ReadTensor(file, name, entry, body.subspan(header_size)));
    // Some repositories repeat a tensor in a second shard, which is harmless if it is the same.
    if (const Tensor* other = Find(name);
        other != nullptr &&
        (other->Describe() != tensor.Describe() || AsText(other->bytes) != AsText(tensor.bytes))) {
      return tensor.Error("differs from the one of that name in ", other->file,
                          "; download the model again");
    }
    tensors_.emplace(name, std::move(tensor));
  }
  return absl::OkStatus();
}

const Tensor* TensorTable::Find(const std::string& name) const {
  const auto found = tensors_.find(name);
  if (found == tensors_.end()) return nullptr;
  if (found_ != nullptr) found_->insert(&found->second);
  return &found->second;
}

absl::StatusOr<const Tensor*> TensorTable::Require(const std::string& name) const {
  if (const Tensor* tensor = Find(name)) return tensor;
  return absl::NotFoundError(absl::StrCat(
      place_, " has no tensor ", name,
      "; check that config.json belongs to these weights, or download the model again"));
}

bool TensorTable::HasPrefix(const std::string& prefix) const {
  const auto next = tensors_.lower_bound(prefix);
  return next != tensors_.end() && next->first.starts_with(prefix);
}

absl::StatusOr<std::vector<const Tensor*>> TensorTable::UnusedBy(
    absl::FunctionRef<absl::Status()> read) {
  std::set<const Tensor*> found;
  found_ = &found;
  const absl::Status status = read();
  found_ = nullptr;
  RETURN_IF_ERROR(CheckUnchanged());
  RETURN_IF_ERROR(status);
  std::vector<const Tensor*> unused;
  for (const auto& [name, tensor] : tensors_) {
    if (!found.contains(&tensor)) unused.push_back(&tensor);
  }
  return unused;
}

absl::Status TensorTable::CheckUnchanged() const {
  for (const MappedFile& file : files_) RETURN_IF_ERROR(file.CheckUnchanged());
  return absl::OkStatus();
}

void TensorTable::Evict(std::span<const std::byte> range) const {
  for (const MappedFile& file : files_) file.Evict(range);
}

}  // namespace nibble
