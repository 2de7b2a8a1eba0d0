// What an HTTP API supplies for a generation: its request in the neutral form, and a writer of its
// answer.
#pragma once

#include <cstdint>
#include <functional>
#include <memory>
#include <string>
#include <string_view>
#include <utility>
#include <vector>

#include "base/status.h"
#include "server/api/errors.h"
#include "server/generation/answer.h"
#include "server/generation/generation.h"
#include "server/generation/request.h"

namespace nibble {

// A body whose types have been checked. Its ranges are left to the generator.
struct ApiRequest {
  struct Prompt {
    std::string text;
    std::vector<TokenId> token_ids;
    int64_t wire_bytes = 0;  // Its part of the body, with the settings that it gets a copy of.
  };

  // The name by which the caller asked for `served`.
  const std::string& ModelName(const ServedModel& served) const {
    return settings.model.empty() ? served.names.front() : settings.model;
  }

  GenerationRequest settings;   // All but the prompt.
  std::vector<Prompt> prompts;  // One generation for each. A chat has one, without text or ids.
  bool echo = false;
  bool stream = false;
};

// One server-sent event, without a name or with one. `data` has no line break.
inline std::string SseEvent(std::string_view data) {
  return absl::StrCat("data: ", Text(data), "\n\n");
}
inline std::string SseEvent(std::string_view name, std::string_view data) {
  return absl::StrCat("event: ", Text(name), "\ndata: ", Text(data), "\n\n");
}

// Writes the answer to a request: as events if it asked for a stream, else as one object.
class AnswerWriter {
 public:
  virtual ~AnswerWriter() = default;

  // Returns the delta's events, if it has any. `from` is the delta's generation.
  virtual std::string Add(int prompt, const Delta& delta, const Generation& from) = 0;
  // After every choice's last delta: the whole answer, or the events that end a stream.
  virtual std::string Finish() = 0;
  // The events that end a stream whose headers have been sent.
  virtual std::string Fail(const ApiError& error) = 0;

  // About how much of the answer it keeps for Finish.
  virtual int64_t held_bytes() const = 0;
};

struct Exchange {
  // `Writer` is made from the request, which outlives it, and from what Generation::model gives
  // before the first delta.
  template <class Writer, class Request>
  static absl::StatusOr<Exchange> Of(absl::StatusOr<Request> parsed) {
    RETURN_IF_ERROR(parsed.status());
    const auto request = std::make_shared<Request>(*std::move(parsed));
    return Exchange{request, [request](const ServedModel& model) {
                      return std::make_unique<Writer>(*request, model);
                    }};
  }

  std::shared_ptr<ApiRequest> request;
  // Runs once the request has been accepted, and has its id. Its conversation is gone by then.
  std::function<std::unique_ptr<AnswerWriter>(const ServedModel&)> new_writer;
};

}  // namespace nibble
