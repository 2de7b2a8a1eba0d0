#include "server/grammar/match/members.h"

#include <algorithm>
#include <utility>

#include "server/grammar/schema/counting.h"

namespace nibble::grammar {
namespace {

SortedTexts With(const SortedTexts& texts, const std::string& text) {
  auto more = std::make_shared<std::vector<std::string>>();
  more->reserve(texts ? texts->size() + 1 : 1);
  if (texts) more->assign(texts->begin(), texts->end());
  more->insert(std::ranges::lower_bound(*more, text), text);
  return more;
}

}  // namespace

Values ExhaustedParts(std::vector<JsonPtr> parts, int64_t endings) {
  if (std::ssize(parts) < endings) return nullptr;
  const auto less = [](const JsonPtr& a, const JsonPtr& b) { return *a < *b; };
  std::ranges::sort(parts, less);
  std::vector<JsonPtr> exhausted;
  for (auto first = parts.begin(), end = first; first != parts.end(); first = end) {
    end = std::upper_bound(first, parts.end(), *first, less);
    if (end - first >= endings) exhausted.push_back(*first);
  }
  return exhausted.empty() ? nullptr : std::make_shared<std::vector<JsonPtr>>(std::move(exhausted));
}

std::optional<Members> Members::Open(const ObjectRule& rule, const Values& rivals) {
  State state{.rule = &rule, .not_other = rule.names};
  if (rivals) {
    for (const JsonPtr& rival : *rivals) {
      if (rival->kind == Json::kObject && Allows(rule, *rival)) state.rivals.push_back(rival);
    }
    const auto has_none = [](const std::string&) { return false; };
    if (CountEndings(rule, has_none) <= std::ssize(state.rivals)) return std::nullopt;
  }
  return Members(std::move(state));
}

bool Members::CanClose() const {
  return state_->required == rule().required_count && state_->size >= rule().min_properties &&
         std::ranges::none_of(state_->rivals, [&](const JsonPtr& rival) {
           return rival->members.size() == state_->size;
         });
}

bool Members::HasListed(const std::string& key) const {
  return state_->listed && std::ranges::binary_search(*state_->listed, key);
}

// A key is excluded if the object has it, or if every ending with it is a rival.
SortedTexts Members::ExcludedListedKeys() const {
  SortedTexts excluded = state_->listed;
  if (!has_rivals()) return excluded;
  for (size_t i = 0; i < rule().properties.size(); ++i) {
    const std::string& key = (*rule().names)[i];
    const ValueRule* value = rule().properties[i].value;
    if (!value || value->count > std::ssize(state_->rivals) || HasListed(key)) continue;
    const auto has_key = [&](const std::string& name) { return name == key || HasListed(name); };
    const auto rivals =
        std::ranges::count_if(state_->rivals, [&](auto& r) { return r->Find(key); });
    if (value->count * CountEndings(rule(), has_key) <= rivals) excluded = With(excluded, key);
  }
  return excluded;
}

absl::InlinedVector<Members::NextKeys, 2> Members::Next(TextSet KeyRule::*spelling) const {
  absl::InlinedVector<NextKeys, 2> next;
  const auto add = [&](const KeyRule& keys, SortedTexts excluded) {
    const TextSet& texts = keys.*spelling;
    if (!texts.empty() && texts.CanFinish(0, 0, excluded ? Excluded{*excluded} : Excluded{})) {
      next.push_back({&keys, std::move(excluded)});
    }
  };
  const int missing = rule().required_count - state_->required;
  if (state_->size + missing >= rule().max_properties) {
    add(rule().required, ExcludedListedKeys());
    return next;
  }
  add(rule().listed, ExcludedListedKeys());
  for (const KeyRule& keys : rule().others) add(keys, state_->not_other);
  return next;
}

Members Members::WithKey(const KeyRule& keys, const std::string& key) const {
  State state = *state_;
  ++state.size;
  state.key = key;
  if (keys.value) {
    state.value_rule = keys.value;
    state.not_other = With(state.not_other, key);
  } else {
    const ObjectRule::Property& property = *rule().Find(key);
    state.value_rule = property.value;
    state.required += property.required;
    state.listed = With(state.listed, key);
  }
  std::erase_if(state.rivals, [&](const JsonPtr& rival) { return !rival->Find(key); });
  return Members(std::move(state));
}

Values Members::ValueRivals() const {
  if (!has_rivals()) return nullptr;
  std::vector<JsonPtr> parts;
  for (const JsonPtr& rival : state_->rivals) parts.push_back(rival->members.at(state_->key));
  const bool is_full = state_->size == rule().max_properties;
  const auto has_key = [&](const std::string& key) { return HasListed(key); };
  return ExhaustedParts(std::move(parts), is_full ? 1 : CountEndings(rule(), has_key));
}

Members Members::WithValue(const JsonPtr& value) const {
  State state = *state_;
  std::erase_if(state.rivals,
                [&](const JsonPtr& rival) { return *rival->Find(state.key) != *value; });
  auto recorded = std::make_shared<Json>(*Recorded());
  recorded->members[state.key] = value;
  state.recorded = std::move(recorded);
  return Members(std::move(state));
}

JsonPtr Members::Recorded() const {
  return state_->recorded ? state_->recorded : std::make_shared<Json>(Json{Json::kObject});
}

}  // namespace nibble::grammar
