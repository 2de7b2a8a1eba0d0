#pragma once

#include <cstddef>
#include <deque>
#include <memory>
#include <optional>
#include <string>
#include <string_view>
#include <vector>

#include "server/parse/answer_form.h"
#include "server/parse/call_reader.h"
#include "server/parse/call_writer.h"
#include "server/parse/scanner.h"

namespace nibble {

// Sorts a streamed answer into reasoning, text and tool calls. The white space around reasoning and
// calls is dropped. A call that cannot be read is text, markers and all. Calls within the reasoning
// count only if the model ends the answer with them, and never closed the reasoning.
//
// It takes linear time, and how the answer is split changes nothing. Given whole characters it
// gives whole characters. Not thread-safe.
class AnswerParser {
 public:
  // `form` must outlive the parser.
  explicit AnswerParser(const AnswerForm& form);
  AnswerParser(const AnswerParser&) = delete;

  // Each appends to `out` what is now certain.
  void Push(std::string_view text, AnswerParts& out);
  // For the spelling of a special token, which counts only as a marker or within a call.
  void PushControl(std::string_view spelling, AnswerParts& out);
  // `cut_off` says that a limit ended the answer, and not the model.
  void Finish(AnswerParts& out, bool cut_off = false);

  bool in_reasoning() const { return state_ == State::kLabel || state_ == State::kReasoning; }
  bool has_calls() const { return calls_.whole_calls() > 0; }
  // Whether the answer has had the one call that it may have. Further input is ignored.
  bool over() const { return form_.one_call && has_calls(); }

 private:
  enum class State { kStart, kHeader, kLabel, kReasoning, kText, kOpenedCall, kCall };

  // Takes steps, by the rules in scanner.h, until the input is used up.
  void Run(AnswerParts& out);
  void AtStart(Scanner& in);
  void AtHeader(Scanner& in);
  void AtLabel(Scanner& in);
  void InReasoning(Scanner& in, AnswerParts& out);
  void InText(Scanner& in, AnswerParts& out);
  void InCall(Scanner& in, AnswerParts& out);

  // A scanner at the present position. For a call, a special token that ends its message is the end
  // of the text.
  Scanner Resume(bool& starved) const;
  bool in_call() const { return state_ == State::kOpenedCall || state_ == State::kCall; }
  // Goes on to the next header if a message ends here. Also true if it is starved.
  bool TryEndMessage(Scanner& in);
  void EndThought();
  bool TryOpenCall(Scanner& in);
  bool SkipOpeningMarker(Scanner& in) const;
  // Skips a special token that is no marker here.
  bool SkipControl(Scanner& in);
  bool IsControlAt(size_t position);
  void WriteText(ByteRange range, AnswerParts& out);
  void WriteReasoning(std::string_view text, AnswerParts& out);
  // Hands on the draft, up to `end`, as reasoning.
  void ReleaseDraft(size_t end, AnswerParts& out);
  bool DraftIsOnlyCalls() const;

  const AnswerForm& form_;
  const ChatDialect& dialect_;
  const bool is_value_;

  std::string input_;
  std::deque<ByteRange> controls_;  // The special tokens in `input_` that are not yet passed.
  size_t position_ = 0;
  Scanner::Ending ending_ = Scanner::Ending::kNotYet;
  State state_;
  bool spelled_markers_are_text_;  // Only a special token ends the present message.

  bool has_reasoning_ = false;
  bool thought_has_begun_ = false;  // The present block of reasoning has more than white space.
  std::string reasoning_spaces_;    // Held until it is known what follows them.
  std::optional<size_t> draft_;     // Where the reasoning's first call marker stands.

  bool has_text_ = false;
  bool drops_spaces_ = false;      // White space would be the first of the text.
  int gap_left_ = 0;               // The line breaks that may still precede a value.
  std::vector<ByteRange> spaces_;  // Held until it is known what follows them.

  CallWriter calls_;
  std::unique_ptr<CallReader> reader_;
  size_t call_start_ = 0;        // Of what becomes text if the call cannot be read.
  bool follows_call_ = false;    // No text has come since the last call.
  bool in_broken_call_ = false;  // An unreadable call has not reached its closing marker.
};

}  // namespace nibble
