// The input and the output of `nibble batch`: JSON Lines in OpenAI's batch format.
#pragma once

#include <memory>
#include <string>
#include <string_view>
#include <vector>

#include "base/status.h"

namespace nibble {

struct BatchRequest {
  std::string custom_id;
  std::string path;  // The line's "url", such as /v1/chat/completions.
  std::string body;
  // The "id" of its result. It is a digest of the three above, so a result that an earlier run left
  // can be matched with the very request that it answers.
  std::string id;
};

// Reads and checks every line. An error names the line and the field.
absl::StatusOr<std::vector<BatchRequest>> ReadBatchInput(const std::string& path);

// The output file, which is also the record of what has been done. Each result is appended as one
// line as soon as it is known, so the process may be killed at any moment.
class BatchOutput {
 public:
  // Creates and locks the file, and takes out of `requests` those that it already answers. It drops
  // a last line that was cut short. It refuses, and leaves alone, a file that holds anything else.
  static absl::StatusOr<std::unique_ptr<BatchOutput>> Open(const std::string& path,
                                                           std::vector<BatchRequest>& requests);
  ~BatchOutput();
  BatchOutput(const BatchOutput&) = delete;
  BatchOutput& operator=(const BatchOutput&) = delete;

  // Fails if `body` is not a JSON object, since the reply is then not the server's.
  absl::Status AddResponse(const BatchRequest& request, int status, std::string_view request_id,
                           std::string_view body);
  absl::Status AddError(const BatchRequest& request, std::string_view code,
                        std::string_view message);

  // These count the results of earlier runs too.
  size_t results() const { return results_; }
  size_t failures() const { return failures_; }

 private:
  BatchOutput(std::string path, int descriptor) : path_(std::move(path)), descriptor_(descriptor) {}

  absl::Status Resume(std::vector<BatchRequest>& requests);
  absl::Status Append(const std::string& line, bool failed);

  const std::string path_;
  const int descriptor_;
  size_t results_ = 0, failures_ = 0;
};

}  // namespace nibble
