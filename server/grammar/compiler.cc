#include "server/grammar/compiler.h"

#include <xgrammar/compiler.h>
#include <xgrammar/matcher.h>

#include <algorithm>
#include <exception>
#include <functional>
#include <map>
#include <string>
#include <utility>

#include "absl/strings/str_format.h"
#include "server/grammar/limits.h"
#include "server/grammar/preamble.h"
#include "server/grammar/schema.h"
#include "server/grammar/vocabulary.h"
#include "server/text/utf8.h"

namespace nibble {
namespace {

// XGrammar reports its errors by exceptions.
template <class Call>
auto Catching(absl::StatusCode code, Call call) -> decltype(call()) {
  try {
    return call();
  } catch (const std::exception& error) {
    return absl::Status(code, absl::StrCat("XGrammar failed: ", error.what()));
  }
}

// XGrammar decides the syntax. This adds EOS, and keeps the text valid UTF-8, which XGrammar does
// not: it lets encoded surrogates through.
class ValueMatcher final : public Matcher {
 public:
  ValueMatcher(const xgrammar::CompiledGrammar& grammar, const Vocabulary& vocabulary)
      : vocabulary_(vocabulary), matcher_(grammar) {}

  absl::StatusOr<TokenMask> NextMask() override {
    return Catching(absl::StatusCode::kInternal, [&]() -> absl::StatusOr<TokenMask> {
      TokenMask mask = vocabulary_.EmptyMask();
      int64_t words = std::ssize(mask);
      DLTensor tensor{.data = mask.data(),
                      .device = {kDLCPU, 0},
                      .ndim = 1,
                      .dtype = xgrammar::GetBitmaskDLType(),
                      .shape = &words};
      matcher_.FillNextTokenBitmask(&tensor);
      std::ranges::transform(mask, vocabulary_.ValidAfter(unfinished_), mask.begin(),
                             std::bit_and());
      if (matcher_.IsCompleted()) {
        for (const int32_t token : vocabulary_.eos_tokens()) Allow(mask, token);
      }
      if (std::ranges::any_of(mask, std::identity())) return mask;
      return Invalid("the model has no token with which the answer could go on in its format");
    });
  }

  absl::Status Accept(int32_t token) override {
    unfinished_ += vocabulary_.TextOf(token);
    unfinished_.erase(0, ValidUtf8Bytes(unfinished_));
    return Catching(absl::StatusCode::kInternal, [&] {
      if (matcher_.AcceptToken(token)) return absl::OkStatus();
      return absl::InternalError(absl::StrCat("the format does not allow token ", token));
    });
  }

 private:
  const Vocabulary& vocabulary_;
  xgrammar::GrammarMatcher matcher_;
  std::string unfinished_;  // The bytes so far of the last character.
};

class GrammarConstraint final : public Constraint {
 public:
  GrammarConstraint(xgrammar::CompiledGrammar grammar,
                    std::optional<xgrammar::CompiledGrammar> escaped,
                    std::shared_ptr<const Vocabulary> vocabulary,
                    std::shared_ptr<const CompiledPreamble> preamble)
      : grammar_(std::move(grammar)),
        escaped_(std::move(escaped)),
        vocabulary_(std::move(vocabulary)),
        preamble_(std::move(preamble)) {}

  std::unique_ptr<Matcher> NewMatcher() const override {
    return preamble_->Before(
        std::make_unique<ValueMatcher>(grammar_, *vocabulary_),
        escaped_ ? std::make_unique<ValueMatcher>(*escaped_, *vocabulary_) : nullptr);
  }

 private:
  const xgrammar::CompiledGrammar grammar_;
  const std::optional<xgrammar::CompiledGrammar> escaped_;
  const std::shared_ptr<const Vocabulary> vocabulary_;
  const std::shared_ptr<const CompiledPreamble> preamble_;
};

xgrammar::TokenizerInfo Index(const Vocabulary& vocabulary) {
  std::vector<std::string> texts;
  texts.reserve(vocabulary.size());
  for (int32_t token = 0; token < vocabulary.size(); ++token) {
    texts.emplace_back(vocabulary.TextOf(token));
  }
  const std::span<const int32_t> eos = vocabulary.eos_tokens();
  return {texts, xgrammar::VocabType::RAW, vocabulary.size(), std::vector(eos.begin(), eos.end())};
}

absl::StatusOr<std::string> ChoicesAsEbnf(const std::vector<std::string>& choices) {
  if (choices.empty()) return Invalid("there must be at least one choice");
  size_t bytes = 0;
  for (const std::string& choice : choices) bytes += choice.size();
  if (bytes > kMaxLiteralBytes) {
    return Invalid("the choices have ", bytes, " bytes, and the limit is ", kMaxLiteralBytes);
  }
  std::string ebnf = "root ::=";
  for (size_t i = 0; i < choices.size(); ++i) {
    if (choices[i].empty()) return Invalid("choice ", i, " is empty");
    if (ValidUtf8Bytes(choices[i]) < choices[i].size()) {
      return Invalid("choice ", i, " is not valid UTF-8");
    }
    ebnf += i == 0 ? " \"" : " | \"";
    for (std::string_view rest = choices[i]; !rest.empty();) {
      const Utf8Character character = FirstCharacter(rest);
      absl::StrAppendFormat(&ebnf, "\\U%08x", static_cast<uint32_t>(character.code_point));
      rest.remove_prefix(character.bytes);
    }
    ebnf += '"';
  }
  return ebnf;
}

}  // namespace

class ConstraintCompiler::Impl {
 public:
  explicit Impl(Vocabulary vocabulary)
      : vocabulary_(std::make_shared<Vocabulary>(std::move(vocabulary))),
        compiler_(Index(*vocabulary_), /*max_threads=*/1, /*cache_enabled=*/true,
                  kGrammarCacheBytes) {}

  absl::StatusOr<std::shared_ptr<const Constraint>> Compile(
      const OutputFormat& format, const Preamble& preamble,
      const std::optional<ToolCallFormat>& escaped) {
    const auto compile = [&](const auto& kind) {
      return Catching(absl::StatusCode::kInvalidArgument, [&] { return GrammarOf(kind); });
    };
    ASSIGN_OR_RETURN(auto grammar, std::visit(compile, format));
    std::optional<xgrammar::CompiledGrammar> escaped_grammar;
    if (escaped) {
      ASSIGN_OR_RETURN(escaped_grammar, compile(*escaped));
    }
    ASSIGN_OR_RETURN(auto compiled_preamble, Find(preamble));
    return std::make_shared<GrammarConstraint>(std::move(grammar), std::move(escaped_grammar),
                                               vocabulary_, std::move(compiled_preamble));
  }

 private:
  using GrammarOrError = absl::StatusOr<xgrammar::CompiledGrammar>;

  GrammarOrError GrammarOf(const JsonObjectFormat&) {
    return GrammarOf(JsonSchemaFormat{R"({"type": "object"})"});
  }

  GrammarOrError GrammarOf(const ChoiceFormat& format) {
    ASSIGN_OR_RETURN(const std::string ebnf, ChoicesAsEbnf(format.choices));
    return compiler_.CompileGrammar(ebnf);
  }

  GrammarOrError GrammarOf(const RegexFormat&) { return Invalid("regex is not supported"); }

  template <class Format>
  GrammarOrError GrammarOf(const Format& format) {
    ASSIGN_OR_RETURN(const std::string schema, PlainSchema(format));
    return compiler_.CompileJSONSchema(schema, /*any_whitespace=*/true, /*indent=*/std::nullopt,
                                       /*separators=*/std::nullopt, /*strict_mode=*/true,
                                       /*max_whitespace_cnt=*/1);
  }

  absl::StatusOr<std::shared_ptr<const CompiledPreamble>> Find(const Preamble& preamble) {
    const std::lock_guard lock(mutex_);
    std::shared_ptr<const CompiledPreamble>& entry = preambles_[preamble];
    if (!entry) {
      ASSIGN_OR_RETURN(CompiledPreamble compiled, CompiledPreamble::Create(preamble, *vocabulary_));
      entry = std::make_shared<CompiledPreamble>(std::move(compiled));
    }
    return entry;
  }

  const std::shared_ptr<const Vocabulary> vocabulary_;
  xgrammar::GrammarCompiler compiler_;  // Thread-safe, and has the cache.
  std::mutex mutex_;
  // A model has only a few, since they come from its template.
  std::map<Preamble, std::shared_ptr<const CompiledPreamble>> preambles_;
};

ConstraintCompiler::ConstraintCompiler(std::shared_ptr<const Tokenizer> tokenizer,
                                       int vocabulary_size, std::vector<int32_t> eos_tokens)
    : tokenizer_(std::move(tokenizer)),
      vocabulary_size_(vocabulary_size),
      eos_tokens_(std::move(eos_tokens)) {}

ConstraintCompiler::~ConstraintCompiler() = default;

absl::StatusOr<std::shared_ptr<const Constraint>> ConstraintCompiler::Compile(
    const OutputFormat& format, const Preamble& preamble,
    const std::optional<ToolCallFormat>& escaped) const {
  std::call_once(indexed_, [&] {
    // Ids beyond the tokenizer's are never sampled.
    std::vector<int32_t> eos = eos_tokens_;
    std::erase_if(eos, [&](int32_t token) { return token >= tokenizer_->size(); });
    if (eos.empty()) return;
    impl_ = std::make_unique<Impl>(Vocabulary(tokenizer_, vocabulary_size_, std::move(eos)));
  });
  if (!impl_) return Invalid("this model has no EOS token, with which a formatted answer ends");
  return impl_->Compile(format, preamble, escaped);
}

Grammar Grammar::Of(const OutputFormat& format) {
  if (const auto* json = std::get_if<JsonSchemaFormat>(&format)) return Value{json->schema};
  if (const auto* list = std::get_if<ChoiceFormat>(&format)) return Choices{list->choices};
  if (const auto* regex = std::get_if<RegexFormat>(&format)) return Regex{regex->pattern};
  return Value{R"({"type": "object"})"};
}

absl::StatusOr<std::shared_ptr<const Constraint>> ConstraintCompiler::Compile(
    const Grammar&) const {
  return absl::UnimplementedError("grammars are not supported");
}

}  // namespace nibble
