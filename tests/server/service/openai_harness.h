// The server of harness.h, as a caller of its OpenAI routes sees it.
#pragma once

#include <string>
#include <vector>

#include "base/json_file.h"
#include "tests/server/service/harness.h"
#include "tests/server/service/http_client.h"

namespace nibble::test {

inline constexpr char kCompletions[] = "/v1/completions";
inline constexpr char kChat[] = "/v1/chat/completions";

// `path` is keys and indexes, such as "choices.0.text".
JsonNode At(const JsonNode& node, const std::string& path);
// Its JSON, with sorted keys and no spaces.
std::string JsonAt(const JsonNode& node, const std::string& path);
std::string TextAt(const JsonNode& node, const std::string& path);

// The objects of a stream. Each must be an event of its own, and [DONE] must follow if `done`.
std::vector<JsonNode> ParseEvents(std::string body, bool done = true);

class OpenAiTest : public ServiceTest {
 protected:
  int port() const { return server_->http_address().port; }

  HttpReply Post(const std::string& path, const std::string& body) const;
  // `fields` are a request's members. These two expect status 200.
  JsonNode Whole(const std::string& path, const std::string& fields) const;
  std::vector<JsonNode> Events(const std::string& path, const std::string& fields) const;
};

}  // namespace nibble::test
