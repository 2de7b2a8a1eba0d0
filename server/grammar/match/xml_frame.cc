// The frame that reads Grammar::Notation::kXmlParameters and kAtemParameters.
#include <algorithm>
#include <utility>

#include "server/grammar/match/stepper.h"

namespace nibble::grammar {
namespace {

constexpr uint8_t kMaxGap = 8;

struct Tags {
  std::string_view opener, closer;
  Spelling key, string;
};

Tags TagsOf(const Call& call) {
  if (call.syntax == Syntax::kXml)
    return {kXmlOpener, kXmlCloser, Spelling::kXmlKey, Spelling::kXml};
  return {kAtemOpener, kAtemCloser, Spelling::kAtemKey, Spelling::kAtem};
}

// Between two parameters the object may end, and has no closer of its own.
void KeepInGap(const Members& members, uint8_t count, const CallPtr& call, Stepper& stepper) {
  stepper.Keep(XmlFrame{members, XmlFrame::kGap, count}, call);
  if (members.CanClose()) stepper.Return(call, nullptr);
}

bool HasOnlyStrings(const ValueRule& rule) {
  return std::ranges::count(rule.constants, true) == 0 && rule.numbers.empty() &&
         rule.arrays.empty() && rule.objects.empty();
}

}  // namespace

void XmlFrame::Open(const ObjectRule& rule, const CallPtr& call, Stepper& stepper) {
  KeepInGap(*Members::Open(rule, nullptr), kMaxGap, call, stepper);
}

void XmlFrame::Step(uint8_t byte, const CallPtr& call, Stepper& stepper) const {
  const Tags tags = TagsOf(*call);
  const auto keep = [&](Phase next, int bytes) {
    stepper.Keep(XmlFrame{members, next, static_cast<uint8_t>(bytes), nullptr, after_unclosed},
                 call);
  };
  const auto next_keys = [&] {
    auto next = members.Next(&KeyRule::bare);
    while (after_unclosed && !next.empty() && next.back().rule->value) next.pop_back();
    return next;
  };
  if (phase == kGap) {
    if (byte == '<' && !next_keys().empty()) return keep(kOpener, 1);
    const bool is_space = byte == '\n' || byte == ' ' || byte == '\t' || byte == '\r';
    if (is_space && count < kMaxGap) KeepInGap(members, count + 1, call, stepper);
  } else if (phase == kOpener) {
    if (byte != tags.opener[count]) return;
    if (count + 1 < tags.opener.size()) return keep(kOpener, count + 1);
    for (auto& [rule, excluded] : next_keys()) {
      stepper.AwaitText(TextFrame::Start(rule->bare, tags.key, std::move(excluded)),
                        {XmlFrame{members, kInKey, 0, rule}, call}, /*contested=*/false);
    }
  } else if (phase == kBeforeValue) {
    if (byte == '\n' && count == 0) return keep(kBeforeValue, 1);
    if (!stepper.MayBegin(members.value_rule(), Syntax::kXml, byte)) return;
    stepper.Descend(members.value_rule(),
                    {.waiting = {{XmlFrame{members, kInValue}, call}}, .syntax = Syntax::kXml});
  } else {
    const size_t position = count == 0 && byte != '\n' ? 1 : count;
    if (byte != tags.closer[position]) return;
    if (position + 1 < tags.closer.size()) return keep(kCloser, position + 1);
    KeepInGap(members, 0, call, stepper);
  }
}

void XmlFrame::ResumeUnclosed(const CallPtr& call, Stepper& stepper) const {
  stepper.Keep(XmlFrame{members, kGap, kMaxGap, nullptr, /*after_unclosed=*/true}, call);
  if (members.CanClose()) stepper.Return(call, nullptr);
}

void XmlFrame::Resume(const JsonPtr& value, const CallPtr& call, Stepper& stepper) const {
  if (phase == kInString) return KeepInGap(members, 0, call, stepper);
  if (phase == kInValue) return stepper.Keep(XmlFrame{members, kCloser}, call);
  const Members more = members.WithKey(*keys, value->text);
  const auto string = std::make_shared<const Call>(Call{{{XmlFrame{more, kInString}, call}}});
  for (const TextSet& texts : more.value_rule().xml_strings) {
    stepper.Keep(TextFrame::Start(texts, TagsOf(*call).string), string);
  }
  if (!HasOnlyStrings(more.value_rule())) stepper.Keep(XmlFrame{more, kBeforeValue}, call);
}

}  // namespace nibble::grammar
