// Takes seeded random walks through JSON Schemas, and offers given texts to their masks. It serves
// tests/schemas, bench/constrained.py and bench/schema_coverage.py.
//
//   grammar_walk TOKENIZER_FOLDER WALKS MAX_TOKENS < schemas
//
// For each schema, one to a line, it prints a line of JSON: {"error"}, or else "compile_ms",
// "mask_us" (each token's time to be accepted and to get the next mask) and "answers" (in
// hexadecimal, those that ended in time). A line may also be an array of a schema's text and other
// texts. "passes" then tells which of those the masks allow.
#include <ctime>
#include <iostream>
#include <nlohmann/json.hpp>
#include <optional>
#include <random>
#include <unordered_map>

#include "absl/strings/escaping.h"
#include "backend/checkpoint/folder_checkpoint.h"
#include "kernels/spec/sampling.h"
#include "server/grammar/compile/compiler.h"
#include "server/text/tokenizer.h"

namespace nibble {
namespace {

// The thread's own CPU time, which other work on the machine does not lengthen.
double Microseconds() {
  timespec time;
  clock_gettime(CLOCK_THREAD_CPUTIME_ID, &time);
  return time.tv_sec * 1e6 + time.tv_nsec / 1e3;
}

class Walker {
 public:
  Walker(std::shared_ptr<const Tokenizer> tokenizer, int32_t eos)
      : tokenizer_(std::move(tokenizer)),
        eos_(eos),
        compiler_(tokenizer_, tokenizer_->size(), {eos}) {
    for (int32_t token = 0; token < tokenizer_->size(); ++token) {
      const std::string_view piece = tokenizer_->Piece(token);
      all_.push_back(token);
      if (!tokenizer_->Decode({&token, 1}).empty() || piece == " ") by_piece_[piece] = token;
      if (piece.size() == 1) bytes_.push_back(token);
      if (token == eos || piece.find_first_of("\",]}") != piece.npos) closing_.push_back(token);
    }
  }

  absl::StatusOr<nlohmann::json> Run(const std::string& line, int walks, int max_tokens) {
    std::vector<std::string> texts = {line};
    if (line.starts_with('[')) texts = nlohmann::json::parse(line);
    const double start = Microseconds();
    ASSIGN_OR_RETURN(const auto constraint, compiler_.Compile(Grammar::Value{texts[0]}));
    const double compile_ms = (Microseconds() - start) / 1000;
    std::vector<double> mask_us;
    std::vector<std::string> answers;
    for (int walk = 0; walk < walks; ++walk) {
      ASSIGN_OR_RETURN(const auto text, Walk(*constraint->NewMatcher(), max_tokens, mask_us));
      if (text) answers.push_back(absl::BytesToHexString(*text));
    }
    std::vector<bool> passes;
    for (size_t i = 1; i < texts.size(); ++i) {
      ASSIGN_OR_RETURN(const bool allowed, Passes(*constraint->NewMatcher(), texts[i]));
      passes.push_back(allowed);
    }
    return nlohmann::json{
        {"compile_ms", compile_ms}, {"mask_us", mask_us}, {"answers", answers}, {"passes", passes}};
  }

 private:
  // Cuts the text into tokens at random, but mostly into the longest.
  absl::StatusOr<bool> Passes(Matcher& matcher, std::string_view text) {
    while (true) {
      ASSIGN_OR_RETURN(const TokenMask mask, matcher.NextMask());
      if (text.empty()) return MaskAllows(mask.data(), eos_);
      std::string_view piece = text.substr(0, random_() % 4 == 0 ? 1 + random_() % 3 : 24);
      while (!piece.empty() && !by_piece_.contains(piece)) piece.remove_suffix(1);
      if (piece.empty() || !MaskAllows(mask.data(), by_piece_[piece])) return false;
      RETURN_IF_ERROR(matcher.Accept(by_piece_[piece]));
      text.remove_prefix(piece.size());
    }
  }

  absl::StatusOr<std::optional<std::string>> Walk(Matcher& matcher, int max_tokens,
                                                  std::vector<double>& mask_us) {
    std::string text;
    ASSIGN_OR_RETURN(TokenMask mask, matcher.NextMask());
    for (int count = 0; count < max_tokens; ++count) {
      const int32_t token = Pick(mask);
      if (token == eos_) return text;
      text += tokenizer_->Piece(token);
      const double start = Microseconds();
      RETURN_IF_ERROR(matcher.Accept(token));
      ASSIGN_OR_RETURN(mask, matcher.NextMask());
      mask_us.push_back(Microseconds() - start);
    }
    return std::nullopt;
  }

  // Uniform choices would seldom end a string, or build a character from its bytes.
  int32_t Pick(const TokenMask& mask) {
    const std::vector<int32_t>* kinds[] = {&closing_, &bytes_, &all_, &all_};
    std::vector<int32_t> allowed;
    while (allowed.empty()) {
      for (const int32_t token : *kinds[random_() % std::size(kinds)]) {
        if (MaskAllows(mask.data(), token)) allowed.push_back(token);
      }
    }
    return allowed[random_() % allowed.size()];
  }

  const std::shared_ptr<const Tokenizer> tokenizer_;
  const int32_t eos_;
  const ConstraintCompiler compiler_;
  std::vector<int32_t> closing_, bytes_, all_;
  std::unordered_map<std::string_view, int32_t> by_piece_;  // It has no special token.
  std::mt19937 random_{1};
};

absl::Status Main(const char* folder, int walks, int max_tokens) {
  ASSIGN_OR_RETURN(const std::shared_ptr<const Tokenizer> tokenizer,
                   Tokenizer::Load(FolderCheckpoint(folder)));
  if (!tokenizer->eos_token_id()) return Invalid("tokenizer_config.json names no eos_token");
  Walker walker(tokenizer, *tokenizer->eos_token_id());
  for (std::string line; std::getline(std::cin, line);) {
    const absl::StatusOr<nlohmann::json> result = walker.Run(line, walks, max_tokens);
    std::cout << result.value_or(nlohmann::json{{"error", result.status().ToString()}})
              << std::endl;
  }
  return absl::OkStatus();
}

}  // namespace
}  // namespace nibble

int main(int argc, char** argv) {
  const absl::Status status =
      argc == 4 ? nibble::Main(argv[1], std::atoi(argv[2]), std::atoi(argv[3]))
                : nibble::Invalid("usage: grammar_walk TOKENIZER_FOLDER WALKS MAX_TOKENS");
  if (!status.ok()) std::cerr << status.message() << '\n';
  return status.ok() ? 0 : 1;
}
