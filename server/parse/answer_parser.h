#pragma once

#include <cstddef>
#include <string>
#include <string_view>
#include <vector>

#include "server/parse/json_text.h"
#include "server/parse/syntax.h"
#include "server/parse/tools.h"
#include "server/template/conversation.h"

namespace nibble {

struct AnswerParts {
  std::string text;
  std::string reasoning;
  std::vector<ToolCall> tool_calls;
};

// What to look for in an answer.
struct AnswerForm {
  AnswerSyntax syntax;
  Tools tools;                // Without any, nothing is a call.
  bool in_reasoning = false;  // The prompt has opened it.
  bool exact = false;         // A grammar made the text, which is passed on as it is.

  // Whether all of an answer is text, and needs no parser.
  bool plain() const { return syntax.reasoning.open.empty() && tools.empty(); }
};

// Sorts a streamed answer into reasoning, which can only come first, text and tool calls. The white
// space around reasoning and calls is dropped. A call that cannot be read is text, markers and all.
// Calls within the reasoning count only if the model ends the answer with them, and never closed
// it.
//
// It goes byte by byte, so it takes linear time, and how the answer is split changes nothing. Given
// whole characters it gives whole characters. Not thread-safe.
class AnswerParser {
 public:
  // `form` must outlive the parser.
  explicit AnswerParser(const AnswerForm& form);

  // Each appends to `out` what is now certain.
  void Push(std::string_view text, AnswerParts& out);
  // For the spelling of a special token, which counts only as a marker or within a call.
  void PushControl(std::string_view spelling, AnswerParts& out);
  // `cut_off` if a limit ended the answer, and not the model.
  void Finish(AnswerParts& out, bool cut_off = false);

 private:
  enum class State { kStart, kLabel, kReasoning, kText, kCall };

  // The marker that would end the present state.
  std::string_view Marker() const;
  void PushByte(char byte, AnswerParts& out);
  bool MayDrop(char space) const;
  void PushToCall(char byte, AnswerParts& out);
  void PassMarker(AnswerParts& out);
  // Hands on the bytes that looked like the start of a marker.
  void GiveUpMarker(AnswerParts& out);
  void StartCall(std::string_view marker);
  // Gives the whole calls of an array that was cut short, and the rest as text.
  bool EndUnfinishedArray(AnswerParts& out);
  void AddCalls(std::vector<ToolCall> calls, AnswerParts& out);
  void EndCall(size_t close_bytes, AnswerParts& out);
  void Write(std::string_view text, AnswerParts& out);
  void WriteReasoning(std::string_view text, AnswerParts& out);
  // Hands on the draft as reasoning.
  void ReleaseDraft(AnswerParts& out);
  // The same, unless it is nothing but calls.
  void FinishDraft(AnswerParts& out);

  const AnswerForm& form_;
  const CallSyntax calls_;  // Nothing if there are no tools.
  State state_;
  size_t matched_ = 0;  // Bytes of Marker().
  std::string spaces_;  // Held until it is known what follows them.
  bool drops_spaces_;   // They would be the first of the reasoning or the text.
  bool has_text_ = false;
  bool has_calls_ = false;

  std::string call_;  // With its markers.
  size_t body_start_ = 0;
  char body_first_ = 0;   // The first byte of the body that is no white space.
  size_t items_end_ = 0;  // After the last whole item, if the body is an array.
  JsonNesting nesting_;
  bool in_xml_value_ = false;

  std::string draft_;      // The reasoning from a call's marker on, or the start of that marker.
  std::string draft_gap_;  // The white space before it.
};

}  // namespace nibble
