#pragma once

#include <cstddef>
#include <string>
#include <string_view>
#include <utility>

#include "absl/functional/function_ref.h"
#include "server/text/marked_text.h"

namespace nibble::jinja {

inline constexpr size_t kNowhere = std::string_view::npos;

// Valid UTF-8 that knows which of its bytes came from the caller. Whatever is cut from it or joined
// to it keeps its marks. Offsets are in bytes, and fall between characters.
class String {
 public:
  String() = default;
  explicit String(std::string_view bytes, bool from_caller = false) { Append(bytes, from_caller); }

  std::string_view view() const { return marked_.text; }
  size_t size() const { return marked_.text.size(); }
  size_t characters() const { return characters_; }

  void Append(std::string_view bytes, bool from_caller = false);
  void Append(const String& other, size_t begin = 0, size_t end = kNowhere);
  String Substring(size_t begin, size_t end = kNowhere) const;

  // Replaces each character with what `rewrite` appends, which takes that character's mark.
  using Rewriter = absl::FunctionRef<void(char32_t character, size_t offset, std::string& out)>;
  String Rewrite(Rewriter rewrite) const;

  // Where a character starts. `index` is at most characters().
  size_t OffsetOf(size_t index) const;

  MarkedText Release() && { return std::move(marked_); }

 private:
  void AppendBytes(std::string_view bytes);
  void Mark(size_t begin, size_t end);

  MarkedText marked_;
  size_t characters_ = 0;
};

size_t CountCharacters(std::string_view text);

// As string_view's find and rfind, but in linear time whatever the two texts are.
size_t Find(std::string_view text, std::string_view part, size_t from = 0);
size_t FindLast(std::string_view text, std::string_view part);

// For a message: at most `bytes` of the text, and "..." if there is more.
std::string Shorten(std::string_view text, size_t bytes = 60);

}  // namespace nibble::jinja
