#include "server/grammar/compile/compiler.h"

#include <string>
#include <utility>

#include "server/grammar/limits.h"
#include "server/grammar/lru_cache.h"
#include "server/grammar/match/matcher.h"
#include "server/grammar/match/program.h"
#include "server/text/tokenizer.h"

namespace nibble {
namespace {

using grammar::Program;

// Writes a grammar as a text that no other grammar has. Labels are left out, since only errors
// have them, and errors are not cached.
struct KeyWriter {
  void Write(int64_t number) { absl::StrAppend(&key, number, ","); }
  void Write(std::string_view text) {
    Write(std::ssize(text));
    key += text;
  }
  template <class Item>
  void Write(const std::vector<Item>& items) {
    Write(std::ssize(items));
    for (const Item& item : items) Write(item);
  }
  void Write(const Grammar& grammar) {
    Write(grammar.part.index());
    std::visit(*this, grammar.part);
  }
  template <class... Fields>
  void WriteAll(const Fields&... fields) {
    (Write(fields), ...);
  }

  void operator()(const Grammar::Literal& part) { Write(part.text); }
  void operator()(const Grammar::FreeText& part) { Write(part.without); }
  void operator()(const Grammar::Choices& part) { Write(part.texts); }
  void operator()(const Grammar::Regex& part) { WriteAll(part.pattern, part.except); }
  void operator()(const Grammar::Value& part) {
    WriteAll(part.schema, static_cast<int>(part.notation), part.is_arguments, part.lenient);
  }
  void operator()(const Grammar::Sequence& part) { Write(part.parts); }
  void operator()(const Grammar::AnyOf& part) { Write(part.options); }
  void operator()(const Grammar::Repeat& part) { WriteAll(part.parts, part.least, part.most); }

  std::string key;
};

}  // namespace

// What all of a model's constraints share.
struct ConstraintCompiler::Index {
  explicit Index(grammar::Vocabulary tokens) : vocabulary(std::move(tokens)), masks(vocabulary) {
    // Nearly every format has a plain string, whose masks are therefore made ahead.
    int64_t steps = 0;
    for (const int max_length : {1, grammar::kUnlimited}) {
      for (const auto phase : {grammar::TextCursor::kWhole, grammar::TextCursor::kBackslash}) {
        masks.Find({.max_length = max_length}, grammar::Spelling::kJson, {.phase = phase}, "",
                   steps);
      }
    }
  }

  const grammar::Vocabulary vocabulary;
  const grammar::TextMaskCache masks;
  grammar::LruCache<Program> programs{grammar::kProgramCacheBytes};
};

ConstraintCompiler::ConstraintCompiler(std::shared_ptr<const Tokenizer> tokenizer,
                                       int vocabulary_size, std::vector<int32_t> eos_tokens)
    : tokenizer_(std::move(tokenizer)),
      vocabulary_size_(vocabulary_size),
      eos_tokens_(std::move(eos_tokens)) {}

absl::StatusOr<std::shared_ptr<const Constraint>> ConstraintCompiler::Compile(
    const Grammar& format, const CompileOptions& options) const {
  struct ProgramConstraint final : Constraint {
    std::unique_ptr<Matcher> NewMatcher() const override {
      return grammar::NewProgramMatcher(*program, index->vocabulary, index->masks, salt);
    }

    std::shared_ptr<const Index> index;
    std::shared_ptr<const Program> program;
    std::string salt;
  };

  std::call_once(indexed_, [&] {
    // Ids beyond the tokenizer's are never sampled.
    std::vector<int32_t> eos = eos_tokens_;
    std::erase_if(eos, [&](int32_t token) { return token >= tokenizer_->size(); });
    if (eos.empty()) return;
    index_ =
        std::make_shared<Index>(grammar::Vocabulary(tokenizer_, vocabulary_size_, std::move(eos)));
  });
  if (!index_) return Invalid("this model has no EOS token, with which a formatted answer ends");

  KeyWriter writer;
  writer.WriteAll(options.cache_salt, format);
  auto constraint = std::make_shared<ProgramConstraint>();
  constraint->index = index_;
  constraint->salt = options.cache_salt;
  constraint->program = index_->programs.Find(writer.key);
  if (constraint->program) return constraint;

  grammar::Budget budget(options.quick ? grammar::kQuickCompileSteps : grammar::kMaxCompileSteps,
                         options.cancelled);
  const auto program = CompileProgram(format, index_->vocabulary, budget, !options.quick);
  if (!options.quick && absl::IsResourceExhausted(program.status())) {
    return Invalid(program.status().message());
  }
  RETURN_IF_ERROR(program.status());
  constraint->program = *program;
  index_->programs.Insert(std::move(writer.key), constraint->program, constraint->program->bytes);
  return constraint;
}

Grammar Grammar::Of(const OutputFormat& format) {
  if (const auto* json = std::get_if<JsonSchemaFormat>(&format)) return Value{json->schema};
  if (const auto* list = std::get_if<ChoiceFormat>(&format)) return Choices{list->choices};
  if (const auto* regex = std::get_if<RegexFormat>(&format)) return Regex{regex->pattern};
  return Value{R"({"type": "object"})"};
}

}  // namespace nibble
