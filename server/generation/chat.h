// The part of preparing a request that concerns conversations, tools and formats.
#pragma once

#include <optional>
#include <string>

#include "base/status.h"
#include "server/grammar/output_format.h"
#include "server/parse/answer_parser.h"
#include "server/template/conversation.h"

namespace nibble {

struct ToolChoice {
  enum class Mode {
    kAuto,      // The model decides.
    kNone,      // The template sees the tools, but the answer is not searched for calls.
    kRequired,  // The answer is calls, of any of the tools.
    kNamed,     // The answer is one call, of the tool `name`.
  };

  Mode mode = Mode::kAuto;
  std::string name;
};

// What the caller wants of an answer.
struct AnswerDemands {
  ToolChoice tool_choice;
  bool parallel_tool_calls = true;
  std::optional<OutputFormat> format;
};

// How to get it: what to compile, and what to parse.
struct AnswerPlan {
  std::optional<OutputFormat> format;
  Preamble preamble;
  std::optional<ToolCallFormat>
      escaped;  // The calls that may stand in place of the format's value.
  AnswerForm form;
};

// `prompt` is what the template made of the conversation.
absl::StatusOr<AnswerPlan> PlanAnswer(AnswerDemands demands, const Conversation& conversation,
                                      std::string_view template_source, std::string_view prompt);

}  // namespace nibble
