#include "server/generation/answer_text.h"

#include <span>
#include <string>

#include "server/text/decoder.h"

namespace nibble {
namespace {

// A conversation's answer is a text of its own, which does not start with a space. A grammar counts
// that space, though, so there it stays.
std::span<const TokenId> TextBefore(const ValidRequest& request, const AnswerForm& form) {
  const bool is_free = form.kind == AnswerForm::Kind::kFree;
  if (request.chat && !request.chat->continue_final_message && is_free) return {};
  return request.tokens.prompt;
}

}  // namespace

AnswerText::AnswerText(const Tokenizer& tokenizer, const ValidRequest& request,
                       const AnswerForm& form)
    : tokenizer_(tokenizer),
      streams_calls_(request.stream_calls),
      detokenizer_(tokenizer, TextBefore(request, form)),
      stop_strings_(request.stop) {
  const bool scores_text = request.tokens.logprobs && request.logprobs_of_text;
  if (scores_text) scores_.emplace();
  if (scores_text || !form.plain()) parser_.emplace(form);
}

ReleasedParts AnswerText::Push(const ScoredToken& token) {
  ReleasedParts parts;
  const bool was_reasoning = parser_ && parser_->in_reasoning();
  if (parser_ && tokenizer_.decoder().token(token.token).kind == Decoder::Kind::kSkipped) {
    const std::string_view spelling = tokenizer_.Piece(token.token);
    if (scores_) scores_->AddInput(spelling.size());
    parser_->PushControl(spelling, parts);
  } else {
    if (scores_) scores_->AddToken(token);
    Parse(detokenizer_.Push(token.token), parts);
  }
  if (was_reasoning || (parser_ && parser_->in_reasoning())) ++reasoning_tokens_;
  Release(parts, /*flush=*/false);
  return parts;
}

ReleasedParts AnswerText::Finish(bool cut_off) {
  ReleasedParts parts;
  if (!over()) {
    Parse(detokenizer_.Flush(), parts);
    if (parser_) parser_->Finish(parts, cut_off);
  }
  Release(parts, /*flush=*/true);
  return parts;
}

void AnswerText::Parse(const std::string& text, AnswerParts& parts) {
  if (scores_) scores_->AddInput(text.size());
  if (parser_) {
    parser_->Push(text, parts);
  } else {
    parts.text = text;
  }
}

void AnswerText::Release(ReleasedParts& parts, bool flush) {
  parts.text = stop_strings_.Push(parts.text);
  if (flush) parts.text += stop_strings_.Flush();
  if (!streams_calls_) parts.call_pieces.clear();
  if (!scores_) return;
  scores_->AddText(parts.text_sources);
  parts.text_scores = scores_->Release(parts.text.size());
}

}  // namespace nibble
