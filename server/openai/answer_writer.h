#pragma once

#include <cstdint>
#include <memory>
#include <string>
#include <string_view>
#include <vector>

#include "server/generation/answer.h"
#include "server/openai/choice.h"
#include "server/openai/request.h"

namespace nibble::openai {

// One server-sent event. `data` has no line break.
std::string Event(std::string_view data);

// Writes the answer to a request: as events if it asked for a stream, else as one object.
class AnswerWriter {
 public:
  // The request and the model must outlive it.
  AnswerWriter(const Request& request, const ServedModel& model, std::string_view request_id);

  // Returns the delta's event, if it has one. `so_far` is the usage of the delta's generation.
  std::string Add(int prompt, const Delta& delta, const Usage& so_far);
  // After every choice's last delta: the whole answer, or the events that end a stream.
  std::string Finish();

  int64_t held_bytes() const { return held_bytes_; }

 private:
  // `usage` adds the counts so far.
  std::string Object(std::string_view choices, bool usage) const;

  const Request& request_;
  const std::string identity_;  // The members that every object starts with.
  std::vector<std::unique_ptr<Choice>> choices_;
  std::vector<bool> prompt_counted_;
  bool has_events_ = false;
  Usage usage_;
  int64_t held_bytes_ = 0;
};

}  // namespace nibble::openai
