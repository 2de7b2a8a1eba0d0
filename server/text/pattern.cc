#include "server/text/pattern.h"

#include <oniguruma.h>

#include <utility>

#include "base/check.h"
#include "server/text/utf8.h"

namespace nibble {
namespace {

const OnigUChar* Bytes(std::string_view text) {
  return reinterpret_cast<const OnigUChar*>(text.data());
}

std::string ErrorText(int code, OnigErrorInfo* info) {
  OnigUChar message[ONIG_MAX_ERROR_MESSAGE_LEN];
  const int length = onig_error_code_to_str(message, code, info);
  return {message, message + length};
}

void InitializeOniguruma() {
  static const bool initialized = [] {
    OnigEncoding encodings[] = {ONIG_ENCODING_UTF8};
    // Oniguruma's default backtracking limit would refuse a long run of spaces, although the usual
    // patterns backtrack over it only once, in linear time.
    return onig_initialize(encodings, 1) == ONIG_NORMAL &&
           onig_set_retry_limit_in_match(1'000'000'000) == ONIG_NORMAL;
  }();
  NIBBLE_CHECK(initialized);
}

struct FreeRegion {
  void operator()(OnigRegion* region) const { onig_region_free(region, /*free_self=*/1); }
};

}  // namespace

Pattern Pattern::Literal(std::string text) {
  NIBBLE_CHECK(!text.empty());
  Pattern pattern;
  pattern.literal_ = std::move(text);
  return pattern;
}

absl::StatusOr<Pattern> Pattern::Regex(std::string_view expression) {
  InitializeOniguruma();
  OnigRegex regex = nullptr;
  OnigErrorInfo info{};
  const int code = onig_new(&regex, Bytes(expression), Bytes(expression) + expression.size(),
                            ONIG_OPTION_NONE, ONIG_ENCODING_UTF8, ONIG_SYNTAX_DEFAULT, &info);
  if (code != ONIG_NORMAL) return Invalid(ErrorText(code, &info));
  Pattern pattern;
  pattern.regex_.reset(regex, onig_free);
  return pattern;
}

absl::Status Pattern::ForEachMatch(std::string_view text,
                                   absl::FunctionRef<void(size_t, size_t)> report) const {
  if (regex_ == nullptr) {
    for (size_t at = text.find(literal_); at != text.npos;
         at = text.find(literal_, at + literal_.size())) {
      report(at, at + literal_.size());
    }
    return absl::OkStatus();
  }

  const std::unique_ptr<OnigRegion, FreeRegion> region(onig_region_new());
  const OnigUChar* const text_end = Bytes(text) + text.size();
  for (size_t from = 0; from < text.size();) {
    const int begin = onig_search(regex_.get(), Bytes(text), text_end, Bytes(text) + from, text_end,
                                  region.get(), ONIG_OPTION_NONE);
    if (begin == ONIG_MISMATCH) break;
    if (begin < 0) {
      OnigErrorInfo info{};
      return Invalid("the tokenizer cannot split this text: ", ErrorText(begin, &info));
    }
    const size_t end = region->end[0];
    report(begin, end);
    const bool stuck = end == begin && end < text.size();
    from = stuck ? end + FirstCharacter(text.substr(end)).bytes : end;
  }
  return absl::OkStatus();
}

}  // namespace nibble
