// Turns the strings and numbers of a node's shapes into as few rules as it can.
#pragma once

#include <optional>
#include <set>
#include <string>
#include <vector>

#include "server/grammar/grammar.h"
#include "server/grammar/schema/rules.h"

namespace nibble::grammar {

// A text that only equal shapes have. It is missing if a shape is a container or a list of values.
std::optional<std::string> ScalarKey(const Shapes& shapes);

std::vector<NumberRule> NumberRules(const std::vector<const NumberSet*>& sets, Budget& budget);

std::vector<TextSet> StringRules(const std::vector<const StringShape*>& shapes,
                                 Grammar::Notation notation, Budget& budget);

// The texts in which a parameter would not end early, at a closing tag or at the tag that follows
// a missing one. `keys` are those that the arguments list.
absl::StatusOr<DfaPtr> XmlTexts(const std::set<std::string>& keys, Budget& budget);
// The texts without the closing tag of kAtemParameters.
absl::StatusOr<DfaPtr> AtemTexts(Budget& budget);
// The value of ValueRule::xml_strings for a rule, given the result of XmlTexts or AtemTexts.
std::vector<TextSet> XmlStrings(const ValueRule& rule, const DfaPtr& texts, Budget& budget);

// The keys of a set that a notation can write without quotes.
TextSet BareKeys(const TextSet& keys, Grammar::Notation notation, Budget& budget);

}  // namespace nibble::grammar
