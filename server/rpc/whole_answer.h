#pragma once

#include <cstdint>
#include <deque>
#include <string>

#include "nibble/v1/inference.pb.h"

namespace nibble {

// Joins the deltas of a generation into Generate's one answer. It keeps log-probabilities
// serialized, because as messages they take about eight times the memory.
class WholeAnswer {
 public:
  void Add(v1::GenerateResponse delta);

  // An upper bound on the serialized answer's size, which is cheap to read after every delta.
  int64_t bytes() const { return bytes_; }
  // Tightens that bound to within a few bytes for each choice. It takes time in proportion to the
  // answer.
  void Measure();

  // Returns the answer, and leaves this one empty.
  v1::GenerateResponse Take();

 private:
  struct Choice {
    v1::GenerateResponse fields;  // All but the log-probabilities.
    std::string scores;           // A serialized GenerateResponse that has only those.
  };

  std::deque<Choice> choices_;
  int64_t bytes_ = 0;
};

}  // namespace nibble
