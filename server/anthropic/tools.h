#pragma once

#include <map>
#include <string>
#include <vector>

#include "base/json_file.h"
#include "base/status.h"
#include "server/parse/conversation.h"

namespace nibble::anthropic {

// The tools of one request. A deferred one stays out of the list at the start of the prompt, and is
// described where a message refers to it. So loading a tool does not cost the prefix cache.
class ToolSet {
 public:
  // Leaves out the tools that only Anthropic's servers can run.
  static absl::StatusOr<ToolSet> Read(const JsonNode& list);

  // Gives the text that stands for a reference, whose `name` node names a tool. Only the first
  // reference to a deferred tool describes it.
  absl::StatusOr<std::string> Refer(const JsonNode& name);
  // The same for a tool that a message defines. ParseBody has made `definition` a string.
  absl::StatusOr<std::string> Define(const JsonNode& definition);

  void WriteTo(Conversation& chat) const;

 private:
  struct Entry {
    std::string json;
    bool deferred = false;
    bool described = false;
  };

  std::vector<Entry> entries_;
  std::map<std::string, size_t> by_name_;
};

}  // namespace nibble::anthropic
