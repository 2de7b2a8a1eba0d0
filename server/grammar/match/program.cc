#include "server/grammar/match/program.h"

#include <algorithm>
#include <limits>
#include <map>
#include <tuple>
#include <utility>

#include "server/grammar/limits.h"
#include "server/grammar/schema/compile_schema.h"
#include "server/grammar/text/regex.h"
#include "server/text/utf8.h"

namespace nibble::grammar {
namespace {

using G = Grammar;

// Gives an error whose message is a predicate its subject.
absl::Status About(std::string_view subject, const absl::Status& status) {
  return {status.code(), absl::StrCat(Text(subject), " ", status.message())};
}

std::vector<std::string> Sorted(std::vector<std::string> texts) {
  std::ranges::sort(texts);
  return texts;
}

Syntax SyntaxOf(G::Notation notation) {
  if (notation == G::Notation::kXmlParameters) return Syntax::kXml;
  if (notation == G::Notation::kAtemParameters) return Syntax::kAtem;
  return notation == G::Notation::kGemma ? Syntax::kGemma : Syntax::kJson;
}

// Each Build returns the part that reads a grammar and then goes on to `next`.
class Builder {
 public:
  Builder(const Vocabulary& vocabulary, Budget& budget, bool is_last_try)
      : vocabulary_(vocabulary), budget_(budget), is_last_try_(is_last_try) {}

  absl::StatusOr<std::shared_ptr<const Program>> Run(const Grammar& grammar) {
    RETURN_IF_ERROR(Add({}).status());
    ASSIGN_OR_RETURN(program_->start, Build(grammar, Program::kEnd));
    program_->parts.shrink_to_fit();
    return std::move(program_);
  }

 private:
  absl::StatusOr<int> Add(Program::Part part) {
    const size_t bytes = sizeof part + 32 + part.literal.size() + part.next.size() * sizeof(int);
    if (!layout_.Spend(bytes / 8)) return Invalid("the format has too many parts");
    program_->bytes += bytes;
    part.call.part = program_->parts.size();
    program_->parts.push_back(std::move(part));
    return program_->parts.back().call.part;
  }

  absl::StatusOr<int> Build(const Grammar& grammar, int next) {
    return std::visit([&](const auto& part) { return this->BuildPart(part, next); }, grammar.part);
  }

  absl::StatusOr<int> Build(const std::vector<Grammar>& sequence, int next) {
    for (size_t i = sequence.size(); i-- > 0;) {
      ASSIGN_OR_RETURN(next, Build(sequence[i], next));
    }
    return next;
  }

  absl::StatusOr<int> BuildPart(const G::Literal& literal, int next) {
    return Add({.literal = literal.text, .next = {next}});
  }

  absl::StatusOr<int> BuildPart(const G::Sequence& sequence, int next) {
    return Build(sequence.parts, next);
  }

  absl::StatusOr<int> BuildPart(const G::AnyOf& any, int next) {
    Program::Part fork;
    for (const Grammar& option : any.options) {
      ASSIGN_OR_RETURN(fork.next.emplace_back(), Build(option, next));
    }
    return Add(std::move(fork));
  }

  absl::StatusOr<int> BuildPart(const G::Repeat& repeat, int next) {
    int first = next;
    if (repeat.most == std::numeric_limits<int>::max()) {
      ASSIGN_OR_RETURN(first, Add({.next = {next}}));
      ASSIGN_OR_RETURN(const int body, Build(repeat.parts, first));
      program_->parts[first].next.push_back(body);
    } else {
      for (int i = repeat.least; i < repeat.most; ++i) {
        ASSIGN_OR_RETURN(const int body, Build(repeat.parts, first));
        ASSIGN_OR_RETURN(first, Add({.next = {body, next}}));
      }
    }
    for (int i = 0; i < repeat.least; ++i) {
      ASSIGN_OR_RETURN(first, Build(repeat.parts, first));
    }
    return first;
  }

  // A text or a value is compiled once, however often it is repeated. So are equal values.
  absl::StatusOr<int> BuildPart(const G::Value& value, int next) {
    const ValueRule*& rule =
        values_[{value.label, value.schema, value.notation, value.is_arguments, value.lenient}];
    if (!rule) {
      ASSIGN_OR_RETURN(program_->schemas.emplace_back(), RulesOf(value));
      program_->bytes += program_->schemas.back()->bytes;
      rule = &program_->schemas.back()->values[0];
    }
    return Add({.value = rule, .next = {next}, .call = {.syntax = SyntaxOf(value.notation)}});
  }

  template <class Texts>
  absl::StatusOr<int> BuildPart(const Texts& texts, int next) {
    constexpr bool kIsFree = std::is_same_v<Texts, G::FreeText>;
    const TextSet*& set = texts_[&texts];
    if (!set) {
      ASSIGN_OR_RETURN(const DfaPtr dfa, DfaOf(texts));
      program_->bytes += dfa->bytes();
      set = &program_->texts.emplace_back(TextSet{dfa});
    }
    return Add(
        {.texts = set, .spelling = kIsFree ? Spelling::kBytes : Spelling::kBare, .next = {next}});
  }

  absl::StatusOr<std::unique_ptr<const SchemaRules>> RulesOf(const G::Value& value) {
    // Lenient schemas have a budget apart in the last try, so that they cannot use up the others'.
    Budget& budget = value.lenient && is_last_try_ ? lenient_ : budget_;
    auto rules = CompileSchema(value, budget);
    if (!budget_.ok()) {
      // An error that adds a place to the budget's own is the better one.
      const bool has_place =
          rules.status().code() == budget_.status().code() && rules.status() != budget_.status();
      return has_place ? rules.status() : About(value.label + '#', budget_.status());
    }
    if (rules.ok() || !value.lenient) return rules;
    return CompileSchema({R"({"type": "object"})", value.notation, true}, layout_);
  }

  absl::StatusOr<DfaPtr> DfaOf(const G::FreeText& text) {
    DfaPtr dfa = Dfa::BytesWithout(text.without, budget_);
    if (!budget_.ok()) return About("the format", budget_.status());
    if (dfa->empty()) return Invalid("a marker is empty");
    return dfa;
  }

  absl::StatusOr<DfaPtr> DfaOf(const G::Choices& choices) {
    const std::vector<std::string>& texts = choices.texts;
    if (texts.empty()) return Invalid("there must be at least one choice");
    size_t bytes = 0;
    for (const std::string& text : texts) bytes += text.size();
    if (bytes > kMaxChoicesBytes) {
      return Invalid("the choices have ", bytes, " bytes, and the limit is ", kMaxChoicesBytes);
    }
    if (!budget_.Spend(16 * bytes)) return About("the list of choices", budget_.status());
    for (size_t i = 0; i < texts.size(); ++i) {
      if (texts[i].empty()) return Invalid("choice ", i, " is empty");
      if (ValidUtf8Bytes(texts[i]) < texts[i].size()) {
        return Invalid("choice ", i, " is not valid UTF-8");
      }
      if (!vocabulary_.CanSpell(texts[i])) {
        return Invalid("choice ", i, " has a character that this model's tokens cannot spell");
      }
    }
    DfaPtr dfa = Dfa::List(Sorted(texts), budget_);
    if (!budget_.ok()) return About("the list of choices", budget_.status());
    return dfa;
  }

  absl::StatusOr<DfaPtr> DfaOf(const G::Regex& regex) {
    const absl::StatusOr<DfaPtr> all = CompileRegex(regex.pattern, Anchoring::kWhole, budget_);
    if (!all.ok()) return About("the regex", all.status());
    DfaPtr dfa =
        Dfa::Combine(Dfa::Operation::kIntersection, *all, vocabulary_.spellable(), budget_);
    if (!regex.except.empty()) {
      const DfaPtr except = Dfa::List(Sorted(regex.except), budget_);
      dfa = Dfa::Combine(Dfa::Operation::kDifference, dfa, except, budget_);
    }
    if (!budget_.ok()) return About("the regex", budget_.status());
    if (dfa->empty())
      return Invalid("the regex matches no text that this model's tokens can spell");
    return dfa;
  }

  const Vocabulary& vocabulary_;
  Budget& budget_;
  const bool is_last_try_;
  Budget lenient_{kMaxCompileSteps, [this] { return budget_.IsCancelled(); }};
  Budget layout_{kMaxCompileSteps};  // This pays for the parts, and for schemas that stand in.
  std::shared_ptr<Program> program_ = std::make_shared<Program>();
  using ValueKey = std::tuple<std::string_view, std::string_view, G::Notation, bool, bool>;
  std::map<ValueKey, const ValueRule*> values_;
  std::map<const void*, const TextSet*> texts_;
};

}  // namespace

absl::StatusOr<std::shared_ptr<const Program>> CompileProgram(const Grammar& grammar,
                                                              const Vocabulary& vocabulary,
                                                              Budget& budget, bool is_last_try) {
  return Builder(vocabulary, budget, is_last_try).Run(grammar);
}

}  // namespace nibble::grammar
