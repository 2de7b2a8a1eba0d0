// What the parser of an answer is told, and what it gives.
#pragma once

#include <string>
#include <vector>

#include "server/parse/conversation.h"
#include "server/parse/dialect.h"
#include "server/parse/tools.h"
#include "server/text/marked_text.h"

namespace nibble {

struct AnswerForm {
  enum class Kind {
    kFree,   // The model writes what it likes, apart from the calls of held tools.
    kValue,  // A grammar writes either calls or a value, which is passed on as it is.
    kCalls,  // A grammar writes calls, and no text.
  };

  ChatDialect dialect;
  Kind kind = Kind::kFree;
  Tools tools;                 // Without any, nothing is a call.
  bool in_reasoning = false;   // The prompt has opened the reasoning.
  bool takes_unlisted = true;  // A call may name a tool that is not in `tools`.
  bool one_call = false;       // The answer is over after its first call.
  bool hides_markers = false;  // The markers of calls are dropped from the text.
  int gap_bytes = 0;           // Up to this many line breaks after reasoning precede a value.
  // In a dialect with headers, the prompt may end inside a body of text. If it ends inside any
  // body, the second says whether its header was written with special tokens.
  bool in_text = false;
  bool has_special_header = false;
  std::string (*new_call_id)() = [] { return std::string(); };

  // Whether all of an answer is text, and needs no parser.
  bool plain() const { return dialect.reasoning.open.empty() && tools.empty() && !hides_markers; }
};

// A piece of a call that is still being written. A call's first piece has its id, its name and at
// least the "{" of its arguments. The closing "}" comes only once the call is known to be sound, so
// the pieces of a call that breaks off never join to valid JSON.
struct ToolCallPiece {
  int index = 0;  // Counts the calls that the answer has begun.
  std::string id;
  std::string name;
  std::string arguments;
};

// Appends `piece`, or joins it to the last of `pieces` if that is of the same call.
void AddPiece(ToolCallPiece piece, std::vector<ToolCallPiece>& pieces);

struct AnswerParts {
  std::string text;
  std::vector<ByteRange> text_sources;  // Where the bytes of `text` stood in the parser's input.
  std::string reasoning;
  std::vector<ToolCall> tool_calls;        // Each is whole.
  std::vector<ToolCallPiece> call_pieces;  // The same calls, as they become certain.
};

}  // namespace nibble
