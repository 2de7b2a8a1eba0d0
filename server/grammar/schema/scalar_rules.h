// Turns the strings and numbers of a node's shapes into as few rules as it can.
#pragma once

#include <vector>

#include "server/grammar/grammar.h"
#include "server/grammar/schema/rules.h"

namespace nibble::grammar {

std::vector<NumberRule> NumberRules(const std::vector<const NumberSet*>& sets, Budget& budget);

std::vector<TextSet> StringRules(const std::vector<const StringShape*>& shapes,
                                 Grammar::Notation notation, Budget& budget);

// The value of ValueRule::xml_strings for a rule.
std::vector<TextSet> XmlStrings(const ValueRule& rule, Budget& budget);

// The keys of a set that a notation can write without quotes.
TextSet BareKeys(const TextSet& keys, Grammar::Notation notation, Budget& budget);

}  // namespace nibble::grammar
