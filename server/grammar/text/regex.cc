// A pattern becomes a Thompson NFA, and the subset construction makes that deterministic. A
// lookahead is made deterministic by itself. An NFA thread that passes it takes on an obligation: a
// state of the lookahead's automaton, which reads the rest of the text and must accept it.
#include "server/grammar/text/regex.h"

#include <algorithm>
#include <deque>
#include <limits>
#include <map>
#include <utility>

#include "absl/container/flat_hash_map.h"
#include "absl/container/flat_hash_set.h"
#include "base/check.h"
#include "server/grammar/text/regex_parser.h"

namespace nibble::grammar {
namespace {

// Groups the code points into classes that no set of a pattern tells apart.
struct Alphabet {
  Alphabet(const RegexNode& root, Budget& budget) {
    members[Complement({})];
    Collect(root);
    for (const auto& [set, unused] : members) {
      for (const auto& [first, last] : set) starts.insert(starts.end(), {first, last + 1});
    }
    std::ranges::sort(starts);
    starts.erase(std::unique(starts.begin(), starts.end()), starts.end());
    if (!budget.Spend(members.size() * starts.size())) return;
    classes.resize(starts.size() - 1);
    for (const auto& [set, unused] : members) {
      std::map<int, int> split;  // This gives the part of each class that is inside the set.
      ForEachInterval(set,
                      [&](int& of) { of = split.emplace(of, size + split.size()).first->second; });
      size += split.size();
    }
    std::map<int, int> dense;
    for (int& of : classes) of = dense.emplace(of, dense.size()).first->second;
    size = dense.size();
    for (auto& entry : members) {
      entry.second.resize(size);
      ForEachInterval(entry.first, [&](int of) { entry.second[of] = true; });
    }
  }

  void Collect(const RegexNode& node) {
    if (node.kind == RegexNode::kCharacter) members[node.characters];
    if (node.kind == RegexNode::kBoundary) words = &members[WordCharacters()];
    for (const RegexNode& part : node.parts) Collect(part);
  }

  template <class Visit>
  void ForEachInterval(const CharSet& set, Visit visit) {
    for (const auto& [first, last] : set) {
      size_t i = std::ranges::lower_bound(starts, first) - starts.begin();
      for (; starts[i] <= last; ++i) visit(classes[i]);
    }
  }

  std::vector<char32_t> starts;  // Interval i is from starts[i] up to starts[i + 1].
  std::vector<int> classes;      // This gives the class of each interval.
  int size = 1;
  std::map<CharSet, std::vector<bool>> members;  // This tells which classes each set holds.
  const std::vector<bool>* words = nullptr;      // It is null unless the pattern has \b or \B.
};

// A deterministic automaton over an alphabet's classes.
struct Table {
  // From these two states, every text fails and every text matches.
  static constexpr int kFailed = 0, kMatched = 1;

  int start = kFailed;
  std::vector<int> next;  // The index is state * alphabet.size + class.
  std::vector<bool> accepts;
};

// What precedes a position, which is all that ^ and \b ask about.
enum class Before { kNothing, kWord, kOther };

class Determinizer {
 public:
  Determinizer(const Alphabet& alphabet, Budget& budget) : alphabet_(alphabet), budget_(budget) {
    Intern({});
  }

  // With `open_end`, any text may follow the match.
  Table Run(const RegexNode& node, bool open_end, Before before) {
    const int start = Build(node, open_end ? kAnyRest : kAccept);
    std::vector<Threads> subsets = {{}, {{kAnyRest, 0}}};
    absl::flat_hash_map<Threads, int> numbers = {{subsets[0], 0}, {subsets[1], 1}};
    absl::flat_hash_map<std::pair<Threads, Before>, int> closures;
    const auto number = [&](const Threads& moved, Before last) {
      if (moved.empty()) return Table::kFailed;
      budget_.Spend(4 + moved.size());
      const auto [closure, is_new] = closures.try_emplace({moved, last});
      if (is_new) {
        const auto [entry, added] = numbers.emplace(Closure(moved, last), subsets.size());
        if (added) subsets.push_back(entry->first);
        closure->second = entry->second;
      }
      return closure->second;
    };

    Table table{.start = number({{start, 0}}, before)};
    Threads moved;
    for (size_t i = 0; i < subsets.size(); ++i) {
      // NOLINTNEXTLINE(performance-unnecessary-copy-initialization): `number` grows `subsets`.
      const Threads threads = subsets[i];
      if (!budget_.Spend(16 + alphabet_.size * (4 + threads.size()) / 4)) break;
      table.accepts.push_back(std::ranges::any_of(threads, [&](Thread t) { return Accepts(t); }));
      for (int symbol = 0; symbol < alphabet_.size; ++symbol) {
        moved.clear();
        for (const Thread& thread : threads) Move(thread, symbol, moved);
        const bool is_word = alphabet_.words && (*alphabet_.words)[symbol];
        table.next.push_back(number(moved, is_word ? Before::kWord : Before::kOther));
      }
    }
    return table;
  }

 private:
  // A state without a node is a fork, apart from these two.
  static constexpr int kAccept = 0, kAnyRest = 1;
  struct NfaState {
    const RegexNode* node = nullptr;
    const std::vector<bool>* symbols = nullptr;  // It is set if the state reads a character.
    int next = -1, other = -1;
  };
  struct Lookahead {
    Table table;
    bool negated;
  };
  using Obligations = std::vector<std::pair<int, int>>;  // Each is a lookahead and its state.
  using Thread = std::pair<int, int>;  // It is an NFA state and the number of its obligations.
  using Threads = std::vector<Thread>;

  int Add(NfaState state) {
    nfa_.push_back(state);
    return nfa_.size() - 1;
  }

  // Returns the state that matches the node and then goes on to `next`.
  int Build(const RegexNode& node, int next) {
    if (!budget_.Spend(6 + node.characters.size() / 8)) return next;
    switch (node.kind) {
      case RegexNode::kCharacter:
        return Add({&node, &alphabet_.members.at(node.characters), next});
      case RegexNode::kSequence:
        for (size_t i = node.parts.size(); i-- > 0;) next = Build(node.parts[i], next);
        return next;
      case RegexNode::kAlternation: {
        int first = Build(node.parts[0], next);
        for (size_t i = 1; i < node.parts.size(); ++i) {
          first = Add({.next = first, .other = Build(node.parts[i], next)});
        }
        return first;
      }
      case RegexNode::kRepetition: {
        int first = next;
        if (node.most < 0) {
          first = Add({.other = next});
          const int body = Build(node.parts[0], first);
          nfa_[first].next = body;
        }
        for (int i = node.least; i < node.most && budget_.ok(); ++i) {
          first = Add({.next = Build(node.parts[0], first), .other = next});
        }
        for (int i = 0; i < node.least && budget_.ok(); ++i) first = Build(node.parts[0], first);
        return first;
      }
      default:
        return Add({.node = &node, .next = next});
    }
  }

  int Intern(Obligations obligations) {
    budget_.Spend(4 + obligations.size());
    std::ranges::sort(obligations);
    obligations.erase(std::unique(obligations.begin(), obligations.end()), obligations.end());
    const auto [entry, is_new] = obligation_numbers_.emplace(obligations, obligations_.size());
    if (is_new) obligations_.push_back(std::move(obligations));
    return entry->second;
  }

  // Adds an obligation unless it is already met. Returns false if it can no longer be met.
  bool Oblige(int lookahead, int state, Obligations& obligations) const {
    if (state == Table::kFailed) return lookaheads_[lookahead].negated;
    if (state == Table::kMatched) return !lookaheads_[lookahead].negated;
    obligations.emplace_back(lookahead, state);
    return true;
  }

  int LookaheadOf(const RegexNode& node, Before before) {
    const auto found = lookahead_numbers_.find(std::pair(&node, before));
    if (found != lookahead_numbers_.end()) return found->second;
    const RegexNode& body = node.kind == RegexNode::kBoundary ? word_ : node.parts[0];
    const bool after_word = node.kind == RegexNode::kBoundary && before == Before::kWord;
    lookaheads_.push_back({Run(body, /*open_end=*/true, before), node.negated != after_word});
    return lookahead_numbers_[{&node, before}] = lookaheads_.size() - 1;
  }

  // Follows every edge that reads nothing, and returns the threads that read or accept.
  Threads Closure(Threads pending, Before before) {
    Threads closed;
    absl::flat_hash_set<Thread> seen;
    while (!pending.empty() && budget_.Spend(6)) {
      const auto [index, owed] = pending.back();
      pending.pop_back();
      if (index == kAnyRest && owed == 0) return {{kAnyRest, 0}};
      if (!seen.emplace(index, owed).second) continue;
      const NfaState state = nfa_[index];
      if (state.symbols || index <= kAnyRest) {
        closed.emplace_back(index, owed);
      } else if (!state.node) {
        pending.insert(pending.end(), {{state.next, owed}, {state.other, owed}});
      } else if (state.node->kind == RegexNode::kStart) {
        if (before == Before::kNothing) pending.emplace_back(state.next, owed);
      } else {
        const int lookahead = LookaheadOf(*state.node, before);
        Obligations more = obligations_[owed];
        if (Oblige(lookahead, lookaheads_[lookahead].table.start, more)) {
          pending.emplace_back(state.next, Intern(std::move(more)));
        }
      }
    }
    std::ranges::sort(closed);
    return closed;
  }

  void Move(Thread thread, int symbol, Threads& moved) {
    const NfaState& state = nfa_[thread.first];
    if (thread.first == kAccept || (state.symbols && !(*state.symbols)[symbol])) return;
    if (thread.second == 0) return moved.push_back({state.next, 0});
    Obligations left;
    for (const auto& [lookahead, at] : obligations_[thread.second]) {
      const int to = lookaheads_[lookahead].table.next[at * alphabet_.size + symbol];
      if (!Oblige(lookahead, to, left)) return;
    }
    moved.emplace_back(state.next, Intern(std::move(left)));
  }

  bool Accepts(Thread thread) const {
    return thread.first <= kAnyRest &&
           std::ranges::all_of(obligations_[thread.second], [&](std::pair<int, int> obligation) {
             const Lookahead& lookahead = lookaheads_[obligation.first];
             return lookahead.table.accepts[obligation.second] != lookahead.negated;
           });
  }

  const Alphabet& alphabet_;
  Budget& budget_;
  const RegexNode word_{RegexNode::kCharacter, WordCharacters()};
  std::vector<NfaState> nfa_ = {{}, {.next = kAnyRest}};
  std::deque<Lookahead> lookaheads_;
  absl::flat_hash_map<std::pair<const RegexNode*, Before>, int> lookahead_numbers_;
  std::vector<Obligations> obligations_;
  absl::flat_hash_map<Obligations, int> obligation_numbers_;
};

// Turns the classes back into ranges, and numbers the states that the start reaches.
DfaPtr ToDfa(const Table& table, const Alphabet& alphabet, Budget& budget) {
  std::vector<int> order = {table.start}, numbers(table.accepts.size(), -1);
  numbers[table.start] = 0;
  std::vector<Dfa::State> states;
  while (states.size() < order.size()) {
    if (!budget.Spend(8 + alphabet.classes.size() / 4)) return nullptr;
    const int from = order[states.size()];
    std::vector<Dfa::Edge>& edges = states.emplace_back(Dfa::State{{}, table.accepts[from]}).edges;
    for (size_t i = 0; i < alphabet.classes.size(); ++i) {
      const char32_t first = alphabet.starts[i], last = alphabet.starts[i + 1] - 1;
      const int to = table.next[from * alphabet.size + alphabet.classes[i]];
      if (to == Table::kFailed || first == 0xD800) continue;
      if (numbers[to] < 0) {
        numbers[to] = order.size();
        order.push_back(to);
      }
      if (!edges.empty() && edges.back().to == numbers[to] && edges.back().last + 1 == first) {
        edges.back().last = last;
      } else {
        edges.push_back({first, last, numbers[to]});
      }
    }
    budget.Spend(3 * edges.size());
  }
  return std::make_shared<Dfa>(states);
}

}  // namespace

absl::StatusOr<DfaPtr> CompileRegex(std::string_view pattern, Anchoring anchoring, Budget& budget) {
  RegexNode root;
  const bool anywhere = anchoring == Anchoring::kAnywhere;
  if (anywhere) {
    root.parts.push_back({.kind = RegexNode::kRepetition,
                          .parts = {{RegexNode::kCharacter, Complement({})}},
                          .most = -1});
  }
  ASSIGN_OR_RETURN(root.parts.emplace_back(), ParseRegex(pattern, budget));
  const Alphabet alphabet(root, budget);
  RETURN_IF_ERROR(budget.status());
  const Table table = Determinizer(alphabet, budget).Run(root, anywhere, Before::kNothing);
  RETURN_IF_ERROR(budget.status());
  DfaPtr dfa = ToDfa(table, alphabet, budget);
  RETURN_IF_ERROR(budget.status());
  return dfa;
}

DfaPtr BuiltInRegex(std::string_view pattern) {
  Budget unlimited(std::numeric_limits<int64_t>::max());
  absl::StatusOr<DfaPtr> dfa = CompileRegex(pattern, Anchoring::kWhole, unlimited);
  NIBBLE_CHECK(dfa.ok());
  return *std::move(dfa);
}

}  // namespace nibble::grammar
