#include "server/jinja/marked_string.h"

#include <algorithm>
#include <cstring>

#include "server/jinja/limits.h"
#include "server/text/utf8.h"

namespace nibble::jinja {
namespace {

bool StartsCharacter(char byte) { return (byte & 0xC0) != 0x80; }

}  // namespace

void String::AppendBytes(std::string_view bytes) {
  if (bytes.size() > kMaxStringBytes - size()) {
    Throw(Error::kLimit, 0, "the text passes the limit of ", kMaxStringBytes, " bytes");
  }
  Budget::ChargeBulk(bytes.size());
  marked_.text += bytes;
}

void String::Mark(size_t begin, size_t end) {
  if (begin == end) return;
  Budget::Charge(1);
  std::vector<ByteRange>& marks = marked_.from_caller;
  if (!marks.empty() && marks.back().end == begin) {
    marks.back().end = end;
  } else {
    marks.push_back({begin, end});
  }
}

void String::Append(std::string_view bytes, bool from_caller) {
  AppendBytes(bytes);
  characters_ += CountCharacters(bytes);
  if (from_caller) Mark(size() - bytes.size(), size());
}

void String::Append(const String& other, size_t begin, size_t end) {
  end = std::min(end, other.size());
  if (begin >= end) return;
  const size_t start = size();
  const std::string_view bytes = other.view().substr(begin, end - begin);
  AppendBytes(bytes);
  characters_ += bytes.size() == other.size() ? other.characters_ : CountCharacters(bytes);

  const std::vector<ByteRange>& marks = other.marked_.from_caller;
  auto mark = std::partition_point(marks.begin(), marks.end(),
                                   [&](const ByteRange& range) { return range.end <= begin; });
  for (; mark != marks.end() && mark->begin < end; ++mark) {
    Mark(start + std::max(mark->begin, begin) - begin, start + std::min(mark->end, end) - begin);
  }
}

String String::Substring(size_t begin, size_t end) const {
  String part;
  part.Append(*this, begin, end);
  return part;
}

String String::Rewrite(Rewriter rewrite) const {
  constexpr size_t kBatchBytes = 4096;
  Budget::ChargeScan(size());
  String result;
  std::string batch;
  size_t at = 0;
  const auto rewrite_until = [&](size_t end, bool from_caller) {
    while (at < end) {
      const Utf8Character character = FirstCharacter(view().substr(at));
      rewrite(character.code_point, at, batch);
      at += character.bytes;
      if (at < end && batch.size() < kBatchBytes) continue;
      result.Append(batch, from_caller);
      batch.clear();
    }
  };
  for (const ByteRange& mark : marked_.from_caller) {
    rewrite_until(mark.begin, false);
    rewrite_until(mark.end, true);
  }
  rewrite_until(size(), false);
  return result;
}

size_t String::OffsetOf(size_t index) const {
  if (characters_ == size()) return index;
  const bool forward = index <= characters_ / 2;
  size_t at = forward ? 0 : size();
  const size_t distance = forward ? index : characters_ - index;
  Budget::ChargeBulk(4 * distance);
  for (size_t moved = 0; moved < distance; ++moved) {
    do {
      at = forward ? at + 1 : at - 1;
    } while (!StartsCharacter(marked_.text[at]));
  }
  return at;
}

size_t CountCharacters(std::string_view text) {
  return std::count_if(text.begin(), text.end(), StartsCharacter);
}

size_t Find(std::string_view text, std::string_view part, size_t from) {
  if (from > text.size() || part.size() > text.size() - from) return kNowhere;
  if (part.empty()) return from;
  const void* found = memmem(text.data() + from, text.size() - from, part.data(), part.size());
  const size_t at = found ? static_cast<const char*>(found) - text.data() : kNowhere;
  Budget::ChargeBulk(std::min(at, text.size()) - from + part.size());
  return at;
}

size_t FindLast(std::string_view text, std::string_view part) {
  if (part.size() > text.size()) return kNowhere;
  // Searches ever longer tails backwards, so that the cost follows the distance from the end.
  const std::string reversed_part(part.rbegin(), part.rend());
  for (size_t bytes = 2 * part.size() + 16;; bytes *= 2) {
    const std::string tail(text.rbegin(), text.rbegin() + std::min(bytes, text.size()));
    const size_t at = Find(tail, reversed_part);
    if (at != kNowhere) return text.size() - at - part.size();
    if (bytes >= text.size()) return kNowhere;
  }
}

std::string Shorten(std::string_view text, size_t bytes) {
  if (text.size() <= bytes) return std::string(text);
  return std::string(text.substr(0, ValidUtf8Bytes(text.substr(0, bytes)))) + "...";
}

}  // namespace nibble::jinja
