// The readers of each notation of tool calls. They mend a slip of punctuation where the text has
// one reading, and give up where it has several.
#pragma once

#include <memory>

#include "server/parse/call_writer.h"
#include "server/parse/scanner.h"

namespace nibble {

// Reads the calls that follow one opening marker into a CallWriter, which must outlive it.
class CallReader {
 public:
  virtual ~CallReader() = default;

  // Takes one step, by the rules in scanner.h. It is done before the closing marker.
  virtual Progress Step(Scanner& in) = 0;
};

// {"name": "f", "arguments": {"x": 1}}, or a list of these.
std::unique_ptr<CallReader> NewJsonReader(CallWriter& writer);
// <function=f><parameter=x>1</parameter></function>
std::unique_ptr<CallReader> NewXmlReader(CallWriter& writer);
// <atem:function_calls><atem:invoke name="f"><atem:parameter name="x">1</atem:parameter>..., the
// body of a message whose header has given the writer the recipient as a name.
std::unique_ptr<CallReader> NewAtemReader(CallWriter& writer);
// f[ARGS]{"x": 1}
std::unique_ptr<CallReader> NewMistralReader(CallWriter& writer);
// call:f{x:1,y:<|"|>text<|"|>}
std::unique_ptr<CallReader> NewGemmaReader(CallWriter& writer);
// {"x": 1}, the body of a message whose header has given the writer the name.
std::unique_ptr<CallReader> NewHarmonyReader(CallWriter& writer);

// Whether the closing marker comes next, and after it the end of the answer or another call. That
// tells the marker from a mention of it inside a value.
inline bool SeesLastMarker(Scanner in, const ChatDialect& dialect) {
  if (!in.Skip(dialect.close)) return false;
  in.SkipSpace();
  return in.AtModelsEnd() || in.Sees(dialect.open);
}

// Skips closing brackets and white space.
inline void SkipClosers(Scanner& in) {
  in.TakeWhile([](char c) { return Scanner::IsSpace(c) || c == '}' || c == ']' || c == ')'; });
}

// Whether nothing but closing brackets is left of the call.
inline bool SeesOnlyClosers(Scanner in, const ChatDialect& dialect) {
  SkipClosers(in);
  return in.AtModelsEnd() || in.Sees(dialect.close) || in.Sees(dialect.open);
}

}  // namespace nibble
