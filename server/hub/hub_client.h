#pragma once

#include <chrono>
#include <cstdint>
#include <string>
#include <vector>

#include "absl/functional/function_ref.h"
#include "server/hub/http_client.h"
#include "server/hub/names.h"
#include "server/hub/partial_blob.h"
#include "server/hub/settings.h"

namespace nibble {

struct Listing {
  std::string commit;
  std::vector<std::string> files;
};

// Asks the Hub about one model. Everything that it returns has passed the checks of names.h.
// Failures that may pass (the network, 429 and 5xx) are retried, and then UNAVAILABLE.
class HubClient {
 public:
  HubClient(HubSettings settings, ModelId id);

  // Gets the revision's commit and the names of its files. Without `retry`, a failure is not tried
  // again.
  absl::StatusOr<Listing> List(bool retry);

  absl::StatusOr<RemoteFile> Describe(const std::string& commit, const std::string& name);

  // Returns `count` bytes, from `first` on, of a file that has them all. They are not checked.
  absl::StatusOr<std::string> ReadRange(const std::string& commit, const std::string& name,
                                        int64_t first, int64_t count);

  // Downloads the rest of the file into `blob`.
  absl::Status Download(const std::string& commit, PartialBlob& blob);

 private:
  // Turns a refusal into an error that says what to do.
  absl::StatusOr<HttpReply> Send(const HttpRequest& request);
  absl::Status Refusal(const HttpReply& reply) const;
  std::string TokenAdvice() const;

  // Repeats `attempt` while it is UNAVAILABLE, with exponential backoff. The count of failures
  // starts again whenever `progress` grows.
  absl::Status Retry(
      absl::FunctionRef<absl::Status()> attempt,
      absl::FunctionRef<int64_t()> progress = [] { return 0; });

  absl::Status DownloadOnce(const std::string& url, PartialBlob& blob);
  std::string FileUrl(const std::string& commit, const std::string& name) const;

  HubSettings settings_;
  ModelId id_;
  HttpClient http_;
  // Once List has succeeded, a refusal is about a file and not the model.
  bool listed_ = false;
  bool token_refused_ = false;           // A 401 answered the token, which is no longer sent.
  std::chrono::seconds retry_after_{0};  // The wait that the last reply asked for.
};

}  // namespace nibble
