#pragma once

#include <optional>
#include <string>

#include "server/generation/answer.h"
#include "server/generation/request.h"
#include "server/generation/text_scores.h"
#include "server/parse/answer_parser.h"
#include "server/text/detokenizer.h"
#include "server/text/stop_strings.h"
#include "server/text/tokenizer.h"

namespace nibble {

// Turns one choice's tokens into text, reasoning and tool calls. Stop strings are looked for in the
// text alone. Not thread-safe.
class AnswerText {
 public:
  // The request is prepared. The tokenizer and `form` must outlive this.
  AnswerText(const Tokenizer& tokenizer, const ValidRequest& request, const AnswerForm& form);

  // What the token releases.
  ReleasedParts Push(const ScoredToken& token);
  // What was held back, when no more tokens come. `cut_off` if the model did not end the answer.
  ReleasedParts Finish(bool cut_off);

  bool stopped() const { return stop_strings_.stopped(); }
  std::string_view stop_string() const { return stop_strings_.match(); }
  int reasoning_tokens() const { return reasoning_tokens_; }
  bool has_calls() const { return parser_ && parser_->has_calls(); }
  // Whether the answer must end here: at a stop string, or after the one call that it may have.
  bool over() const { return stopped() || (parser_ && parser_->over()); }

 private:
  void Parse(const std::string& text, AnswerParts& parts);
  // Passes the parts' text through the stop strings, and with `flush` holds none of it back.
  void Release(ReleasedParts& parts, bool flush);

  const Tokenizer& tokenizer_;
  const bool streams_calls_;
  Detokenizer detokenizer_;
  std::optional<AnswerParser> parser_;
  StopStrings stop_strings_;
  std::optional<TextScores> scores_;
  int reasoning_tokens_ = 0;
};

}  // namespace nibble
