// `nibble chat`: a conversation on the console.
#pragma once

#include <string>
#include <vector>

#include "absl/status/status.h"
#include "client/client.h"
#include "client/command/command.h"

namespace nibble {

class ChatSession {
 public:
  // `request` has the settings of every turn, and the messages that come before the first.
  // `images` holds the contents of files, which go with the first message that is answered.
  ChatSession(Client client, v1::GenerateRequest request, std::vector<std::string> images,
              CallOptions options, const Console& console);

  // Streams the answer to one message, and adds both to the conversation. A stop of `stop` ends the
  // answer where it is. On failure the conversation is as it was.
  absl::Status Ask(const std::string& message, std::stop_token stop = {});

  // Answers each line of the input; Ctrl-C stops an answer. At a terminal a failed turn is reported
  // and forgotten, and elsewhere it is the result.
  absl::Status Run();

 private:
  const Client client_;
  v1::GenerateRequest request_;
  std::vector<std::string> images_;
  const CallOptions options_;
  const Console& console_;
  const int opening_messages_;
};

}  // namespace nibble
