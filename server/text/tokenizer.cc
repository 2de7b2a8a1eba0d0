#include "server/text/tokenizer.h"

#include <spdlog/spdlog.h>

#include <utility>

#include "absl/strings/escaping.h"
#include "backend/checkpoint/checkpoint.h"
#include "base/json_file.h"
#include "server/text/added_tokens.h"
#include "server/text/bpe.h"
#include "server/text/declared_tokens.h"
#include "server/text/decoder.h"
#include "server/text/normalizer.h"
#include "server/text/pipeline.h"
#include "server/text/post_processor.h"
#include "server/text/pre_tokenizer.h"
#include "server/text/token_bound.h"
#include "server/text/utf8.h"

namespace nibble {

// The tokenizer's stages, in the order in which text passes through them.
struct TokenizerParts {
  std::vector<AddedToken> added;
  TokenBound bound;
  AddedTokenMatcher raw_tokens;
  Normalizer normalizer;
  AddedTokenMatcher normalized_tokens;
  PreTokenizer pre_tokenizer;
  Bpe bpe;
  PostProcessor post_processor;
  Decoder decoder;
  std::optional<int32_t> eos_token_id;
  bool split_special_tokens = false;  // Whether a plain prompt's special tokens are text.
};

namespace {

// Oniguruma and the merge list count in 32 bits, and normalizing can triple a text.
constexpr size_t kMaxTextBytes = 256 << 20;

std::vector<Decoder::Token> SpellingsById(const Bpe& bpe, std::span<const AddedToken> added) {
  std::vector<Decoder::Token> tokens(bpe.vocabulary().size());
  const auto set = [&](size_t id, const std::string& spelling, Decoder::Kind kind) {
    if (id >= tokens.size()) tokens.resize(id + 1);
    tokens[id] = {spelling, kind};
  };
  for (const auto& [spelling, id] : bpe.vocabulary()) set(id, spelling, Decoder::Kind::kText);
  for (const AddedToken& token : added) {
    if (token.special) {
      set(token.id, token.content, Decoder::Kind::kSkipped);
    } else {
      set(token.id, token.pattern, Decoder::Kind::kText);
    }
  }
  return tokens;
}

absl::StatusOr<std::optional<int32_t>> ReadEosTokenId(const TokenizerFiles& files, const Bpe& bpe,
                                                      std::span<const AddedToken> added) {
  for (const JsonNode& eos : {files.config["eos_token"], files.special_tokens_map["eos_token"]}) {
    if (!eos.present()) continue;
    ASSIGN_OR_RETURN(const std::string name,
                     (eos.is_object() ? eos["content"] : eos).Get<std::string>());
    for (const AddedToken& token : added) {
      if (token.content == name) return std::optional(token.id);
    }
    if (const std::optional<int32_t> id = bpe.Find(name)) return id;
    const absl::Status unknown =
        eos.Error("\"", absl::Utf8SafeCEscape(name),
                  "\" ends no answer, since the tokenizer has no such token");
    spdlog::warn("{}", std::string(unknown.message()));
  }
  return std::optional<int32_t>();
}

// Encodes one text.
class Encoder {
 public:
  Encoder(const TokenizerParts& parts, const Tokenizer::ControlTokens& controls,
          bool split_special_tokens)
      : parts_(parts), controls_(controls), split_special_tokens_(split_special_tokens) {}

  absl::StatusOr<std::vector<int32_t>> Encode(const MarkedText& text) && {
    if (text.text.size() > kMaxTextBytes) {
      return Invalid("the text has ", text.text.size(), " bytes, and the limit is ", kMaxTextBytes);
    }
    if (const size_t valid = ValidUtf8Bytes(text.text); valid != text.text.size()) {
      return Invalid("the text is not valid UTF-8 at byte ", valid);
    }
    const auto counts = [&](const AddedToken& token, size_t end) {
      if (token.special && split_special_tokens_) return false;
      return !controls_.contains(token.id) || !IsCallers(token, text, end);
    };
    for (const AddedTokenMatcher::Segment& raw : parts_.raw_tokens.Split(text.text, counts)) {
      const size_t begin = raw.text.data() - text.text.data();
      RETURN_IF_ERROR(EncodeBetweenRawTokens(raw.text, text, begin));
      if (raw.token != nullptr) ids_.push_back(raw.token->id);
    }
    return std::move(ids_);
  }

 private:
  // Whether the caller wrote any byte of the token that ends at `end`. A prefix that the normalizer
  // added to the token does not count.
  static bool IsCallers(const AddedToken& token, const MarkedText& text, size_t end) {
    return text.HasCallersText(end - std::min(token.content.size(), token.pattern.size()), end);
  }

  absl::Status EncodeBetweenRawTokens(std::string_view raw, const MarkedText& whole, size_t begin) {
    const std::string normalized = parts_.normalizer.Apply(raw);
    // It is made only if needed, since few control tokens are normalized.
    std::optional<MarkedText> marked;
    const auto counts = [&](const AddedToken& token, size_t end) {
      if (token.special && split_special_tokens_) return false;
      if (!controls_.contains(token.id)) return true;
      if (!marked) marked = parts_.normalizer.Apply(whole.Part(begin, begin + raw.size()));
      return !IsCallers(token, *marked, end);
    };
    const auto encode_word = [this](std::string_view word) { EncodeWord(word); };
    for (const auto& segment : parts_.normalized_tokens.Split(normalized, counts)) {
      RETURN_IF_ERROR(parts_.pre_tokenizer.ForEachWord(segment.text, starts_prompt_, encode_word));
      if (segment.token != nullptr) ids_.push_back(segment.token->id);
      starts_prompt_ = false;
    }
    return absl::OkStatus();
  }

  // A control token may be in the BPE vocabulary too, so merges could build it from a caller's
  // text. Such a token is encoded character by character instead.
  void EncodeWord(std::string_view word) {
    if (controls_.empty()) return parts_.bpe.Encode(word, scratch_, ids_);
    word_ids_.clear();
    parts_.bpe.Encode(word, scratch_, word_ids_);
    for (const int32_t id : word_ids_) {
      if (!controls_.contains(id) || id == parts_.bpe.unknown_id()) {
        ids_.push_back(id);
        continue;
      }
      for (std::string_view rest = parts_.decoder.token(id).bytes; !rest.empty();) {
        const size_t bytes = FirstCharacter(rest).bytes;
        parts_.bpe.Encode(rest.substr(0, bytes), scratch_, ids_);
        rest.remove_prefix(bytes);
      }
    }
  }

  const TokenizerParts& parts_;
  const Tokenizer::ControlTokens& controls_;
  const bool split_special_tokens_;
  Bpe::Scratch scratch_;
  bool starts_prompt_ = true;
  std::vector<int32_t> ids_, word_ids_;
};

}  // namespace

absl::StatusOr<std::unique_ptr<Tokenizer>> Tokenizer::Load(const Checkpoint& checkpoint,
                                                           const Checkpoint* base) {
  ASSIGN_OR_RETURN(const TokenizerFiles files, checkpoint.TokenizerDocuments());
  const absl::StatusOr<JsonNode> model_config = (base != nullptr ? *base : checkpoint).Config();
  if (!absl::IsNotFound(model_config.status())) RETURN_IF_ERROR(model_config.status());
  // `truncation` and `padding` are left over from training; transformers also disregards them.
  const JsonNode& file = files.tokenizer;
  auto parts = std::make_unique<TokenizerParts>();
  ASSIGN_OR_RETURN(parts->bpe, Bpe::Read(file["model"]));
  ASSIGN_OR_RETURN(const JsonNode pipeline,
                   ChoosePipeline(files, model_config.value_or(JsonNode()), parts->bpe));
  ASSIGN_OR_RETURN(parts->normalizer, Normalizer::Read(pipeline["normalizer"]));
  ASSIGN_OR_RETURN(parts->pre_tokenizer, PreTokenizer::Read(pipeline["pre_tokenizer"]));
  ASSIGN_OR_RETURN(const std::vector<AddedToken> added,
                   ReadAddedTokens(files, parts->bpe, parts->normalizer));
  for (const AddedToken& token : added) {
    (token.normalized ? parts->normalized_tokens : parts->raw_tokens).Add(token);
  }
  ASSIGN_OR_RETURN(parts->decoder,
                   Decoder::Read(pipeline["decoder"], SpellingsById(parts->bpe, added)));
  ASSIGN_OR_RETURN(parts->post_processor,
                   PostProcessor::Read(file["post_processor"], parts->decoder.size()));
  ASSIGN_OR_RETURN(parts->eos_token_id, ReadEosTokenId(files, parts->bpe, added));
  ASSIGN_OR_RETURN(parts->split_special_tokens, files.config["split_special_tokens"].GetOr(false));
  parts->bound = TokenBound(parts->normalizer, parts->pre_tokenizer, parts->bpe, added);
  parts->added = added;
  return std::unique_ptr<Tokenizer>(new Tokenizer(std::move(parts)));
}

Tokenizer::Tokenizer(std::unique_ptr<const TokenizerParts> parts) : parts_(std::move(parts)) {}

Tokenizer::~Tokenizer() = default;

absl::StatusOr<std::vector<int32_t>> Tokenizer::Encode(std::string_view text,
                                                       bool add_special_tokens) const {
  ASSIGN_OR_RETURN(
      std::vector<int32_t> ids,
      Encoder(*parts_, {}, parts_->split_special_tokens).Encode(MarkedText{std::string(text)}));
  if (add_special_tokens) AddSpecialTokens(ids);
  return ids;
}

void Tokenizer::AddSpecialTokens(std::vector<int32_t>& ids) const {
  const PostProcessor& around = parts_->post_processor;
  ids.insert(ids.begin(), around.before.begin(), around.before.end());
  ids.insert(ids.end(), around.after.begin(), around.after.end());
}

absl::StatusOr<std::vector<int32_t>> Tokenizer::Encode(const MarkedText& marked,
                                                       const ControlTokens& controls) const {
  return Encoder(*parts_, controls, /*split_special_tokens=*/false).Encode(marked);
}

absl::Status Tokenizer::CheckRoundTrip() const {
  // Vocabularies lack the rare character, so it shows whether byte tokens are decoded.
  for (const std::string text :
       {"a b\n", parts_->bpe.has_full_byte_fallback() ? "\U0002A6A5" : ""}) {
    ASSIGN_OR_RETURN(const std::vector<int32_t> ids, Encode(text, /*add_special_tokens=*/false));
    const std::string decoded = Decode(ids);
    if (decoded == text || decoded == " " + text) continue;  // Some tokenizers add that space.
    return Invalid("tokenizer.json turns \"", absl::Utf8SafeCEscape(text), "\" into \"",
                   absl::Utf8SafeCEscape(decoded),
                   "\": its pre_tokenizer or decoder does not suit its vocabulary. Copy the file "
                   "from the model that this one derives from");
  }
  return absl::OkStatus();
}

int64_t Tokenizer::MinTokens(std::string_view text) const { return parts_->bound.MinTokens(text); }

std::string Tokenizer::Decode(std::span<const int32_t> ids) const {
  return parts_->decoder.Decode(ids);
}

std::string_view Tokenizer::Piece(int32_t id) const { return parts_->decoder.token(id).bytes; }

int32_t Tokenizer::size() const { return parts_->decoder.size(); }

std::optional<int32_t> Tokenizer::eos_token_id() const { return parts_->eos_token_id; }

const std::vector<AddedToken>& Tokenizer::added_tokens() const { return parts_->added; }

const Decoder& Tokenizer::decoder() const { return parts_->decoder; }

}  // namespace nibble
