#include "server/generation/reasoning_budget.h"

#include <algorithm>
#include <string>
#include <utility>

#include "absl/strings/ascii.h"
#include "server/parse/harmony.h"

namespace nibble {
namespace {

constexpr int kWordBits = 32;

// Follows an answer's bytes into and out of its reasoning, by the rules of AnswerParser.
class ReasoningTracker {
 public:
  explicit ReasoningTracker(const ReasoningBudget& budget)
      : budget_(budget), reasoning_(budget.starts_open), in_header_(!budget.starts_open) {}

  // Whether a header of Harmony names its channel next, and that may no longer be the reasoning's.
  bool BarsAnalysis() const {
    return IsHarmony(budget_.syntax) && in_header_ && spent_ >= budget_.tokens &&
           recent_.ends_with(harmony::kChannel);
  }

  // The token that must come next, if the budget is spent and the reasoning is still open.
  std::optional<TokenId> Due() const {
    if (!reasoning_ || spent_ < budget_.tokens) return std::nullopt;
    return budget_.closing[closing_tokens_];
  }

  void Accept(TokenId token) {
    closing_tokens_ = Due() == token ? (closing_tokens_ + 1) % budget_.closing.size() : 0;
    if (reasoning_) ++spent_;
    if (IsHarmony(budget_.syntax)) return ReadHarmony(token);
    for (const char byte : budget_.model->Piece(token)) Read(byte);
  }

 private:
  void ReadHarmony(TokenId token) {
    const std::string_view piece = budget_.model->Piece(token);
    if (!in_header_ && (piece == harmony::kStart || piece == harmony::kChannel)) BeginHeader();
    recent_ += piece;
    if (in_header_) {
      bool starved = false;
      Scanner in(recent_, 0, Scanner::Ending::kNotYet, starved);
      const harmony::Header header = harmony::ReadHeader(in, {});
      in_header_ = starved;
      reasoning_ = !in_header_ && header.is_analysis && header.tool.empty();
    } else if (token == budget_.closing.back() && recent_.ends_with(harmony::kEnd)) {
      BeginHeader();
    } else if (recent_.size() > harmony::kEnd.size()) {
      recent_.erase(0, recent_.size() - harmony::kEnd.size());
    }
  }

  void BeginHeader() {
    in_header_ = true;
    reasoning_ = false;
    recent_.clear();
  }

  void Read(char byte) {
    if (over_) return;
    const ReasoningSyntax& syntax = budget_.syntax;
    const std::string_view marker = reasoning_ ? syntax.close : syntax.open;
    const bool at_start = !reasoning_ && !syntax.recurs;
    if (at_start && recent_.empty() && absl::ascii_isspace(byte)) return;
    if (recent_.size() == marker.size()) recent_.erase(0, 1);
    recent_ += byte;
    if (recent_ == marker) {
      over_ = reasoning_ && !syntax.recurs;
      reasoning_ = !reasoning_;
      recent_.clear();
    } else if (at_start && !marker.starts_with(recent_)) {
      over_ = true;
    }
  }

  const ReasoningBudget& budget_;
  bool reasoning_;
  bool in_header_;      // Only Harmony has headers.
  bool over_ = false;   // No further reasoning can begin.
  std::string recent_;  // The last bytes, as many as the awaited marker has, or a whole header.
  int spent_ = 0;
  size_t closing_tokens_ = 0;  // How many of them have been written.
};

class BudgetMatcher final : public Matcher {
 public:
  BudgetMatcher(const ReasoningTracker& tracker, std::unique_ptr<Matcher> format,
                const TokenMask& any_token, std::optional<TokenId> analysis)
      : tracker_(tracker), format_(std::move(format)), any_token_(any_token), analysis_(analysis) {}

  absl::StatusOr<TokenMask> NextMask() override {
    ASSIGN_OR_RETURN(TokenMask mask, format_ ? format_->NextMask() : any_token_);
    if (analysis_ && tracker_.BarsAnalysis()) {
      mask[*analysis_ / kWordBits] &= ~(1u << *analysis_ % kWordBits);
    }
    const std::optional<TokenId> due = tracker_.Due();
    if (!due) return mask;
    // A format does not allow the marker inside a character, so there the model goes on.
    const uint32_t bit = mask[*due / kWordBits] & (1u << *due % kWordBits);
    if (bit == 0) return mask;
    std::ranges::fill(mask, 0);
    mask[*due / kWordBits] = bit;
    return mask;
  }

  absl::Status Accept(int32_t token) override {
    tracker_.Accept(token);
    return format_ ? format_->Accept(token) : absl::OkStatus();
  }

  std::unique_ptr<Matcher> Clone() const override {
    return std::make_unique<BudgetMatcher>(tracker_, format_ ? format_->Clone() : nullptr,
                                           any_token_, analysis_);
  }

 private:
  ReasoningTracker tracker_;
  const std::unique_ptr<Matcher> format_;  // It may be null.
  const TokenMask& any_token_;
  const std::optional<TokenId> analysis_;
};

// In Harmony, the token with which the model begins the name of the reasoning's channel.
std::optional<TokenId> AnalysisToken(const ReasoningBudget& budget) {
  if (!IsHarmony(budget.syntax)) return std::nullopt;
  const auto tokens = budget.model->Tokenize(harmony::kAnalysis, /*add_special_tokens=*/false);
  if (!tokens.ok() || tokens->empty() || !budget.model->CheckTokens("", *tokens).ok()) {
    return std::nullopt;
  }
  return tokens->front();
}

class BudgetConstraint final : public Constraint {
 public:
  BudgetConstraint(std::shared_ptr<const Constraint> format, ReasoningBudget budget)
      : format_(std::move(format)), budget_(std::move(budget)), analysis_(AnalysisToken(budget_)) {
    if (format_) return;
    const int rows = budget_.model->backend->info().vocabulary_size;
    const int tokens = std::min(rows, budget_.model->tokenizer->size());
    any_token_.assign(tokens / kWordBits, ~0u);
    any_token_.push_back((1u << tokens % kWordBits) - 1);
    any_token_.resize((rows + kWordBits - 1) / kWordBits);
  }

  std::unique_ptr<Matcher> NewMatcher() const override {
    return std::make_unique<BudgetMatcher>(ReasoningTracker(budget_),
                                           format_ ? format_->NewMatcher() : nullptr, any_token_,
                                           analysis_);
  }

 private:
  const std::shared_ptr<const Constraint> format_;
  const ReasoningBudget budget_;
  const std::optional<TokenId> analysis_;
  TokenMask any_token_;
};

}  // namespace

absl::StatusOr<std::optional<ReasoningBudget>> PlanReasoningBudget(int tokens,
                                                                   const AnswerForm& form,
                                                                   std::string_view prompt,
                                                                   const ServedModel& model) {
  ReasoningBudget budget{tokens, &model, form.dialect.reasoning, form.in_reasoning};
  ReasoningSyntax& syntax = budget.syntax;
  // A string inside a formatted value may spell the opening marker.
  if (form.kind != AnswerForm::Kind::kFree) syntax.recurs = false;
  const bool may_reopen = syntax.recurs || IsHarmony(syntax);
  if (syntax.open.empty() || (ClosesReasoning(prompt, syntax) && !may_reopen)) {
    return std::optional<ReasoningBudget>();
  }
  if (const std::optional<TokenId> token = model.MarkerToken(syntax.close)) {
    budget.closing = {*token};
  } else {
    ASSIGN_OR_RETURN(budget.closing, model.Tokenize(syntax.close, /*add_special_tokens=*/false));
  }
  if (budget.closing.empty()) return Invalid("the tokenizer cannot spell ", Text(syntax.close));
  RETURN_IF_ERROR(model.CheckTokens("the marker that closes reasoning", budget.closing));
  return std::optional(std::move(budget));
}

std::shared_ptr<const Constraint> WithReasoningBudget(std::shared_ptr<const Constraint> format,
                                                      ReasoningBudget budget) {
  return std::make_shared<BudgetConstraint>(std::move(format), std::move(budget));
}

}  // namespace nibble
