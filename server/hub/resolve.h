#pragma once

#include <filesystem>
#include <functional>
#include <memory>
#include <string>
#include <string_view>

#include "absl/status/statusor.h"
#include "server/hub/scratch_folders.h"
#include "server/hub/settings.h"

namespace nibble {

struct ResolveOptions {
  // Fetch config.json or a GGUF file's header alone, which is all that --random-weights needs.
  bool config_only = false;
  // Fetch an adapter, even where there is a whole model beside it.
  bool adapter = false;
  // Fetch a drafter, which has no tokenizer or template of its own.
  bool drafter = false;
  // Fetch the model's MTP layer too, where that is a file which no index names.
  bool mtp = true;
  // Fetch what images need too: the processor's settings, or a GGUF model's mmproj file.
  bool images = true;
  // Unless it is empty, no weights and no tokenizer are downloaded. If the cache lacks the weights,
  // the result is this new folder or a GGUF file in it, and the weight files have only their
  // headers.
  std::filesystem::path headers_folder;
  // With `config_only`, a GGUF file that the cache lacks is a copy of its header that this keeps.
  std::shared_ptr<ScratchFolders> scratch = std::make_shared<ScratchFolders>();

  // Runs on the folder once the configuration and the tokenizer are in it, and before any weights
  // are downloaded, so that an unsupported model fails early. Its error is returned as it is. It
  // does not run for an adapter, or when there are no weights to download. For a GGUF model it gets
  // a temporary copy of the header.
  std::function<absl::Status(const std::filesystem::path& folder)> check_before_weights;

  HubSettings hub = HubSettings::FromEnvironment();
};

// Turns the value of --model, a path or a Hugging Face id with an optional :tag and @revision, into
// a folder or a GGUF file. An existing path wins over an id of the same spelling.
//
// Blocks while it downloads, and reports progress on standard error. It cannot be cancelled, but
// the process may exit at any moment: the cache stays sound, and the next run resumes.
//
// INVALID_ARGUMENT means that the model's own files are unfit. NOT_FOUND, PERMISSION_DENIED and
// UNAVAILABLE are for a model that is not there, one that is refused, and a Hub that is not
// reached.
absl::StatusOr<std::filesystem::path> ResolveModel(std::string_view model,
                                                   const ResolveOptions& options);

// The folder's own name, the GGUF file's stem, or the id without its revision. It uses no network,
// so that metrics can have their label before the download starts.
std::string DefaultModelName(std::string_view model);

}  // namespace nibble
