#pragma once

#include <cstddef>
#include <string_view>

namespace nibble {

// What one step of a reader found.
enum class Progress { kGoesOn, kDone, kUnreadable };

// A position in an answer that is still being generated. A copy looks ahead without moving the
// original.
//
// A question that the text so far cannot answer marks the scanner and its copies as starved.
// Readers work in short steps, and a step that is starved must change no state: its result is
// ignored, and it runs again from the same position when more text has come. So what a reader
// makes of an answer does not depend on how the answer is split into tokens.
class Scanner {
 public:
  enum class Ending {
    kNotYet,   // More text may come.
    kByModel,  // The model ended the answer.
    kCutOff,   // A limit ended the answer.
  };

  // The most that one question reads. It bounds the cost of repeating a starved step.
  static constexpr size_t kMaxLookahead = 256;

  Scanner(std::string_view text, size_t position, Ending ending, bool& starved)
      : text_(text), position_(position), ending_(ending), starved_(&starved) {}

  static bool IsSpace(char byte) {
    return byte == ' ' || byte == '\n' || byte == '\t' || byte == '\r';
  }

  size_t position() const { return position_; }
  bool starved() const { return *starved_; }
  std::string_view passed() const { return text_.substr(0, position_); }

  bool AtEnd() const {
    if (position_ < text_.size()) return false;
    Starve();
    return true;
  }
  bool AtModelsEnd() const { return AtEnd() && ending_ == Ending::kByModel; }

  // The next byte, or NUL at the end.
  char Peek() const { return AtEnd() ? '\0' : text_[position_]; }
  bool SeesOneOf(std::string_view bytes) const { return bytes.find(Peek()) != bytes.npos; }

  // Whether `word` comes next. An empty word never does, so a marker that a dialect lacks is never
  // found.
  bool Sees(std::string_view word) const {
    const std::string_view next = text_.substr(position_, word.size());
    if (word.empty() || !word.starts_with(next)) return false;
    if (next.size() < word.size()) Starve();
    return next.size() == word.size();
  }

  bool Skip(std::string_view word) {
    if (!Sees(word)) return false;
    position_ += word.size();
    return true;
  }

  // Takes one byte, or none at the end.
  std::string_view Take() { return AtEnd() ? "" : text_.substr(position_++, 1); }

  template <class Predicate>
  std::string_view TakeWhile(Predicate accepts) {
    const size_t start = position_;
    while (position_ - start < kMaxLookahead && !AtEnd() && accepts(text_[position_])) ++position_;
    return text_.substr(start, position_ - start);
  }
  std::string_view TakeUntilOneOf(std::string_view bytes) {
    return TakeWhile([bytes](char byte) { return bytes.find(byte) == bytes.npos; });
  }
  std::string_view SkipSpace() { return TakeWhile(IsSpace); }

 private:
  void Starve() const { *starved_ |= ending_ == Ending::kNotYet; }

  std::string_view text_;
  size_t position_;
  Ending ending_;
  bool* starved_;
};

}  // namespace nibble
