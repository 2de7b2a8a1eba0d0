#include "tests/support/files.h"

#include <cstdlib>
#include <fstream>
#include <iterator>

#include "base/check.h"

namespace nibble::test {

std::filesystem::path DataPath(std::string_view relative) {
  return std::filesystem::absolute("tests/data") / relative;
}

std::string ReadFile(const std::filesystem::path& path) {
  std::ifstream file(path, std::ios::binary);
  NIBBLE_CHECK(file.is_open());
  return {std::istreambuf_iterator<char>(file), {}};
}

void WriteFile(const std::filesystem::path& path, std::string_view content) {
  std::filesystem::create_directories(path.parent_path());
  std::ofstream file(path, std::ios::binary);
  file << content;
  NIBBLE_CHECK(file.flush().good());
}

TempFolder::TempFolder() {
  std::string pattern = std::filesystem::temp_directory_path() / "nibble-test-XXXXXX";
  NIBBLE_CHECK(mkdtemp(pattern.data()) != nullptr);
  path_ = pattern;
}

TempFolder::~TempFolder() {
  std::error_code ignored;
  std::filesystem::remove_all(path_, ignored);
}

}  // namespace nibble::test
