#include "server/rpc/whole_answer.h"

#include <utility>

#include "base/check.h"

namespace nibble {
namespace {

// The tag and the length of an item of other_choices.
constexpr int64_t kChoiceFramingBytes = 5;

}  // namespace

void WholeAnswer::Add(v1::GenerateResponse delta) {
  delta.clear_tool_call_deltas();  // Only a stream has them.
  while (std::ssize(choices_) <= delta.index()) {
    if (!choices_.empty()) bytes_ += kChoiceFramingBytes;
    choices_.emplace_back();
  }
  bytes_ += static_cast<int64_t>(delta.ByteSizeLong());
  Choice& choice = choices_[delta.index()];

  v1::GenerateResponse scores;
  scores.mutable_logprobs()->Swap(delta.mutable_logprobs());
  scores.mutable_prompt_logprobs()->Swap(delta.mutable_prompt_logprobs());
  scores.AppendToString(&choice.scores);

  // MergeFrom would replace these strings.
  choice.fields.mutable_text()->append(delta.text());
  choice.fields.mutable_reasoning()->append(delta.reasoning());
  delta.clear_text();
  delta.clear_reasoning();
  choice.fields.MergeFrom(delta);
}

void WholeAnswer::Measure() {
  bytes_ = choices_.empty() ? 0 : -kChoiceFramingBytes;
  for (const Choice& choice : choices_) {
    bytes_ += kChoiceFramingBytes +
              static_cast<int64_t>(choice.fields.ByteSizeLong() + choice.scores.size());
  }
}

v1::GenerateResponse WholeAnswer::Take() {
  v1::GenerateResponse answer;
  for (Choice& choice : choices_) {
    v1::GenerateResponse& joined = &choice == &choices_[0] ? answer : *answer.add_other_choices();
    joined = std::move(choice.fields);
    NIBBLE_CHECK(joined.MergeFromString(choice.scores));
  }
  choices_.clear();
  bytes_ = 0;
  return answer;
}

}  // namespace nibble
