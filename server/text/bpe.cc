#include "server/text/bpe.h"

#include <algorithm>
#include <cmath>
#include <functional>
#include <nlohmann/json.hpp>

#include "server/text/spelling.h"
#include "server/text/utf8.h"

namespace nibble {
namespace {

// Tables are indexed by id. The largest real vocabularies have 262,144 tokens.
constexpr int64_t kMaxTokenId = (1 << 22) - 1;

using SpellingPair = std::pair<std::string_view, std::string_view>;

// A merge is written as "a b" or as ["a", "b"].
std::optional<SpellingPair> ReadPair(const nlohmann::json& merge) {
  if (merge.is_string()) {
    const std::string_view line = merge.get_ref<const std::string&>();
    const size_t space = line.find(' ');
    if (space == line.npos || space != line.rfind(' ')) return std::nullopt;
    return SpellingPair(line.substr(0, space), line.substr(space + 1));
  }
  if (!merge.is_array() || merge.size() != 2 || !merge[0].is_string() || !merge[1].is_string()) {
    return std::nullopt;
  }
  return SpellingPair(merge[0].get_ref<const std::string&>(),
                      merge[1].get_ref<const std::string&>());
}

absl::Status CheckPlainBpe(const JsonNode& model) {
  // The oldest files name no type.
  ASSIGN_OR_RETURN(const std::string type, model["type"].GetOr<std::string>("BPE"));
  if (type != "BPE") return model.Error("is ", type, ", which is not supported; only BPE is");
  ASSIGN_OR_RETURN(const double dropout, model["dropout"].GetOr(0.0));
  if (dropout != 0) return model["dropout"].Error("is for training; set it to null");
  for (const char* key : {"continuing_subword_prefix", "end_of_word_suffix"}) {
    ASSIGN_OR_RETURN(const std::string affix, model[key].GetOr<std::string>(""));
    if (!affix.empty()) return model[key].Error("is not supported");
  }
  return absl::OkStatus();
}

}  // namespace

absl::StatusOr<Bpe> Bpe::Read(const JsonNode& model) {
  RETURN_IF_ERROR(CheckPlainBpe(model));
  Bpe bpe;
  RETURN_IF_ERROR(bpe.ReadVocabulary(model["vocab"]));
  RETURN_IF_ERROR(bpe.ReadMerges(model["merges"]));
  RETURN_IF_ERROR(bpe.ReadFallbacks(model));
  ASSIGN_OR_RETURN(bpe.ignore_merges_, model["ignore_merges"].GetOr(false));
  return bpe;
}

absl::Status Bpe::ReadVocabulary(const JsonNode& vocabulary) {
  if (!vocabulary.is_object() || vocabulary.raw().empty()) {
    return vocabulary.Error("must map tokens to ids; only BPE tokenizers are supported");
  }
  vocabulary_.reserve(vocabulary.raw().size());
  for (const auto& [spelling, id] : vocabulary.raw().get_ref<const nlohmann::json::object_t&>()) {
    // A float such as 33.0 is a whole number too.
    const double number = id.is_number() ? id.get<double>() : -1;
    if (number < 0 || number > kMaxTokenId || number != std::trunc(number)) {
      return vocabulary[spelling].Error("must be an id from 0 to ", kMaxTokenId);
    }
    vocabulary_.emplace(spelling, static_cast<int32_t>(number));
  }
  for (char32_t code_point = 0; code_point < id_of_character_.size(); ++code_point) {
    std::string character;
    AppendCharacter(code_point, character);
    id_of_character_[code_point] = Find(character).value_or(kNone);
  }
  return absl::OkStatus();
}

absl::Status Bpe::ReadMerges(const JsonNode& merges) {
  if (!merges.is_array()) return merges.Error("must be a list; only BPE tokenizers are supported");
  rank_of_pair_.reserve(merges.raw().size());
  std::string merged;
  for (const nlohmann::json& merge : merges.raw()) {
    // The header of a merges.txt.
    if (merge.is_string() && merge.get_ref<const std::string&>().starts_with("#version")) continue;

    const int32_t rank = merged_id_of_rank_.size();
    const std::optional<SpellingPair> pair = ReadPair(merge);
    if (!pair) return merges.Error("has an entry that is not two tokens, at ", rank);
    merged.assign(pair->first).append(pair->second);
    const std::optional<int32_t> left_id = Find(pair->first);
    const std::optional<int32_t> right_id = Find(pair->second);
    const std::optional<int32_t> merged_id = Find(merged);
    if (!left_id || !right_id || !merged_id) {
      return merges.Error("has ", merge.dump(), ", which needs a token that is not in vocab");
    }
    rank_of_pair_[{*left_id, *right_id}] = rank;
    merged_id_of_rank_.push_back(*merged_id);
  }
  return absl::OkStatus();
}

absl::Status Bpe::ReadFallbacks(const JsonNode& model) {
  ASSIGN_OR_RETURN(const bool byte_fallback, model["byte_fallback"].GetOr(false));
  for (int byte = 0; byte < 256; ++byte) {
    id_of_byte_[byte] = byte_fallback ? Find(ByteToken(byte)).value_or(kNone) : kNone;
  }
  ASSIGN_OR_RETURN(fuse_unknown_, model["fuse_unk"].GetOr(false));
  // Some byte-level files name a token that they lack, and never need it.
  ASSIGN_OR_RETURN(const auto unknown, model["unk_token"].GetOptional<std::string>());
  if (unknown) unknown_id_ = Find(*unknown).value_or(kNone);
  return absl::OkStatus();
}

std::optional<int32_t> Bpe::Find(std::string_view spelling) const {
  const auto entry = vocabulary_.find(Text(spelling));
  if (entry == vocabulary_.end()) return std::nullopt;
  return entry->second;
}

bool Bpe::has_full_byte_fallback() const { return std::ranges::count(id_of_byte_, kNone) == 0; }

int32_t Bpe::Rank(int32_t left_id, int32_t right_id) const {
  const auto entry = rank_of_pair_.find({left_id, right_id});
  return entry == rank_of_pair_.end() ? kNone : entry->second;
}

void Bpe::Encode(std::string_view word, Scratch& scratch, std::vector<int32_t>& ids) const {
  if (const std::optional<int32_t> whole = ignore_merges_ ? Find(word) : std::nullopt) {
    ids.push_back(*whole);
    return;
  }
  SplitIntoSymbols(word, scratch);
  Merge(scratch);
  for (const Scratch::Symbol& symbol : scratch.symbols_) {
    if (symbol.id != kNone) ids.push_back(symbol.id);
  }
}

void Bpe::SplitIntoSymbols(std::string_view word, Scratch& scratch) const {
  std::vector<Scratch::Symbol>& symbols = scratch.symbols_;
  symbols.clear();
  const auto add = [&](int32_t id) {
    const int32_t position = symbols.size();
    symbols.push_back({id, position - 1, position + 1});
  };
  const auto has_byte_token = [&](uint8_t byte) { return id_of_byte_[byte] != kNone; };

  // As in `tokenizers`, an unknown character's token comes after any byte tokens that follow it,
  // and without an unk_token the character is dropped.
  bool unknown_pending = false;
  while (!word.empty()) {
    const Utf8Character character = FirstCharacter(word);
    const std::string_view bytes = word.substr(0, character.bytes);
    word.remove_prefix(character.bytes);
    const int32_t id = character.code_point < id_of_character_.size()
                           ? id_of_character_[character.code_point]
                           : Find(bytes).value_or(kNone);
    if (id != kNone) {
      if (std::exchange(unknown_pending, false)) add(unknown_id_);
      add(id);
    } else if (std::ranges::all_of(bytes, has_byte_token)) {
      for (const uint8_t byte : bytes) add(id_of_byte_[byte]);
    } else if (unknown_id_ != kNone) {
      if (unknown_pending && !fuse_unknown_) add(unknown_id_);
      unknown_pending = true;
    }
  }
  if (unknown_pending) add(unknown_id_);
  if (!symbols.empty()) symbols.back().next = kNone;
}

void Bpe::Merge(Scratch& scratch) const {
  std::vector<Scratch::Symbol>& symbols = scratch.symbols_;
  std::vector<uint64_t>& candidates = scratch.candidates_;
  const auto rank_at = [&](int32_t position) {
    if (position == kNone) return kNone;
    const Scratch::Symbol& left = symbols[position];
    return left.id == kNone || left.next == kNone ? kNone : Rank(left.id, symbols[left.next].id);
  };
  const auto consider = [&](int32_t position) {
    const int32_t rank = rank_at(position);
    if (rank == kNone) return;
    candidates.push_back(static_cast<uint64_t>(rank) << 32 | position);
    std::ranges::push_heap(candidates, std::greater());
  };

  for (size_t position = 0; position < symbols.size(); ++position) consider(position);
  while (!candidates.empty()) {
    std::ranges::pop_heap(candidates, std::greater());
    const int32_t merged_id = merged_id_of_rank_[candidates.back() >> 32];
    const auto position = static_cast<int32_t>(candidates.back());
    candidates.pop_back();

    // A candidate is stale if an earlier merge took either of its symbols.
    const int32_t rank = rank_at(position);
    if (rank == kNone || merged_id_of_rank_[rank] != merged_id) continue;

    Scratch::Symbol& left = symbols[position];
    Scratch::Symbol& right = symbols[left.next];
    left.id = merged_id;
    right.id = kNone;
    left.next = right.next;
    if (left.next != kNone) symbols[left.next].previous = position;
    consider(left.previous);
    consider(position);
  }
}

}  // namespace nibble
