#include "backend/checkpoint/gguf/tokenizer.h"

#include <algorithm>
#include <nlohmann/json.hpp>
#include <tuple>
#include <utility>

#include "absl/container/flat_hash_set.h"
#include "backend/checkpoint/gguf/vocabulary.h"
#include "backend/checkpoint/tokenizer_stages.h"

namespace nibble::gguf {
namespace {

using nlohmann::json;
using Kind = Vocabulary::Kind;

// Finding a token's merges takes time in proportion to the square of its length.
constexpr size_t kMaxScoredTokenSize = 256;

// What the key `pre` of a byte-level tokenizer stands for.
struct Pre {
  const char* name;
  const char* regex;
  bool splits_digits = false;  // Each digit is a word, whatever the regex says.
  bool is_nfc = false;         // Only new files say so themselves.
  bool is_tiktoken = false;    // A word that is a token needs no merges, and a text needs a BOS.
};
constexpr Pre kPres[] = {
    {.name = "deepseek-r1-qwen", .regex = kQwen2Regex, .is_nfc = true},
    {.name = "gpt-2", .regex = kGpt2Regex},
    {.name = "gpt-4o", .regex = kGpt4oRegex},
    {.name = "llama-bpe", .regex = kLlama3Regex, .is_tiktoken = true},
    {.name = "llama-v3", .regex = kLlama3Regex, .is_tiktoken = true},
    {.name = "llama4", .regex = kGpt4oRegex},
    {.name = "qwen2", .regex = kQwen2Regex, .is_nfc = true},
    {.name = "qwen35", .regex = kQwen35Regex, .is_nfc = true},
    {.name = "refact", .regex = kGpt2Regex, .splits_digits = true},
    // The converter gives this name to some copies of Llama 3's tokenizer.
    {.name = "smaug-bpe", .regex = kLlama3Regex, .is_tiktoken = true},
    {.name = "smollm", .regex = kGpt2Regex, .splits_digits = true},
    {.name = "tekken", .regex = kTekkenRegex, .is_tiktoken = true},
};

// The vocabulary and the merges are written as text, since a json of them would take ten times the
// memory. This throws if `text` is not UTF-8.
std::string Quote(std::string_view text) { return json(text).dump(); }

void AppendItem(std::string& list, const std::string& item) {
  absl::StrAppend(&list, list.empty() ? "" : ",", item);
}

// Builds the documents of one tokenizer. A fault leaves a placeholder, and Run reports it.
class Translator {
 public:
  Translator(const Files& files, const Vocabulary& vocabulary)
      : keys_(files.KeysUnder(kTokenizerKeys)),
        vocabulary_(vocabulary),
        name_("the tokenizer of " + files.name()),
        is_granite_(files.KeysUnder("general.").String("architecture") == "granitemoe") {}

  absl::StatusOr<TokenizerFiles> Run() {
    const std::string_view model = keys_.String("model").value_or("");
    if (model == "gpt2") {
      ByteLevel();
    } else if (model == "llama" || model == "gemma4") {
      ByteFallback(/*by_scores=*/model == "llama");
    } else {
      keys_.Fail("model", "is \"", Escaped(model),
                 "\", but only gpt2, llama and gemma4 are supported");
    }
    for (const char* key : {"normalizer.lowercase", "normalizer.strip_accents",
                            "remove_extra_whitespaces", "add_sep_token", "dna_auto_tags"}) {
      if (keys_.Flag(key, false)) keys_.Fail(key, "is not supported");
    }
    if (constexpr char kMap[] = "precompiled_charsmap"; !keys_.Numbers(kMap).empty()) {
      keys_.Fail(kMap, "is not supported");
    }
    if (keys_.Flag("normalizer.nfc", is_nfc_)) document_["normalizer"] = {{"type", "NFC"}};
    PostProcessor();
    const std::string tokens = Tokens();
    RETURN_IF_ERROR(keys_.status());

    json config = json::object();
    for (const auto& [name, id] : vocabulary_.named) config[name] = vocabulary_.tokens[id].spelling;
    const auto members = [](const json& object) { return object.dump().substr(1); };
    const std::string text = absl::StrCat(R"({"model":{"vocab":{)", tokens, R"(},"merges":[)",
                                          merges_, "],", members(model_), ",", members(document_));
    TokenizerFiles files;
    ASSIGN_OR_RETURN(files.tokenizer, JsonNode::Parse(text, name_));
    ASSIGN_OR_RETURN(files.config, JsonNode::Parse(config.dump(), name_));
    return files;
  }

 private:
  void ByteLevel() {
    const std::string_view name = keys_.String("pre").value_or("");
    const Pre* pre = std::ranges::find(kPres, name, &Pre::name);
    if (pre == std::end(kPres)) {
      std::string supported;
      for (const Pre& each : kPres) absl::StrAppend(&supported, " ", each.name);
      return keys_.Fail("pre", "is \"", Escaped(name),
                        "\", which is not supported; use a file with one of these:", supported);
    }
    document_ = ByteLevelPipeline(nullptr, pre->regex, /*add_prefix_space=*/false);
    // The converter takes Granite 3's tokenizer for Refact's, though it leaves digits together.
    if (pre->splits_digits && !(is_granite_ && name == "refact")) {
      json& steps = document_["pre_tokenizer"]["pretokenizers"];
      steps.insert(steps.begin(), json{{"type", "Digits"}, {"individual_digits", true}});
    }
    is_nfc_ = pre->is_nfc;
    model_["ignore_merges"] = pre->is_tiktoken;
    ListedMerges();
  }

  void ByteFallback(bool by_scores) {
    constexpr char kScheme[] = "metaspace.prepend_scheme";
    const bool adds_space = keys_.Flag("add_space_prefix", by_scores);
    const std::string scheme(keys_.String(kScheme).value_or(adds_space ? "first" : "never"));
    document_ = MetaspacePipeline(Escaped(scheme));
    model_["byte_fallback"] = model_["fuse_unk"] = true;
    // A byte-level model has no such token, whatever the file names: it drops a byte that it lacks.
    if (const auto unknown = vocabulary_.named.find("unk_token");
        unknown != vocabulary_.named.end()) {
      model_["unk_token"] = vocabulary_.tokens[unknown->second].spelling;
    }
    if (by_scores) return MergesFromScores();
    ListedMerges();
  }

  void ListedMerges() {
    if (!keys_.Has("merges")) keys_.Fail("merges", "is missing");
    for (const std::string_view merge : keys_.Strings("merges")) AppendItem(merges_, Quote(merge));
  }

  // The converter gives all tokens one score if the model came without tokenizer.model.
  // SentencePiece numbers them in the order of their scores, but for the runs of spaces, which it
  // merges last.
  std::vector<double> Scores() {
    const std::vector<Vocabulary::Token>& tokens = vocabulary_.tokens;
    std::vector<double> scores = keys_.Numbers("scores");
    if (keys_.Has("scores") && scores.size() != tokens.size()) {
      keys_.Fail("scores", "has ", scores.size(), " items for ", tokens.size(), " tokens");
    }
    scores.resize(tokens.size());
    if (std::ranges::count(scores, scores[0]) < std::ssize(scores)) return scores;
    for (size_t id = 0; id < tokens.size(); ++id) {
      std::string_view rest = tokens[id].spelling;
      while (rest.starts_with(kMetaspace)) rest.remove_prefix(std::size(kMetaspace) - 1);
      scores[id] = -static_cast<double>(rest.empty() ? tokens.size() : id);
    }
    return scores;
  }

  // SentencePiece joins the neighbours whose union has the best score. So every way to cut a token
  // into two tokens is a merge. Among equal scores it joins the leftmost, as a longer left part
  // does.
  void MergesFromScores() {
    const std::vector<Vocabulary::Token>& tokens = vocabulary_.tokens;
    const std::vector<double> scores = Scores();
    absl::flat_hash_set<absl::string_view> pieces;
    for (const Vocabulary::Token& token : tokens) {
      if (token.kind == Kind::kNormal) pieces.insert(Text(token.spelling));
    }
    struct Merge {
      double score;
      absl::string_view left, right;
    };
    std::vector<Merge> merges;
    size_t bytes = 0;
    for (size_t id = 0; id < tokens.size(); ++id) {
      if (tokens[id].kind != Kind::kNormal) continue;
      const absl::string_view whole = Text(tokens[id].spelling);
      if (whole.size() > kMaxScoredTokenSize) {
        return keys_.Fail("tokens", "has a token of ", whole.size(), " bytes, but the limit is ",
                          kMaxScoredTokenSize);
      }
      for (size_t cut = 1; cut < whole.size(); ++cut) {
        const Merge merge{scores[id], whole.substr(0, cut), whole.substr(cut)};
        if (!pieces.contains(merge.left) || !pieces.contains(merge.right)) continue;
        merges.push_back(merge);
        bytes += whole.size();
      }
      if (merges.size() > kMaxListSize || bytes > kMaxHeaderSize) {
        return keys_.Fail("tokens", "implies more merges than a header may hold");
      }
    }
    std::ranges::sort(merges, std::greater(), [](const Merge& merge) {
      return std::tuple(merge.score, merge.left.size(), merge.right.size(), merge.left,
                        merge.right);
    });
    for (const Merge& merge : merges) {
      AppendItem(merges_, json::array({std::string(merge.left), std::string(merge.right)}).dump());
    }
  }

  void PostProcessor() {
    json single = json::array(), special_tokens = json::object();
    const auto add = [&](const std::string& name) {
      if (!vocabulary_.named.contains(name)) {
        return keys_.Fail(name + "_id", "is missing, though add_", name, " is set");
      }
      single.push_back({{"SpecialToken", {{"id", name}}}});
      special_tokens[name]["ids"] = json::array({vocabulary_.named.at(name)});
    };
    if (AddsBos(keys_, vocabulary_)) add("bos_token");
    single.push_back({{"Sequence", {{"id", "A"}}}});
    if (keys_.Flag("add_eos_token", false)) add("eos_token");
    document_["post_processor"] = {
        {"type", "TemplateProcessing"}, {"single", single}, {"special_tokens", special_tokens}};
  }

  // Returns the members of `vocab`. The added tokens are among them, so that they keep their ids.
  std::string Tokens() {
    std::string members;
    absl::flat_hash_set<absl::string_view> seen;
    for (size_t id = 0; id < vocabulary_.tokens.size(); ++id) {
      const Vocabulary::Token& token = vocabulary_.tokens[id];
      if (token.kind == Kind::kUnused) continue;
      if (!seen.insert(Text(token.spelling)).second) {
        keys_.Fail("tokens", "has \"", Escaped(token.spelling), "\" twice");
      }
      AppendItem(members, absl::StrCat(Quote(token.spelling), ":", id));
      if (!token.is_added()) continue;
      document_["added_tokens"].push_back({{"content", token.spelling},
                                           {"special", token.kind != Kind::kAdded},
                                           {"normalized", false}});
    }
    return members;
  }

  Keys keys_;
  const Vocabulary& vocabulary_;
  std::string name_;
  bool is_granite_;
  bool is_nfc_ = false;             // The defaults of their keys.
  json document_ = json::object();  // Without its `model`.
  json model_ = {{"type", "BPE"}};  // Without its `vocab` and `merges`.
  std::string merges_;
};

}  // namespace

bool AddsBos(Keys& keys, const Vocabulary& vocabulary) {
  const bool has_id = vocabulary.named.contains("bos_token");
  const std::string_view model = keys.String("model").value_or("");
  // Early conversions of Gemma 4 say that it takes none, which llama.cpp overrides too.
  if (model == "gemma4" && has_id) return true;
  const Pre* pre = std::ranges::find(kPres, keys.String("pre").value_or(""), &Pre::name);
  const bool by_default = model != "gpt2" || (pre != std::end(kPres) && pre->is_tiktoken);
  return keys.Flag("add_bos_token", by_default && has_id);
}

absl::StatusOr<TokenizerFiles> TranslateTokenizer(const Files& files) {
  ASSIGN_OR_RETURN(const Vocabulary vocabulary, Vocabulary::Read(files));
  if (vocabulary.tokens.empty()) {
    return absl::NotFoundError(absl::StrCat(files.name(), " has no tokenizer"));
  }
  try {
    return Translator(files, vocabulary).Run();
  } catch (const json::type_error&) {
    return Invalid(files.name(), " has a token or a merge that is not UTF-8", kDownloadAgain);
  }
}

}  // namespace nibble::gguf
