#pragma once

#include <optional>

#include "server/generation/request.h"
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
  AnswerParts Push(TokenId token);
  // What was held back, when no more tokens come. `cut_off` if the model did not end the answer.
  AnswerParts Finish(bool cut_off);

  bool stopped() const { return stop_strings_.stopped(); }
  bool has_calls() const { return has_calls_; }
  // Whether the answer must end here: at a stop string, or after the one call that it may have.
  bool over() const { return stopped() || (has_calls_ && one_call_); }

 private:
  void Release(AnswerParts& parts);

  const Tokenizer& tokenizer_;
  const bool one_call_;
  Detokenizer detokenizer_;
  std::optional<AnswerParser> parser_;
  StopStrings stop_strings_;
  bool has_calls_ = false;
};

}  // namespace nibble
