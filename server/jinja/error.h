// Inside this folder a fault is an exception, since nearly every operation can have one. The public
// functions turn it into a Status.
#pragma once

#include <concepts>
#include <string>
#include <string_view>
#include <utility>

namespace nibble::jinja {

struct Error {
  enum Cause { kFault, kRefusal, kLimit };

  std::string message;
  Cause cause = kFault;
  int line = 0;  // Of a syntax error. The interpreter knows its own.
};

inline void AppendPiece(std::string& message, std::string_view text) { message += text; }
void AppendPiece(std::string& message, std::integral auto number) {
  message += std::to_string(number);
}

template <class... Pieces>
[[noreturn, gnu::cold]] void Throw(Error::Cause cause, int line, const Pieces&... pieces) {
  std::string message;
  (AppendPiece(message, pieces), ...);
  throw Error{std::move(message), cause, line};
}

template <class... Pieces>
[[noreturn]] void Fail(const Pieces&... pieces) {
  Throw(Error::kFault, 0, pieces...);
}

template <class... Pieces>
[[noreturn]] void FailAt(int line, const Pieces&... pieces) {
  Throw(Error::kFault, line, pieces...);
}

}  // namespace nibble::jinja
