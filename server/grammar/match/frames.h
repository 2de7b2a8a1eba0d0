// The matcher's state is a set of threads, one for each way to read the answer so far. A thread is
// a frame, which reads the innermost unfinished part, and the call that the part returns to. Calls
// are shared and immutable, so that a state is cheap to copy, and so that alternatives which wait
// for the same value read it once: this is a graph-structured stack.
//
// Every thread can be finished. A byte is therefore allowed exactly if some thread survives it.
#pragma once

#include <cstdint>
#include <memory>
#include <string>
#include <string_view>
#include <utility>
#include <variant>
#include <vector>

#include "server/grammar/match/members.h"
#include "server/grammar/schema/rules.h"
#include "server/grammar/text/spelling.h"

namespace nibble::grammar {

class Stepper;
struct Call;
using CallPtr = std::shared_ptr<const Call>;

enum class Syntax : uint8_t {
  kJson,
  kGemma,
  kXml,   // A parameter that is not a string: JSON, or True, False or None.
  kAtem,  // Only a whole list of parameters has this. Their values have kXml.
};

// Two frames of one kind with the same call and the same identity allow the same endings.
using Identity = std::pair<const void*, uint64_t>;

// The white space between two parts of a container: a space, and then one indented line break.
class Gap {
 public:
  // Takes the byte if it can go on with the gap.
  bool Extend(uint8_t byte, int depth);
  bool is_indent() const { return state_ >= kLineFeed; }

 private:
  enum : uint8_t { kNone, kSpace, kReturn, kLineFeed };
  uint8_t state_ = kNone;  // Values above kLineFeed count the indentation.
};

// Each frame's Step gives the stepper the threads that follow from a byte. A frame that waits in a
// call has a Resume, which does the same once the call has returned. The value that Resume gets is
// null unless the call records it.

// The answer may end here.
struct EndFrame {
  void Step(uint8_t, const CallPtr&, Stepper&) const {}
  Identity identity() const { return {}; }
};

// Reads a fixed text: a grammar's literal, or one of JSON's three constants.
struct LiteralFrame {
  void Step(uint8_t byte, const CallPtr& call, Stepper& stepper) const;
  Identity identity() const { return {rest.data(), 0}; }

  std::string_view rest;
  bool is_marker = true;
  Json::Kind constant = Json::kNull;
};

// Reads a string, a key, or a part of a grammar that is plain text.
struct TextFrame {
  static TextFrame Start(const TextSet& set, Spelling spelling, SortedTexts excluded = nullptr);

  void Step(uint8_t byte, const CallPtr& call, Stepper& stepper) const;
  // Reads a byte of the text itself, and updates this frame.
  Progress Read(uint8_t byte, bool records);
  // Goes on as if the closing tag that this frame's next byte completes were part of the text.
  void KeepClosingTagAsText(const CallPtr& call, Stepper& stepper) const;
  Identity identity() const { return {set, cursor.Fingerprint() ^ uint64_t{opener} << 20}; }

  const TextSet* set;
  Spelling spelling;
  uint8_t opener = 0;         // This many bytes of kGemmaQuote have yet to open the text.
  bool on_own_lines = false;  // A line break came before this XML string.
  TextCursor cursor = {};
  SortedTexts excluded_list = {};
  Excluded excluded = {};
  std::string text = {};  // It stays empty unless the call records it.
};

struct NumberFrame {
  void Step(uint8_t byte, const CallPtr& call, Stepper& stepper) const;
  Identity identity() const { return {rule, 0}; }

  const NumberRule* rule;
  std::shared_ptr<const std::vector<Decimal>> excluded = {};  // It is sorted, or null.
  std::string text = {};
};

struct ArrayFrame {
  enum Phase : uint8_t { kOpened, kBeforeItem, kAfterItem };

  // Starts a thread after the opening bracket, unless every array of the rule is a rival.
  static void Open(const ArrayRule& rule, const CallPtr& call, Stepper& stepper);

  void Step(uint8_t byte, const CallPtr& call, Stepper& stepper) const;
  void Resume(const JsonPtr& item, const CallPtr& call, Stepper& stepper) const;
  Identity identity() const { return {rule, wanted}; }

  const ArrayRule* rule;
  Phase phase = kOpened;
  Gap gap = {};
  int size = 0, wanted = 0;
  Values items = {}, rivals = {};
};

// Reads an object in JSON's or Gemma's syntax.
struct ObjectFrame {
  enum Phase : uint8_t {
    kOpened,
    kBeforeKey,
    kInKey,
    kInBareKey,
    kAfterKey,
    kBeforeValue,
    kAfterValue
  };

  static void Open(const ObjectRule& rule, const CallPtr& call, Stepper& stepper);

  void Step(uint8_t byte, const CallPtr& call, Stepper& stepper) const;
  void Resume(const JsonPtr& value, const CallPtr& call, Stepper& stepper) const;
  Identity identity() const { return {&members.rule(), phase}; }

  Members members;
  Phase phase;
  Gap gap = {};
  const KeyRule* keys = nullptr;  // This is the rule of the key that is being read.
};

// Reads an object as a list of parameters' elements. Its call's syntax says which tags they have.
struct XmlFrame {
  enum Phase : uint8_t { kGap, kOpener, kInKey, kBeforeValue, kInString, kInValue, kCloser };

  static void Open(const ObjectRule& rule, const CallPtr& call, Stepper& stepper);

  void Step(uint8_t byte, const CallPtr& call, Stepper& stepper) const;
  void Resume(const JsonPtr& value, const CallPtr& call, Stepper& stepper) const;
  // Goes on after a string that lacks its closing tag. Only a listed key may follow such a string.
  void ResumeUnclosed(const CallPtr& call, Stepper& stepper) const;
  Identity identity() const { return {&members.rule(), after_unclosed << 16 | phase << 8 | count}; }

  Members members;
  Phase phase;
  uint8_t count = 0;  // This counts the bytes read in this phase.
  const KeyRule* keys = nullptr;
  bool after_unclosed = false;
};

// Waits for a grammar's Value.
struct ValueFrame {
  void Step(uint8_t byte, const CallPtr& call, Stepper& stepper) const;
  void Resume(const JsonPtr& value, const CallPtr& call, Stepper& stepper) const;
  Identity identity() const { return {rule, 0}; }

  const ValueRule* rule;
  Syntax syntax;
};

struct Thread {
  std::variant<EndFrame, LiteralFrame, TextFrame, NumberFrame, ArrayFrame, ObjectFrame, XmlFrame,
               ValueFrame>
      frame;
  CallPtr call;
};

using Threads = std::vector<Thread>;

// One value or key that is being read, or one part of a Program.
struct Call {
  Threads waiting = {};
  int part = -1;  // If this is a part's number, the parts after it start when the call returns.
  Syntax syntax = Syntax::kJson;
  int depth = 0;
  bool records = false;    // Whether the waiting threads need the value.
  bool contested = false;  // Whether a container around the value has rivals.
  Values rivals = {};
};

}  // namespace nibble::grammar
