// A mask is the union of what each thread allows. Most threads refuse most first bytes, so they are
// stepped through the vocabulary's trie directly. A thread inside a text starts from a cached mask.
#include "server/grammar/match/matcher.h"

#include <algorithm>
#include <bitset>
#include <deque>
#include <utility>

#include "absl/functional/function_ref.h"
#include "server/grammar/match/stepper.h"

namespace nibble::grammar {
namespace {

using Node = TokenTrie::Node;

bool HasCachedMask(const Thread& thread) {
  const auto* text = std::get_if<TextFrame>(&thread.frame);
  return text && !text->set->dfa->is_list() && text->opener == 0 && !text->cursor.in_utf8();
}

// The bytes that could keep a text equal to the start of an excluded one.
std::bitset<256> BytesTowardsExcluded(const TextFrame& text) {
  std::bitset<256> bytes;
  if (text.cursor.phase != TextCursor::kWhole) return bytes.set();
  for (const uint8_t byte : std::string_view("\"\\<>:\n"))
    bytes.set(byte);  // These escape or close.
  for (const std::string& excluded : text.excluded.texts) {
    bytes.set(static_cast<uint8_t>(excluded[text.excluded.offset]));
  }
  return bytes;
}

// At least the bytes that some thread survives. Asking each thread once is much cheaper than
// offering it every byte, which matters under a wide anyOf.
std::bitset<256> PossibleBytes(std::span<const Thread> threads) {
  std::bitset<256> bytes;
  const auto add = [&](std::string_view more) {
    for (const uint8_t byte : more) bytes.set(byte);
  };
  bool has_gap = false, has_value = false;
  for (const Thread& thread : threads) {
    if (const auto* literal = std::get_if<LiteralFrame>(&thread.frame)) {
      add(literal->rest.substr(0, 1));
    } else if (const auto* text = std::get_if<TextFrame>(&thread.frame)) {
      if (!text->set->dfa->is_list() || text->spelling != Spelling::kJson ||
          text->cursor.phase != TextCursor::kWhole) {
        return bytes.set();
      }
      add("\"\\");
      for (const Dfa::Edge& edge : text->set->dfa->edges(text->cursor.state)) {
        if (edge.last >= 0x80) return bytes.set();
        for (char32_t c = edge.first; c <= edge.last; ++c) bytes.set(c);
      }
    } else if (const auto* object = std::get_if<ObjectFrame>(&thread.frame)) {
      has_gap = true;
      has_value |= object->phase == ObjectFrame::kBeforeValue;
    } else if (const auto* array = std::get_if<ArrayFrame>(&thread.frame)) {
      has_gap = true;
      has_value |= array->phase != ArrayFrame::kAfterItem;
    } else if (std::holds_alternative<NumberFrame>(thread.frame)) {
      add("0123456789+-.eE");
    } else {
      return bytes.set();
    }
  }
  if (has_gap) add(" \t\r\n,:]}\"<");
  if (has_value) add("[{-0123456789tfnN");
  return bytes;
}

class ProgramMatcher final : public Matcher {
 public:
  ProgramMatcher(const Program& program, const Vocabulary& vocabulary, const TextMaskCache& masks,
                 std::string_view salt)
      : program_(program), vocabulary_(vocabulary), masks_(masks), salt_(salt), stepper_(program) {
    stepper_.Start(threads_);
  }

  absl::StatusOr<TokenMask> NextMask() override {
    TokenMask mask = vocabulary_.EmptyMask();
    last_step_ = stepper_.steps() + kMaxMaskSteps;
    const auto direct = std::ranges::partition(threads_, HasCachedMask);
    for (auto thread = threads_.begin(); thread != direct.begin() && HasStepsLeft(); ++thread) {
      AddText(*thread, mask);
    }
    if (!direct.empty()) AddTokens(direct, /*special=*/false, nullptr, mask);
    if (!direct.empty()) AddTokens(direct, /*special=*/true, nullptr, mask);
    for (Threads& level : levels_) level.clear();

    if (!HasStepsLeft()) return TooAmbiguous();
    if (stepper_.hit_depth_limit()) {
      return Invalid("the answer would be nested more than ", kMaxAnswerDepth, " deep");
    }
    const auto is_end = [](const Thread& t) { return std::holds_alternative<EndFrame>(t.frame); };
    if (std::ranges::any_of(direct, is_end)) {
      for (const int32_t token : vocabulary_.eos_tokens()) Allow(mask, token);
    }
    if (std::ranges::any_of(mask, std::identity())) return mask;
    return Invalid("the model has no token with which the answer could go on in its format");
  }

  absl::Status Accept(int32_t token) override {
    Threads next = Read(threads_, token);
    if (next.size() > kMaxThreads) return TooAmbiguous();
    if (next.empty()) return absl::InternalError(absl::StrCat("the format refuses token ", token));
    threads_ = std::move(next);
    return absl::OkStatus();
  }

  std::unique_ptr<Matcher> Clone() const override {
    return std::make_unique<ProgramMatcher>(*this);
  }

 private:
  using Overruns = std::vector<const Node*>;

  static absl::Status TooAmbiguous() {
    return Invalid("the format has too many alternatives open at this point of the answer");
  }
  bool HasStepsLeft() const { return stepper_.steps() < last_step_; }

  Threads Read(std::span<const Thread> threads, int32_t token) {
    Threads current, next;
    const bool special = vocabulary_.IsSpecial(token);
    for (const char byte : vocabulary_.Piece(token)) {
      stepper_.Step(threads, byte, special, next);
      current.swap(next);
      threads = current;
      if (current.size() > kMaxThreads) break;
    }
    return current;
  }

  // Visits the values below a node whose bytes some thread survives. If `only` is set, the walk
  // keeps to the paths through those nodes.
  void Walk(const TokenTrie& trie, const Node& node, std::span<const Thread> threads, size_t depth,
            bool special, const Overruns* only, absl::FunctionRef<void(int32_t)> visit) {
    const auto* text = threads.size() == 1 ? std::get_if<TextFrame>(&threads[0].frame) : nullptr;
    if (text && text->spelling == Spelling::kJson && !text->set->dfa->is_list() && !special &&
        !only) {
      TextFrame borrowed = *text;
      borrowed.excluded_list = nullptr;  // The thread keeps the list alive during the walk.
      return WalkString(trie, node, borrowed, threads[0].call, depth, visit);
    }
    if (depth == levels_.size()) levels_.emplace_back();
    Threads& next = levels_[depth];
    const bool is_wide = threads.size() > 2 && node.child_count > 2;
    const std::bitset<256> possible = is_wide ? PossibleBytes(threads) : std::bitset<256>().set();
    for (const Node& child : trie.children(node)) {
      if (!possible[child.byte]) continue;
      if (!HasStepsLeft()) return;
      if (only) {
        const auto overrun = std::ranges::upper_bound(*only, child.first, {}, &Node::end);
        if (overrun == only->end() || (*overrun)->first >= child.end) continue;
      }
      stepper_.Step(threads, child.byte, special, next);
      if (next.empty()) continue;
      for (const int32_t value : trie.values(child)) visit(value);
      if (child.child_count > 0) Walk(trie, child, next, depth + 1, special, only, visit);
    }
  }

  // Does the same for one thread in a JSON string. Many tokens open a string and go on inside it,
  // and this spares the stepper until the string closes.
  void WalkString(const TokenTrie& trie, const Node& node, const TextFrame& text,
                  const CallPtr& call, size_t depth, absl::FunctionRef<void(int32_t)> visit) {
    if (depth == levels_.size()) levels_.emplace_back();
    stepper_.Spend(2 * node.child_count);
    for (const Node& child : trie.children(node)) {
      TextFrame next = text;
      const Progress progress = next.Read(child.byte, call->records && child.child_count > 0);
      if (progress == Progress::kRefused) continue;
      if (progress == Progress::kClosed) {
        const Thread thread{text, call};
        stepper_.Step({&thread, 1}, child.byte, /*special=*/false, levels_[depth]);
        if (levels_[depth].empty()) continue;
      }
      for (const int32_t value : trie.values(child)) visit(value);
      if (child.child_count == 0) continue;
      if (progress == Progress::kOpen) {
        WalkString(trie, child, next, call, depth, visit);
      } else {
        Walk(trie, child, levels_[depth], depth + 1, /*special=*/false, nullptr, visit);
      }
    }
  }

  void AddTokens(std::span<const Thread> threads, bool special, const Overruns* only,
                 TokenMask& mask) {
    const TokenTrie& trie = vocabulary_.trie(special);
    Walk(trie, trie.root(), threads, 0, special, only, [&](int32_t token) { Allow(mask, token); });
  }

  void AddText(const Thread& thread, TokenMask& mask) {
    const auto& text = std::get<TextFrame>(thread.frame);
    int64_t steps = mask.size() / 32;
    const auto cached = masks_.Find(*text.set, text.spelling, text.cursor, salt_, steps);
    stepper_.Spend(steps);
    TokenMask corrected = text.excluded.texts.empty() ? TokenMask() : vocabulary_.EmptyMask();
    TokenMask& own = corrected.empty() ? mask : corrected;

    cached->AddInside(text.set->max_length - text.cursor.length, own);
    if (HasCloser(text.spelling)) {
      AddExits(thread, *cached, own);
      if (text.spelling != Spelling::kJson)
        AddTokens({&thread, 1}, /*special=*/true, nullptr, mask);
    } else if (program_.parts[thread.call->part].next != std::vector{Program::kEnd}) {
      for (const bool special : {false, true}) {
        const Overruns& overruns = cached->overruns[special];
        if (!overruns.empty()) AddTokens({&thread, 1}, special, &overruns, own);
      }
    }
    if (corrected.empty()) return;
    DenyExcluded(vocabulary_.trie(/*special=*/false).root(),
                 {.set = text.set,
                  .spelling = text.spelling,
                  .cursor = text.cursor,
                  .excluded = text.excluded},
                 corrected);
    std::ranges::transform(mask, corrected, mask.begin(), std::bit_or());
  }

  // What may follow a text seldom depends on the text, so the tokens that close it are tried
  // together, as if it equalled no other. Those for which that could matter are then tried alone.
  void AddExits(const Thread& thread, const TextMask& cached, TokenMask& mask) {
    if (cached.exits.empty()) return;
    static const auto* const unequal =
        new JsonPtr(std::make_shared<Json>(Json{Json::kString, "\xFF"}));
    const auto& text = std::get<TextFrame>(thread.frame);
    // An XML string may also go on after this closing tag, so each token is tried alone.
    if (text.on_own_lines && text.cursor.phase != TextCursor::kCloser) {
      for (const TextMask::Exit& exit : cached.exits) {
        if (!Read({&thread, 1}, exit.token).empty()) Allow(mask, exit.token);
      }
      return;
    }
    const Call& call = *thread.call;
    Threads closed;
    stepper_.Finish(thread.call, call.records ? *unequal : nullptr, closed);
    if (closed.empty()) return;
    const auto visit = [&](int32_t index) {
      const TextMask::Exit& exit = cached.exits[index];
      const int length = text.cursor.length + exit.length;
      if (length < text.set->min_length || length > text.set->max_length) return;
      const bool depends_on_text = call.records && (call.contested || exit.has_comma);
      if (!depends_on_text || (HasStepsLeft() && !Read({&thread, 1}, exit.token).empty())) {
        Allow(mask, exit.token);
      }
    };
    const TokenTrie& trie = cached.after_closer;
    std::ranges::for_each(trie.values(trie.root()), visit);
    Walk(trie, trie.root(), closed, 0, /*special=*/false, nullptr, visit);
  }

  // Follows the excluded texts through the vocabulary, and takes out the tokens that they rule out.
  void DenyExcluded(const Node& node, const TextFrame& text, TokenMask& mask) {
    const TokenTrie& trie = vocabulary_.trie(/*special=*/false);
    const std::bitset<256> bytes = BytesTowardsExcluded(text);
    stepper_.Spend(node.child_count + text.excluded.texts.size() / 8);
    for (const Node& child : trie.children(node)) {
      if (!bytes[child.byte]) continue;
      TextFrame next = text;
      const Progress progress = next.Read(child.byte, /*records=*/false);
      if (progress == Progress::kRefused) {
        for (const int32_t token : trie.values_below(child)) Deny(mask, token);
      } else if (progress == Progress::kOpen && !next.excluded.texts.empty()) {
        DenyExcluded(child, next, mask);
      }
    }
  }

  const Program& program_;
  const Vocabulary& vocabulary_;
  const TextMaskCache& masks_;
  const std::string_view salt_;
  Stepper stepper_;
  Threads threads_;
  std::deque<Threads> levels_;  // A walk keeps the threads of each depth here.
  int64_t last_step_ = 0;
};

}  // namespace

std::unique_ptr<Matcher> NewProgramMatcher(const Program& program, const Vocabulary& vocabulary,
                                           const TextMaskCache& masks, std::string_view salt) {
  return std::make_unique<ProgramMatcher>(program, vocabulary, masks, salt);
}

}  // namespace nibble::grammar
