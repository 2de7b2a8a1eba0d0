#pragma once

#include <cstdint>
#include <memory>
#include <string>

#include "server/generation/answer.h"
#include "server/openai/request.h"

namespace nibble::openai {

// A token's text. Names are also keys, so a part of a character is spelled out instead of replaced.
std::string TokenName(TokenId token, const ServedModel& model);

// Turns the deltas of one choice into an item of `choices`: after each for a stream, else after
// all.
class Choice {
 public:
  // The request and the model must outlive it. `index` counts over all of the request's prompts.
  static std::unique_ptr<Choice> Make(const Request& request, const ServedModel& model, int index);
  virtual ~Choice() = default;

  virtual void Add(const Delta& delta) = 0;
  // The JSON of what was added since the last call.
  virtual std::string Take() = 0;
  // About what Take would give.
  virtual int64_t bytes() const = 0;
};

}  // namespace nibble::openai
