#pragma once

#include <functional>
#include <string>
#include <string_view>
#include <vector>

#include "base/json_file.h"
#include "server/text/marked_text.h"

namespace nibble {

// The `normalizer` of tokenizer.json: it rewrites the text between added tokens.
class Normalizer {
 public:
  // By how much normalizing can shorten a text.
  enum class Shrinkage {
    kNone,
    kComposition,  // ASCII keeps its length, and other text at least a quarter.
    kUnbounded,
  };

  static absl::StatusOr<Normalizer> Read(const JsonNode& stage);

  std::string Apply(std::string_view text) const;
  // Where normalizing joins the caller's characters with others, the marks grow to cover both.
  MarkedText Apply(const MarkedText& text) const;

  bool empty() const { return steps_.empty(); }
  Shrinkage shrinkage() const { return shrinkage_; }

 private:
  std::vector<std::function<std::string(std::string_view)>> steps_;
  Shrinkage shrinkage_ = Shrinkage::kNone;
};

}  // namespace nibble
