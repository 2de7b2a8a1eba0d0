#pragma once

#include <cstddef>
#include <functional>
#include <map>
#include <string>
#include <string_view>

#include "server/parse/call_writer.h"

namespace nibble {

// Turns parameters that stand between tags into a call's JSON. Their values are only text, so the
// tool's schema says whether 42 is a number.
class ParameterWriter {
 public:
  // A longer value is no number or constant.
  static constexpr size_t kMaxScalarBytes = 64;

  // `call` must outlive this writer.
  explicit ParameterWriter(CallWriter& call) : call_(call) {}

  // Forgets the parameters of the last call.
  void Clear() { given_.clear(); }
  bool empty() const { return given_.empty(); }
  // The key that was last begun.
  const std::string& key() const { return key_; }
  // Whether this is one of the tool's keys, and has not been begun.
  bool IsNewKey(std::string_view key) const;

  void Begin(std::string_view key);
  // `text` is the value so far. It is written at once if it must be a string.
  void Stream(std::string_view text);
  // Completes the value, all of which Stream has seen. Returns false if it has several readings.
  [[nodiscard]] bool End(std::string_view text);

 private:
  CallWriter& call_;
  std::string key_;
  ValueTypes types_;
  bool is_streamed_ = false;  // The value is known to be a string, and `sent_bytes_` are written.
  size_t sent_bytes_ = 0;
  std::map<std::string, std::string, std::less<>> given_;  // The text of each whole parameter.
};

}  // namespace nibble
