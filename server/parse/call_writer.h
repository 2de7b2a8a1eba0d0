#pragma once

#include <cstddef>
#include <string>
#include <string_view>

#include "server/parse/answer_form.h"

namespace nibble {

// Collects the calls that readers find in one answer, decides which names count, and hands the
// calls on both whole and in pieces.
class CallWriter {
 public:
  // `form` must outlive the writer.
  explicit CallWriter(const AnswerForm& form) : form_(form) {}

  const AnswerForm& form() const { return form_; }
  const ChatDialect& dialect() const { return form_.dialect; }
  int whole_calls() const { return whole_calls_; }

  // For the answer's parser.

  // Drops what is left of an unreadable call, and begins a new one.
  void Open(bool marked);
  // Appends to `out` what has become certain since the last flush.
  void Flush(AnswerParts& out);

  // For readers.

  // Whether the dialect's opening marker came before the call.
  bool marked() const { return marked_; }
  // Returns false if no call may have this name. `seen_by_grammar` says whether the call began in a
  // way that the grammar of strict calls reacts to. A held tool's call counts only if it did.
  [[nodiscard]] bool SetName(std::string_view name, bool seen_by_grammar);
  const std::string& name() const { return call_.name; }
  bool has_name() const { return !call_.name.empty(); }
  // The named tool. One that is not listed, or not named yet, has no keys.
  const Tool& tool() const;
  bool is_listed() const { return tool_ != nullptr; }

  // The JSON so far, from its "{" on. Readers only append to it, and leave the last "}" to End.
  std::string& arguments() { return call_.arguments; }
  // Appends a key, after a comma if it is not the first.
  void AddKey(std::string_view key);
  // Says that the text is meant as a call, so that its pieces may be sent.
  void Announce();
  // Completes the call, and begins the next one under the same marker.
  void End();

 private:
  void AddNewPiece();

  const AnswerForm& form_;
  bool marked_ = false;
  ToolCall call_;
  const Tool* tool_ = nullptr;
  bool announced_ = false;
  size_t sent_bytes_ = 0;  // Of the arguments.
  int announced_calls_ = 0;
  int whole_calls_ = 0;
  AnswerParts unflushed_;
};

}  // namespace nibble
