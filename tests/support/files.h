#pragma once

#include <filesystem>
#include <string>
#include <string_view>

namespace nibble::test {

// A path under tests/data. Tests run from the root of the checkout or of a bundle.
std::filesystem::path DataPath(std::string_view relative);

std::string ReadFile(const std::filesystem::path& path);
void WriteFile(const std::filesystem::path& path, std::string_view content);

// A new empty folder, removed with its content at the end of the scope.
class TempFolder {
 public:
  TempFolder();
  ~TempFolder();
  TempFolder(const TempFolder&) = delete;
  TempFolder& operator=(const TempFolder&) = delete;

  const std::filesystem::path& path() const { return path_; }

 private:
  std::filesystem::path path_;
};

}  // namespace nibble::test
