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

  // One request. Without `retry`, no second one follows a failure.
  absl::StatusOr<Listing> List(bool retry);

  absl::StatusOr<RemoteFile> Describe(const std::string& commit, const std::string& name);

  // The first `count` bytes of a file that has at least so many, unchecked.
  absl::StatusOr<std::string> ReadStart(const std::string& commit, const std::string& name,
                                        int64_t count);

  // Appends what the blob lacks.
  absl::Status Download(const std::string& commit, PartialBlob& blob);

 private:
  // Turns a refusal into an error that says what to do.
  absl::StatusOr<HttpReply> Send(const HttpRequest& request);
  absl::Status Refusal(const HttpReply& reply) const;
  std::string TokenAdvice() const;

  // `progress` is a count that grows as attempts achieve something; those are not held against it.
  absl::Status Retry(
      absl::FunctionRef<absl::Status()> attempt,
      absl::FunctionRef<int64_t()> progress = [] { return 0; });

  absl::Status DownloadOnce(const std::string& url, PartialBlob& blob);
  std::string FileUrl(const std::string& commit, const std::string& name) const;

  HubSettings settings_;
  ModelId id_;
  HttpClient http_;
  bool listed_ = false;         // So the model exists, and a refusal is about one of its files.
  bool token_refused_ = false;  // A 401 answered the token, which is no longer sent.
  std::chrono::seconds retry_after_{0};  // As the last reply asked.
};

}  // namespace nibble
