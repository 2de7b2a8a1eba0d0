// The frames that read arrays and objects in JSON's or Gemma's syntax.
#include <algorithm>
#include <utility>

#include "server/grammar/match/stepper.h"
#include "server/grammar/schema/counting.h"

namespace nibble::grammar {
namespace {

// Python's words are for a whole parameter, and what is inside one is JSON.
Syntax InnerSyntax(const Call& call) {
  return call.syntax == Syntax::kXml ? Syntax::kJson : call.syntax;
}

// The values that an array's next item must not equal.
Values ItemRivals(const ArrayFrame& array) {
  const Values earlier = array.rule->unique ? array.items : nullptr;
  if (!array.rivals) return earlier;
  std::vector<JsonPtr> parts;
  for (const JsonPtr& rival : *array.rivals) {
    if (rival->items.size() > array.size) parts.push_back(rival->items[array.size]);
  }
  const Values exhausted =
      ExhaustedParts(std::move(parts), CountEndings(*array.rule, array.size + 1));
  if (!exhausted || !earlier) return exhausted ? exhausted : earlier;
  auto both = std::make_shared<std::vector<JsonPtr>>(*earlier);
  both->insert(both->end(), exhausted->begin(), exhausted->end());
  return both;
}

// Whether the array's next item must be one that `contains` wants.
bool MustBeWanted(const ArrayFrame& array) {
  return array.rule->min_wanted - array.wanted >= array.rule->max_items - array.size;
}

bool CanAddItem(const ArrayFrame& array) {
  if (array.size == array.rule->max_items) return false;
  const ValueRule& item =
      MustBeWanted(array) ? *array.rule->wanted : array.rule->ItemAt(array.size);
  const Values rivals = item.count < kMany ? ItemRivals(array) : nullptr;
  return !rivals || item.count > std::ssize(*rivals) ||
         item.count > std::ranges::count_if(*rivals, [&](auto& r) { return Allows(item, *r); });
}

bool CanClose(const ArrayFrame& array) {
  const auto is_equal = [&](const JsonPtr& rival) { return rival->items.size() == array.size; };
  return array.size >= array.rule->min_items && array.wanted >= array.rule->min_wanted &&
         !(array.rivals && std::ranges::any_of(*array.rivals, is_equal));
}

// Starts a thread for each set of keys that the object can go on with.
void AwaitKeys(const Members& members, Spelling spelling, const CallPtr& call, Stepper& stepper,
               bool after_indent = false) {
  const bool bare = spelling == Spelling::kGemmaKey;
  const auto field = bare ? &KeyRule::bare : &KeyRule::quoted;
  for (auto& [keys, excluded] : members.Next(field)) {
    TextFrame key = TextFrame::Start(keys->*field, spelling, std::move(excluded));
    if (spelling == Spelling::kGemma) key.opener = kGemmaQuote.size() - 1;
    if (after_indent) key.cursor = {};
    const ObjectFrame waiting{
        members, bare ? ObjectFrame::kInBareKey : ObjectFrame::kInKey, {}, keys};
    stepper.AwaitText(std::move(key), {waiting, call}, call->contested || members.has_rivals());
  }
}

// A bare key has no opener, so it starts at once, and its masks are then those of a text.
void KeepBeforeKey(const ObjectFrame& object, const CallPtr& call, Stepper& stepper) {
  stepper.Keep(object, call);
  if (call->syntax != Syntax::kGemma) return;
  AwaitKeys(object.members, Spelling::kGemmaKey, call, stepper, object.gap.is_indent());
}

}  // namespace

bool Gap::Extend(uint8_t byte, int depth) {
  if (byte > ' ') return false;
  if (is_indent()) {
    const int most = std::min(8 * (depth + 1), 240);
    if ((byte != ' ' && byte != '\t') || state_ - kLineFeed >= most) return false;
    ++state_;
    return true;
  }
  const uint8_t next = byte == ' '    ? kSpace
                       : byte == '\r' ? kReturn
                       : byte == '\n' ? kLineFeed
                                      : kNone;
  if (next <= state_) return false;
  state_ = next;
  return true;
}

void ArrayFrame::Open(const ArrayRule& rule, const CallPtr& call, Stepper& stepper) {
  ArrayFrame array{&rule};
  if (call->rivals) {
    auto rivals = std::make_shared<std::vector<JsonPtr>>(*call->rivals);
    std::erase_if(*rivals, [&](auto& r) { return r->kind != Json::kArray || !Allows(rule, *r); });
    if (CountEndings(rule, 0) <= std::ssize(*rivals)) return;
    if (!rivals->empty()) array.rivals = std::move(rivals);
  }
  stepper.Keep(std::move(array), call);
}

void ArrayFrame::Step(uint8_t byte, const CallPtr& call, Stepper& stepper) const {
  const auto keep = [&](Phase next_phase, Gap next_gap) {
    stepper.Keep(ArrayFrame{rule, next_phase, next_gap, size, wanted, items, rivals}, call);
  };
  if (!stepper.special()) {
    if (Gap wider = gap; wider.Extend(byte, call->depth)) return keep(phase, wider);
    if (byte == ',' && phase == kAfterItem && CanAddItem(*this)) return keep(kBeforeItem, {});
    if (byte == ']' && phase != kBeforeItem && CanClose(*this)) {
      if (!call->records) return stepper.Return(call, nullptr);
      Json array{.kind = Json::kArray, .items = items ? *items : std::vector<JsonPtr>()};
      return stepper.Return(call, std::make_shared<Json>(std::move(array)));
    }
  }
  if (phase == kAfterItem || size == rule->max_items) return;
  const auto descend = [&](const ValueRule& item, bool is_wanted) {
    if (!stepper.MayBegin(item, InnerSyntax(*call), byte)) return;
    ArrayFrame waiting{rule, kAfterItem, {}, size + 1, wanted + is_wanted, items, rivals};
    stepper.Descend(item, {.waiting = {{std::move(waiting), call}},
                           .syntax = InnerSyntax(*call),
                           .records = call->records || rule->unique,
                           .contested = call->contested || rivals,
                           .rivals = ItemRivals(*this)});
  };
  if (wanted < rule->min_wanted) descend(*rule->wanted, true);
  if (!MustBeWanted(*this)) descend(rule->ItemAt(size), false);
}

void ArrayFrame::Resume(const JsonPtr& item, const CallPtr& call, Stepper& stepper) const {
  ArrayFrame next = *this;
  if (item) {
    auto more = std::make_shared<std::vector<JsonPtr>>();
    more->reserve(size);
    if (items) more->assign(items->begin(), items->end());
    more->push_back(item);
    next.items = std::move(more);
    stepper.Spend(size / 2);
  }
  if (rivals) {
    auto left = std::make_shared<std::vector<JsonPtr>>(*rivals);
    std::erase_if(*left,
                  [&](auto& r) { return r->items.size() < size || *r->items[size - 1] != *item; });
    next.rivals = left->empty() ? nullptr : std::move(left);
  }
  stepper.Keep(std::move(next), call);
}

void ObjectFrame::Open(const ObjectRule& rule, const CallPtr& call, Stepper& stepper) {
  if (const std::optional<Members> members = Members::Open(rule, call->rivals)) {
    KeepBeforeKey({*members, kOpened}, call, stepper);
  }
}

void ObjectFrame::Step(uint8_t byte, const CallPtr& call, Stepper& stepper) const {
  const Syntax syntax = InnerSyntax(*call);
  const bool wants_key = phase == kOpened || phase == kBeforeKey;
  if (phase == kBeforeValue && stepper.MayBegin(members.value_rule(), syntax, byte)) {
    return stepper.Descend(members.value_rule(),
                           {.waiting = {{ObjectFrame{members, kAfterValue}, call}},
                            .syntax = syntax,
                            .records = call->records,
                            .contested = call->contested || members.has_rivals(),
                            .rivals = members.ValueRivals()});
  }
  if (byte == '<' && wants_key && syntax == Syntax::kGemma) {
    return AwaitKeys(members, Spelling::kGemma, call, stepper);
  }
  if (stepper.special()) return;
  if (Gap wider = gap; wider.Extend(byte, call->depth)) {
    if (wants_key && wider.is_indent())
      return KeepBeforeKey({members, phase, wider}, call, stepper);
    stepper.Keep(ObjectFrame{members, phase, wider}, call);
  } else if (byte == '"' && wants_key && syntax == Syntax::kJson) {
    AwaitKeys(members, Spelling::kJson, call, stepper);
  } else if (byte == ':' && phase == kAfterKey) {
    stepper.Keep(ObjectFrame{members, kBeforeValue}, call);
  } else if (byte == ',' && phase == kAfterValue && !members.Next(&KeyRule::quoted).empty()) {
    KeepBeforeKey({members, kBeforeKey}, call, stepper);
  } else if (byte == '}' && (phase == kOpened || phase == kAfterValue) && members.CanClose()) {
    stepper.Return(call, call->records ? members.Recorded() : nullptr);
  }
}

void ObjectFrame::Resume(const JsonPtr& value, const CallPtr& call, Stepper& stepper) const {
  if (phase == kAfterValue) {
    return stepper.Keep(ObjectFrame{value ? members.WithValue(value) : members, phase}, call);
  }
  const Phase next = phase == kInKey ? kAfterKey : kBeforeValue;
  stepper.Keep(ObjectFrame{members.WithKey(*keys, value->text), next}, call);
}

}  // namespace nibble::grammar
