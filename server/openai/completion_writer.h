#pragma once

#include <cstdint>
#include <memory>
#include <string>
#include <string_view>
#include <vector>

#include "server/api/exchange.h"
#include "server/openai/choice.h"
#include "server/openai/request.h"

namespace nibble::openai {

// Writes the answers of /v1/chat/completions and /v1/completions.
class CompletionWriter final : public AnswerWriter {
 public:
  CompletionWriter(const Request& request, const ServedModel& model);

  std::string Add(int prompt, const Delta& delta, const Generation& from) override;
  std::string Finish() override;
  std::string Fail(const ApiError& error) override;
  int64_t held_bytes() const override { return held_bytes_; }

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
