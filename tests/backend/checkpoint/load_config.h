#pragma once

#include <string>

#include "backend/checkpoint/folder_checkpoint.h"
#include "backend/model/model_spec.h"
#include "tests/support/files.h"

namespace nibble::test {

// `keys` are more members of the config, each after a comma.
inline absl::StatusOr<ModelSpec> Load(const std::string& type, const std::string& keys = "") {
  const TempFolder folder;
  WriteFile(folder.path() / "config.json", R"({"model_type": ")" + type + '"' + keys + "}");
  return LoadModelSpec(FolderCheckpoint(folder.path()));
}

}  // namespace nibble::test
