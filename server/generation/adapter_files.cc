#include "server/generation/adapter_files.h"

#include <sys/stat.h>

#include <algorithm>
#include <climits>
#include <optional>
#include <set>
#include <system_error>

#include "backend/checkpoint/adapter_config.h"
#include "server/text/utf8.h"

namespace nibble {
namespace {

namespace fs = std::filesystem;

// Adds the folder's entries to `paths`, up to the first error.
void AddEntries(const fs::path& folder, std::set<fs::path>& paths, std::error_code& error) {
  for (fs::directory_iterator entry(folder, error); !error && entry != fs::directory_iterator();
       entry.increment(error)) {
    paths.insert(entry->path());
  }
}

bool IsBelow(const fs::path& path, const fs::path& root) {
  const auto [in_root, in_path] = std::ranges::mismatch(root, path);
  return in_root == root.end() && in_path != path.end();
}

// The adapter's folder without links, if it lies below `real_root` and has a config.
std::optional<fs::path> FolderOf(const fs::path& real_root, std::string_view name) {
  if (!MayNameAdapter(name)) return std::nullopt;
  std::error_code error;
  fs::path folder = fs::canonical(real_root / name, error);
  if (error || !IsBelow(folder, real_root)) return std::nullopt;
  if (!fs::exists(fs::symlink_status(folder / kAdapterConfigFile, error))) return std::nullopt;
  return folder;
}

// A trainer's logs and optimizer states are never read, and may change or link anywhere.
bool MayBeRead(const fs::path& file) {
  return file.filename() == kAdapterWeightsFile || file.extension() == ".json" ||
         file.extension() == ".jinja";
}

}  // namespace

bool MayNameAdapter(std::string_view name) {
  return !name.empty() && name.size() <= NAME_MAX && name.front() != '.' &&
         name.find_first_of(std::string_view("/\0", 2)) == std::string_view::npos &&
         ValidUtf8Bytes(name) == name.size();
}

absl::StatusOr<AdapterFiles> FindAdapterFiles(const fs::path& root, std::string_view name) {
  std::error_code error;
  const fs::path real_root = fs::canonical(root, error);
  const std::optional<fs::path> folder = error ? std::nullopt : FolderOf(real_root, name);
  if (!folder) return absl::NotFoundError("there is no such adapter");

  std::set<fs::path> files;
  AddEntries(*folder, files, error);
  if (error) return Invalid("its folder cannot be read: ", error.message());
  AddEntries(*folder / "additional_chat_templates", files, error);  // Most have none.

  AdapterFiles found{*folder, std::string(name)};
  for (const fs::path& file : files) {
    if (!MayBeRead(file)) continue;
    const std::string shown = file.lexically_relative(*folder).string();
    const fs::path target = fs::canonical(file, error);
    struct stat facts {};
    if (error && !fs::is_symlink(file, error)) continue;  // It has just been removed.
    if (!IsBelow(target, real_root) || stat(target.c_str(), &facts) != 0) {
      return Invalid(shown, " is a link to no file within --lora-dir; put the file itself there");
    }
    // Opening a pipe would never return.
    if (!S_ISREG(facts.st_mode)) return Invalid(shown, " is not a regular file");
    absl::StrAppend(&found.version, "/", shown, " ", facts.st_dev, " ", facts.st_ino, " ",
                    facts.st_size, " ", facts.st_mtim.tv_sec, ".", facts.st_mtim.tv_nsec, " ",
                    facts.st_ctim.tv_sec, ".", facts.st_ctim.tv_nsec);
  }
  return found;
}

std::vector<std::string> ListAdapters(const fs::path& root) {
  std::error_code error;
  const fs::path real_root = fs::canonical(root, error);
  std::set<fs::path> entries;
  if (!error) AddEntries(real_root, entries, error);
  std::vector<std::string> names;
  for (const fs::path& entry : entries) {
    if (FolderOf(real_root, entry.filename().string())) names.push_back(entry.filename());
  }
  return names;
}

}  // namespace nibble
