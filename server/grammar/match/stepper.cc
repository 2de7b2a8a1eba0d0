#include "server/grammar/match/stepper.h"

#include <algorithm>

#include "server/grammar/limits.h"

namespace nibble::grammar {
namespace {

struct Word {
  std::string_view text;
  Json::Kind constant;
};

// The constant that a byte begins, or null.
const Word* WordOf(uint8_t byte, Syntax syntax) {
  static constexpr Word kWords[] = {{"null", Json::kNull},   {"false", Json::kFalse},
                                    {"true", Json::kTrue},   {"None", Json::kNull},
                                    {"False", Json::kFalse}, {"True", Json::kTrue}};
  const size_t known = syntax == Syntax::kJson ? 3 : syntax == Syntax::kGemma ? 4 : 6;
  const size_t index = std::string_view("nftNFT", known).find(byte);
  return index == std::string_view::npos ? nullptr : &kWords[index];
}

// The sorted texts or numbers of the rivals of one kind, or null if there are none.
template <class Scalar>
std::shared_ptr<const std::vector<Scalar>> ScalarsOf(const Values& rivals, Json::Kind kind,
                                                     Scalar Json::*field) {
  if (!rivals) return nullptr;
  auto scalars = std::make_shared<std::vector<Scalar>>();
  for (const JsonPtr& rival : *rivals) {
    if (rival->kind == kind) scalars->push_back((*rival).*field);
  }
  std::ranges::sort(*scalars);
  return scalars;
}

}  // namespace

void Stepper::Start(Threads& next) {
  next.clear();
  next_ = &next;
  Enter(program_.start);
  Settle();
}

void Stepper::Step(std::span<const Thread> threads, uint8_t byte, bool special, Threads& next) {
  next.clear();
  next_ = &next;
  special_ = special;
  steps_ += threads.size();
  for (const Thread& thread : threads) {
    std::visit([&](const auto& frame) { frame.Step(byte, thread.call, *this); }, thread.frame);
  }
  if (!descents_.empty()) BeginValues(byte);
  if (!returned_.empty()) Settle();
}

void Stepper::Finish(const CallPtr& call, const JsonPtr& value, Threads& next) {
  next.clear();
  next_ = &next;
  Return(call, value);
  Settle();
}

// Threads can meet only after a return, and this then drops the duplicates.
void Stepper::Settle() {
  returned_.clear();
  entered_.clear();
  if (next_->size() < 2) return;
  kept_.clear();
  std::erase_if(*next_, [&](const Thread& thread) {
    const Identity id =
        std::visit([](const auto& frame) { return frame.identity(); }, thread.frame);
    return !kept_.emplace(thread.call.get(), thread.frame.index(), id).second;
  });
}

void Stepper::Return(const CallPtr& call, const JsonPtr& value) {
  if (!returned_.insert(call).second) return;
  if (call->part >= 0) {
    for (const int part : program_.parts[call->part].next) Enter(part);
  }
  for (const Thread& thread : call->waiting) {
    std::visit(
        [&](const auto& frame) {
          if constexpr (requires { frame.Resume(value, call, *this); }) {
            frame.Resume(value, thread.call, *this);
          }
        },
        thread.frame);
  }
}

void Stepper::Enter(int index) {
  if (!entered_.insert(index).second) return;
  const Program::Part& part = program_.parts[index];
  const CallPtr call(CallPtr(), &part.call);  // The program outlives its threads.
  if (index == Program::kEnd) {
    Keep(EndFrame{}, call);
  } else if (!part.literal.empty()) {
    Keep(LiteralFrame{part.literal}, call);
  } else if (part.texts) {
    Keep(TextFrame::Start(*part.texts, part.spelling), call);
    if (part.texts->dfa->accepts(0)) Return(call, nullptr);
  } else if (!part.value) {
    Return(call, nullptr);
  } else if (part.call.syntax != Syntax::kXml && part.call.syntax != Syntax::kAtem) {
    Keep(ValueFrame{part.value, part.call.syntax}, call);
  } else {
    const auto own = std::make_shared<const Call>(part.call);
    for (const ObjectRule& object : part.value->objects) XmlFrame::Open(object, own, *this);
  }
}

bool Stepper::MayBegin(const ValueRule& rule, Syntax syntax, uint8_t byte) const {
  if (byte == '<') return syntax == Syntax::kGemma && !rule.strings.empty();
  if (special_) return false;
  if (byte == '"') return syntax == Syntax::kJson && !rule.strings.empty();
  if (byte == '[') return !rule.arrays.empty();
  if (byte == '{') return !rule.objects.empty();
  if (byte == '-' || (byte >= '0' && byte <= '9')) return !rule.numbers.empty();
  const Word* word = byte >= 'F' && byte <= 't' ? WordOf(byte, syntax) : nullptr;
  return word && rule.constants[word->constant];
}

void Stepper::Descend(const ValueRule& rule, Call call) {
  call.depth = call.waiting[0].call->depth + 1;
  steps_ += 8 + (call.rivals ? 4 * call.rivals->size() : 0);
  if (call.depth > kMaxAnswerDepth) {
    hit_depth_limit_ = true;
  } else {
    descents_.emplace_back(&rule, std::move(call));
  }
}

void Stepper::AwaitText(TextFrame text, Thread waiting, bool contested) {
  Call call{.records = true, .contested = contested};
  call.waiting.push_back(std::move(waiting));
  Keep(std::move(text), std::make_shared<const Call>(std::move(call)));
}

// Threads that ask for the same value at the same byte share one call.
void Stepper::BeginValues(uint8_t byte) {
  const auto key = [](const std::pair<const ValueRule*, Call>& descent) {
    const Call& call = descent.second;
    return std::tuple(descent.first, call.syntax, call.depth, call.records, call.rivals.get());
  };
  std::ranges::sort(descents_, {}, key);
  for (size_t first = 0, end = 1; first < descents_.size(); first = end++) {
    auto& [rule, call] = descents_[first];
    for (; end < descents_.size() && key(descents_[end]) == key(descents_[first]); ++end) {
      call.waiting.push_back(std::move(descents_[end].second.waiting[0]));
      call.contested |= descents_[end].second.contested;
    }
    BeginValue(*rule, std::make_shared<const Call>(std::move(call)), byte);
  }
  descents_.clear();
}

void Stepper::BeginValue(const ValueRule& rule, const CallPtr& call, uint8_t byte) {
  if (byte == '"' || byte == '<') {
    const SortedTexts excluded = ScalarsOf(call->rivals, Json::kString, &Json::text);
    for (const TextSet& set : rule.strings) {
      TextFrame text =
          TextFrame::Start(set, byte == '"' ? Spelling::kJson : Spelling::kGemma, excluded);
      if (byte == '<') text.opener = kGemmaQuote.size() - 1;
      if (set.CanFinish(0, 0, text.excluded)) Keep(std::move(text), call);
    }
  } else if (byte == '[') {
    for (const ArrayRule& array : rule.arrays) ArrayFrame::Open(array, call, *this);
  } else if (byte == '{') {
    for (const ObjectRule& object : rule.objects) ObjectFrame::Open(object, call, *this);
  } else if (const Word* word = WordOf(byte, call->syntax)) {
    const auto is_same = [&](const JsonPtr& rival) { return rival->kind == word->constant; };
    if (call->rivals && std::ranges::any_of(*call->rivals, is_same)) return;
    Keep(LiteralFrame{word->text.substr(1), false, word->constant}, call);
  } else {
    const auto excluded = ScalarsOf(call->rivals, Json::kNumber, &Json::number);
    for (const NumberRule& number : rule.numbers) {
      NumberFrame{&number, excluded}.Step(byte, call, *this);
    }
  }
}

void ValueFrame::Step(uint8_t byte, const CallPtr& call, Stepper& stepper) const {
  if (!stepper.MayBegin(*rule, syntax, byte)) return;
  stepper.Descend(*rule, {.waiting = {{*this, call}}, .syntax = syntax});
}

void ValueFrame::Resume(const JsonPtr&, const CallPtr& call, Stepper& stepper) const {
  stepper.Return(call, nullptr);
}

}  // namespace nibble::grammar
