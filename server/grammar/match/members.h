#pragma once

#include <memory>
#include <optional>
#include <string>
#include <vector>

#include "absl/container/inlined_vector.h"
#include "server/grammar/schema/rules.h"

namespace nibble::grammar {

// A list of values, or null for none.
using Values = std::shared_ptr<const std::vector<JsonPtr>>;

// A value's rivals are the values that `uniqueItems` forbids it to equal. A container keeps those
// that agree with it so far. This returns the parts of rivals that a part of the container must
// avoid: those shared by as many rivals as the container would then have endings.
Values ExhaustedParts(std::vector<JsonPtr> parts, int64_t endings);

// The members so far of an object that is being written, in any notation. It is immutable, and
// cheap to copy.
class Members {
 public:
  struct NextKeys {
    const KeyRule* rule;
    SortedTexts excluded;  // It may be null.
  };

  // Returns nothing if every object of the rule is a rival.
  static std::optional<Members> Open(const ObjectRule& rule, const Values& rivals);

  const ObjectRule& rule() const { return *state_->rule; }
  bool CanClose() const;
  // The keys that may come next, among the rules' `quoted` or `bare` ones. Each result has one.
  absl::InlinedVector<NextKeys, 2> Next(TextSet KeyRule::*spelling) const;

  Members WithKey(const KeyRule& rule, const std::string& key) const;
  // These three are about the value of the last key.
  const ValueRule& value_rule() const { return *state_->value_rule; }
  Values ValueRivals() const;
  Members WithValue(const JsonPtr& value) const;

  bool has_rivals() const { return !state_->rivals.empty(); }
  // The object with the members that WithValue was given.
  JsonPtr Recorded() const;

 private:
  struct State {
    const ObjectRule* rule;
    SortedTexts listed = {};     // These are the listed keys so far, or null.
    SortedTexts not_other = {};  // These are the rule's names and the other keys so far.
    int size = 0, required = 0;
    std::string key = {};
    const ValueRule* value_rule = nullptr;
    std::vector<JsonPtr> rivals = {};
    JsonPtr recorded = {};
  };

  explicit Members(State state) : state_(std::make_shared<State>(std::move(state))) {}

  bool HasListed(const std::string& key) const;
  SortedTexts ExcludedListedKeys() const;

  std::shared_ptr<const State> state_;
};

}  // namespace nibble::grammar
