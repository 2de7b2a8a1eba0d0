#include "server/generation/adapter_files.h"

#include <sys/stat.h>

#include <algorithm>
#include <climits>
#include <optional>
#include <system_error>
#include <utility>

#include "backend/checkpoint/adapter_config.h"
#include "backend/checkpoint/text_files.h"
#include "server/text/utf8.h"

namespace nibble {
namespace {

namespace fs = std::filesystem;

// Each file but the weights is read whole. The largest tokenizers take about 35 MiB.
constexpr int64_t kMaxSmallFileMib = 128;

// Whether `name` is one path component, in UTF-8, and not a hidden one.
bool MayNameAdapter(std::string_view name) {
  return !name.empty() && name.size() <= NAME_MAX && name.front() != '.' &&
         name.find_first_of(std::string_view("/\0", 2)) == std::string_view::npos &&
         ValidUtf8Bytes(name) == name.size();
}

bool IsBelow(const fs::path& path, const fs::path& root) {
  const auto [in_root, in_path] = std::ranges::mismatch(root, path);
  return in_root == root.end() && in_path != path.end();
}

// The adapter's folder without links, if it lies below `real_root` and has a config.
std::optional<fs::path> FolderOf(const fs::path& real_root, std::string_view name) {
  if (!MayNameAdapter(name)) return std::nullopt;
  std::error_code error;
  fs::path folder = real_root / name;
  if (fs::is_symlink(folder, error)) folder = fs::canonical(folder, error);
  if (error || !IsBelow(folder, real_root)) return std::nullopt;
  if (!fs::exists(fs::symlink_status(folder / kAdapterConfigFile, error))) return std::nullopt;
  return folder;
}

// Checks one of the files that an adapter may have, and adds what identifies it to the version.
absl::Status AddFile(const fs::path& real_root, const char* name, AdapterFiles& adapter) {
  const fs::path file = adapter.folder / name;
  std::error_code error;
  if (!fs::exists(fs::symlink_status(file, error))) return absl::OkStatus();
  const fs::path target = fs::canonical(file, error);
  struct stat facts {};
  if (!IsBelow(target, real_root) || stat(target.c_str(), &facts) != 0) {
    return Invalid(name, " leads to no file within --lora-dir; put the file itself there");
  }
  // Opening a pipe would never return.
  if (!S_ISREG(facts.st_mode)) return Invalid(name, " is not a regular file");
  if (std::string_view(name) != kAdapterWeightsFile && facts.st_size > kMaxSmallFileMib << 20) {
    return Invalid(name, " is larger than ", kMaxSmallFileMib, " MiB");
  }
  absl::StrAppend(&adapter.version, "/", name, " ", facts.st_dev, " ", facts.st_ino, " ",
                  facts.st_size, " ", facts.st_mtim.tv_sec, ".", facts.st_mtim.tv_nsec, " ",
                  facts.st_ctim.tv_sec, ".", facts.st_ctim.tv_nsec);
  return absl::OkStatus();
}

}  // namespace

absl::StatusOr<AdapterFiles> FindAdapterFiles(const fs::path& root, std::string_view name) {
  std::error_code error;
  const fs::path real_root = fs::canonical(root, error);
  const std::optional<fs::path> folder = error ? std::nullopt : FolderOf(real_root, name);
  if (!folder) return absl::NotFoundError("there is no such adapter");

  AdapterFiles found{*folder, std::string(name)};
  for (const char* file : {kAdapterConfigFile, kAdapterWeightsFile}) {
    RETURN_IF_ERROR(AddFile(real_root, file, found));
  }
  for (const char* file : kTextFiles) RETURN_IF_ERROR(AddFile(real_root, file, found));
  return found;
}

std::vector<std::string> ListAdapters(const fs::path& root) {
  std::error_code error;
  const fs::path real_root = fs::canonical(root, error);
  std::vector<std::string> names;
  for (fs::directory_iterator entry(real_root, error); !error && entry != fs::directory_iterator();
       entry.increment(error)) {
    std::string name = entry->path().filename();
    if (FolderOf(real_root, name)) names.push_back(std::move(name));
  }
  std::ranges::sort(names);
  return names;
}

}  // namespace nibble
