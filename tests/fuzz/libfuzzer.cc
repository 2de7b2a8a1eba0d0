// fuzz --target=NAME [libFuzzer's options] CORPUS_FOLDER, into which it first writes the seeds.
#include <google/protobuf/stubs/logging.h>

#include <cstdint>

#include "base/check.h"
#include "tests/fuzz/targets.h"
#include "tests/support/files.h"

namespace {
const nibble::fuzz::Target* chosen = nullptr;
}

// NOLINTNEXTLINE(readability-non-const-parameter): libFuzzer's signature.
extern "C" int LLVMFuzzerInitialize(int* count, char*** arguments) {
  google::protobuf::SetLogHandler(nullptr);
  for (const nibble::fuzz::Target* target : nibble::fuzz::kTargets) {
    if (*count > 2 && (*arguments)[1] == std::string("--target=") + target->name) chosen = target;
  }
  NIBBLE_CHECK(chosen != nullptr);
  const std::filesystem::path corpus = (*arguments)[*count - 1];
  if (!std::filesystem::is_directory(corpus)) return 0;
  int number = 0;
  for (const std::string& seed : chosen->seeds()) {
    nibble::test::WriteFile(corpus / ("seed-" + std::to_string(number++)), seed);
  }
  return 0;
}

extern "C" int LLVMFuzzerTestOneInput(const uint8_t* data, size_t size) {
  chosen->run({reinterpret_cast<const char*>(data), size});
  return 0;
}
