#include "backend/checkpoint/gguf/files.h"

#include <algorithm>
#include <system_error>
#include <utility>

#include "absl/strings/ascii.h"
#include "absl/strings/str_join.h"
#include "backend/checkpoint/gguf/file_names.h"
#include "kernels/spec/gguf_blocks.h"
#include "kernels/spec/stored.h"

namespace nibble::gguf {
namespace {

constexpr char kDownloadAll[] = "; download all the shards again, and keep their names";

absl::Status CheckSplitKeys(const Header& header, const std::string& file, int number, int count) {
  Keys split(header.keys, file, "split.");
  // llama-gguf-split leaves a count of 0 in a file that it has merged.
  const int stated_count = std::max(split.Integer("count").value_or(1), 1);
  const int64_t stated_number = int64_t{1} + split.Integer("no").value_or(0);
  RETURN_IF_ERROR(split.status());
  if (stated_number == number && stated_count == count) return absl::OkStatus();
  return Invalid(file, " is shard ", stated_number, " of ", stated_count, ", but its name says ",
                 count == 1 ? "that it is whole" : absl::StrCat(number, " of ", count),
                 kDownloadAll);
}

}  // namespace

absl::Status Tensor::CheckType() const {
  if (has_supported_type()) return absl::OkStatus();
  std::string supported = "F32, F16, BF16";
  for (const GgufTraits& traits : GgufTypes()) {
    absl::StrAppend(&supported, ", ", absl::AsciiStrToUpper(traits.name));
  }
  return Error("has type ", type_name(),
               ", which is not supported; use a file that has only these types: ", supported);
}

absl::Status Tensor::CheckShape(std::vector<int64_t> expected) const {
  while (expected.size() > 1 && expected.front() == 1) expected.erase(expected.begin());
  if (shape == expected) return absl::OkStatus();
  return Error("has shape [", absl::StrJoin(shape, ", "), "], but the model's keys imply [",
               absl::StrJoin(expected, ", "), "]");
}

absl::StatusOr<std::vector<float>> Tensor::Floats(const std::vector<int64_t>& expected) const {
  RETURN_IF_ERROR(CheckShape(expected));
  const std::optional<FloatType> floats = float_type();
  if (!floats) return Error("must be F32, F16 or BF16, but has type ", type_name());
  std::vector<float> values(bytes.size() / BytesOf(*floats));
  for (int64_t i = 0; i < std::ssize(values); ++i) values[i] = FloatAt(bytes.data(), *floats, i);
  return values;
}

absl::StatusOr<Files> Files::Open(const std::filesystem::path& path) {
  const std::optional<ShardName> shard = ShardName::Parse(path.native());
  const int count = shard ? shard->count : 1;
  Files files;
  for (int number = 1; number <= count; ++number) {
    const std::string file = shard ? shard->Of(number) : path.string();
    if (std::error_code error; !std::filesystem::exists(file, error) && !error) {
      return absl::NotFoundError(absl::StrCat(file, " is missing", shard ? kDownloadAll : ""));
    }
    const absl::Status added = files.AddShard(file, number, count);
    RETURN_IF_ERROR(files.CheckUnchanged());
    RETURN_IF_ERROR(added);
  }
  return files;
}

absl::Status Files::AddShard(const std::string& file, int number, int count) {
  ASSIGN_OR_RETURN(MappedFile mapped, MappedFile::Open(file));
  const std::span<const std::byte> bytes = mapped_.emplace_back(std::move(mapped)).bytes();
  ASSIGN_OR_RETURN(const Header header, Header::Parse(bytes, bytes.size(), file));
  RETURN_IF_ERROR(CheckSplitKeys(header, file, number, count));
  if (number == 1) {
    name_ = file;
    keys_ = header.keys;
  }
  for (const auto& [name, entry] : header.tensors) {
    const Tensor tensor{entry, file, name, bytes.subspan(entry.offset, entry.size)};
    if (const auto [other, is_new] = tensors_.emplace(name, tensor); !is_new) {
      return tensor.Error("is in ", other->second.file, " too", kDownloadAll);
    }
  }
  if (count == 1) return absl::OkStatus();

  // Every shard states the number of tensors in all of them.
  constexpr char kTotal[] = "tensors.count";
  Keys own(header.keys, file, "split.");
  const std::optional<int> total = own.Integer(kTotal);
  RETURN_IF_ERROR(own.status());
  if (total != KeysUnder("split.").Integer(kTotal)) {
    return Invalid(file, " is a shard of another model than ", name_, kDownloadAll);
  }
  if (number == count && total && *total != std::ssize(tensors_)) {
    return Invalid("the shards of ", name_, " hold ", tensors_.size(), " tensors, but it states ",
                   *total, kDownloadAll);
  }
  return absl::OkStatus();
}

absl::StatusOr<const Tensor*> Files::Require(const std::string& tensor) const {
  if (const auto found = tensors_.find(tensor); found != tensors_.end()) return &found->second;
  return Invalid(name_, " has no tensor ", tensor);
}

void Files::Evict(std::span<const std::byte> range) const {
  for (const MappedFile& file : mapped_) file.Evict(range);
}

absl::Status Files::CheckUnchanged() const {
  for (const MappedFile& file : mapped_) RETURN_IF_ERROR(file.CheckUnchanged());
  return absl::OkStatus();
}

}  // namespace nibble::gguf
