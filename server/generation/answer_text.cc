#include "server/generation/answer_text.h"

#include <span>
#include <string>

#include "server/generation/random.h"
#include "server/text/decoder.h"

namespace nibble {
namespace {

// A conversation's answer is a text of its own, which does not start with a space. A grammar counts
// that space, though, so there it stays.
std::span<const TokenId> TextBefore(const ValidRequest& request, const AnswerForm& form) {
  if (request.chat && !request.chat->continue_final_message && !form.exact) return {};
  return request.tokens.prompt;
}

}  // namespace

AnswerText::AnswerText(const Tokenizer& tokenizer, const ValidRequest& request,
                       const AnswerForm& form)
    : tokenizer_(tokenizer),
      one_call_(!request.demands.parallel_tool_calls),
      detokenizer_(tokenizer, TextBefore(request, form)),
      stop_strings_(request.stop) {
  if (!form.plain()) parser_.emplace(form);
}

AnswerParts AnswerText::Push(TokenId token) {
  if (!parser_) return {.text = stop_strings_.Push(detokenizer_.Push(token))};
  AnswerParts parts;
  if (tokenizer_.decoder().token(token).kind == Decoder::Kind::kSkipped) {
    parser_->PushControl(tokenizer_.Piece(token), parts);
  } else {
    parser_->Push(detokenizer_.Push(token), parts);
  }
  Release(parts);
  return parts;
}

AnswerParts AnswerText::Finish(bool cut_off) {
  AnswerParts parts;
  if (over()) return {.text = stop_strings_.Flush()};
  if (parser_) {
    parser_->Push(detokenizer_.Flush(), parts);
    parser_->Finish(parts, cut_off);
  } else {
    parts.text = detokenizer_.Flush();
  }
  Release(parts);
  parts.text += stop_strings_.Flush();
  return parts;
}

void AnswerText::Release(AnswerParts& parts) {
  parts.text = stop_strings_.Push(parts.text);
  if (parts.tool_calls.empty()) return;
  has_calls_ = true;
  if (one_call_) parts.tool_calls.resize(1);
  for (ToolCall& call : parts.tool_calls) call.id = NewCallId();
}

}  // namespace nibble
