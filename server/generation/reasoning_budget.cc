#include "server/generation/reasoning_budget.h"

#include <algorithm>
#include <string>
#include <utility>

#include "absl/strings/ascii.h"
#include "server/parse/messages.h"

namespace nibble {
namespace {

constexpr int kWordBits = 32;

// Follows an answer's bytes into and out of its reasoning, by the rules of AnswerParser.
class ReasoningTracker {
 public:
  explicit ReasoningTracker(const ReasoningBudget& budget)
      : budget_(budget), reasoning_(budget.starts_open), in_header_(budget.starts_in_header) {}

  // Once the budget is spent, takes out the tokens that would make a header one of reasoning.
  void BarReopening(TokenMask& mask) const {
    if (!in_header_ || spent_ < budget_.tokens) return;
    for (const auto& [after, token] : budget_.openers) {
      if (recent_.ends_with(after)) mask[token / kWordBits] &= ~(1u << token % kWordBits);
    }
  }

  // The token that must come next, if the budget is spent and the reasoning is still open.
  std::optional<TokenId> Due() const {
    if (!reasoning_ || spent_ < budget_.tokens) return std::nullopt;
    return budget_.closing[closing_tokens_];
  }

  void Accept(TokenId token) {
    closing_tokens_ = Due() == token ? (closing_tokens_ + 1) % budget_.closing.size() : 0;
    if (reasoning_) ++spent_;
    if (budget_.messages != nullptr) return ReadMessages(token);
    for (const char byte : budget_.model->Piece(token)) Read(byte);
  }

 private:
  void ReadMessages(TokenId token) {
    const MessageSyntax& syntax = *budget_.messages;
    const std::string_view piece = budget_.model->Piece(token), end = budget_.syntax.close;
    if (piece.empty()) return;
    if (!in_header_ && (piece == kMessageStart || piece == syntax.channel)) BeginHeader();
    recent_ += piece;
    if (in_header_) {
      bool starved = false;
      Scanner in(recent_, 0, Scanner::Ending::kNotYet, starved);
      const MessageHeader header = ReadHeader(in, syntax, {});
      in_header_ = starved;
      reasoning_ =
          !in_header_ && header.is_reasoning && (header.tool.empty() || !budget_.has_tools);
    } else if (token == budget_.closing.back() && recent_.ends_with(end)) {
      BeginHeader();
    } else if (recent_.size() > end.size()) {
      recent_.erase(0, recent_.size() - end.size());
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
  bool in_header_;      // It matters only in a dialect with headers.
  bool over_ = false;   // No further reasoning can begin.
  std::string recent_;  // The last bytes, as many as the awaited marker has, or a whole header.
  int spent_ = 0;
  size_t closing_tokens_ = 0;  // How many of them have been written.
};

class BudgetMatcher final : public Matcher {
 public:
  BudgetMatcher(const ReasoningTracker& tracker, std::unique_ptr<Matcher> format,
                const TokenMask& any_token)
      : tracker_(tracker), format_(std::move(format)), any_token_(any_token) {}

  absl::StatusOr<TokenMask> NextMask() override {
    ASSIGN_OR_RETURN(TokenMask mask, format_ ? format_->NextMask() : any_token_);
    tracker_.BarReopening(mask);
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
                                           any_token_);
  }

 private:
  ReasoningTracker tracker_;
  const std::unique_ptr<Matcher> format_;  // It may be null.
  const TokenMask& any_token_;
};

// The tokens with which the header of reasoning parts from those of text and of the tools' calls.
// The others stay allowed, so a grammar always has a way on.
std::vector<ReasoningBudget::Opener> FindOpeners(const AnswerForm& form, const ServedModel& model) {
  const std::string_view header = form.dialect.reasoning.open;
  const auto shared_with = [&](std::string_view other) -> size_t {
    return std::ranges::mismatch(header, other).in1 - header.begin();
  };
  const MessageSyntax& syntax = *form.dialect.messages;
  size_t shared = shared_with(syntax.text_header);
  for (const auto& [name, tool] : form.tools) {
    shared = std::max(shared, shared_with(absl::StrCat(" to=", Text(syntax.tool_prefix), name)));
  }
  std::vector<ReasoningBudget::Opener> openers;
  const int tokens = std::min(model.backend->info().vocabulary_size, model.tokenizer->size());
  for (TokenId token = 0; token < tokens; ++token) {
    const std::string_view piece = model.Piece(token);
    for (size_t at = header.find(piece); at <= shared; at = header.find(piece, at + 1)) {
      if (at + piece.size() > shared) openers.push_back({header.substr(0, at), token});
    }
  }
  return openers;
}

class BudgetConstraint final : public Constraint {
 public:
  BudgetConstraint(std::shared_ptr<const Constraint> format, ReasoningBudget budget)
      : format_(std::move(format)), budget_(std::move(budget)) {
    if (format_) return;
    const int rows = budget_.model->backend->info().vocabulary_size;
    const int tokens = std::min(rows, budget_.model->tokenizer->size());
    any_token_.assign(tokens / kWordBits, ~0u);
    any_token_.push_back((1u << tokens % kWordBits) - 1);
    any_token_.resize((rows + kWordBits - 1) / kWordBits);
  }

  std::unique_ptr<Matcher> NewMatcher() const override {
    return std::make_unique<BudgetMatcher>(ReasoningTracker(budget_),
                                           format_ ? format_->NewMatcher() : nullptr, any_token_);
  }

 private:
  const std::shared_ptr<const Constraint> format_;
  const ReasoningBudget budget_;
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
  budget.messages = form.dialect.messages;
  const bool may_reopen = syntax.recurs || budget.messages != nullptr;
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
  budget.starts_in_header = !form.in_reasoning && !form.in_text;
  budget.has_tools = !form.tools.empty();
  if (budget.messages != nullptr) budget.openers = FindOpeners(form, model);
  return std::optional(std::move(budget));
}

std::shared_ptr<const Constraint> WithReasoningBudget(std::shared_ptr<const Constraint> format,
                                                      ReasoningBudget budget) {
  return std::make_shared<BudgetConstraint>(std::move(format), std::move(budget));
}

}  // namespace nibble
