#include "server/openai/tokenize.h"

#include <utility>
#include <vector>

#include "server/api/call.h"
#include "server/api/fields.h"
#include "server/api/json_writer.h"
#include "server/openai/chat_request.h"
#include "server/openai/choice.h"
#include "server/text/decoder.h"
#include "server/text/detokenizer.h"

namespace nibble::openai {
namespace {

absl::StatusOr<std::shared_ptr<const ServedModel>> ReadModel(Fields& fields,
                                                             const ServedModel& served) {
  ASSIGN_OR_RETURN(const std::string name, fields.Take("model").GetOr<std::string>(""));
  ASSIGN_OR_RETURN(auto model, served.Find(name));
  RETURN_IF_ERROR(model->CheckHasTokenizer("this route"));
  return model;
}

}  // namespace

absl::StatusOr<std::string> Tokenize(std::string_view body, const ServedModel& served) {
  ASSIGN_OR_RETURN(const JsonNode root, ParseOpenAiBody(body));
  Fields fields(root);
  ASSIGN_OR_RETURN(const auto model, ReadModel(fields, served));
  const bool is_chat = root["messages"].present();
  if (is_chat == root["prompt"].present()) {
    return root.Error("must have exactly one of prompt and messages");
  }
  std::string prompt;
  Conversation chat;
  bool add_special_tokens = !is_chat, wants_names = false;
  if (is_chat) RETURN_IF_ERROR(ReadConversation(fields, chat));
  fields.Read("prompt", prompt);
  fields.Read("add_special_tokens", add_special_tokens);
  fields.Read("return_token_strs", wants_names);
  RETURN_IF_ERROR(fields.status());
  RETURN_IF_ERROR(fields.CheckRest());

  ASSIGN_OR_RETURN(std::vector<TokenId> tokens,
                   is_chat ? model->Tokenize(std::move(chat))
                           : model->tokenizer->Encode(prompt, /*add_special_tokens=*/false));
  if (add_special_tokens) model->tokenizer->AddSpecialTokens(tokens);
  JsonWriter ids, names;
  // The call refuses an answer that has grown past the limit, so the rest need not be written.
  for (size_t at = 0; at < tokens.size() && ids.size() + names.size() <= kMaxWholeAnswerBytes;
       ++at) {
    ids.Int(tokens[at]);
    if (wants_names) names.String(TokenName(tokens[at], *model));
  }
  JsonWriter json;
  json.BeginObject().Key("count").Int(std::ssize(tokens));
  json.Key("max_model_len").Int(model->backend->capacity().max_context);
  json.Key("tokens").ArrayOf(ids).Key("token_strs");
  return (wants_names ? json.ArrayOf(names) : json.Null()).EndObject().Take();
}

absl::StatusOr<std::string> Detokenize(std::string_view body, const ServedModel& served) {
  ASSIGN_OR_RETURN(const JsonNode root, ParseOpenAiBody(body));
  Fields fields(root);
  ASSIGN_OR_RETURN(const auto model, ReadModel(fields, served));
  if (!root["tokens"].present()) return root["tokens"].Error("is missing; it must be a list");
  std::vector<TokenId> tokens;
  fields.Read("tokens", tokens);
  RETURN_IF_ERROR(fields.status());
  RETURN_IF_ERROR(fields.CheckRest());
  RETURN_IF_ERROR(model->CheckTokens("tokens", tokens));

  // Unlike gRPC's Detokenize, vLLM's spells out the special tokens.
  const Tokenizer& tokenizer = *model->tokenizer;
  Detokenizer detokenizer(tokenizer, {});
  std::string text;
  for (size_t at = 0; at < tokens.size() && text.size() <= kMaxWholeAnswerBytes; ++at) {
    const bool special = tokenizer.decoder().token(tokens[at]).kind == Decoder::Kind::kSkipped;
    text += special ? std::string(tokenizer.Piece(tokens[at])) : detokenizer.Push(tokens[at]);
  }
  return JsonWriter()
      .BeginObject()
      .Key("prompt")
      .String(text + detokenizer.Flush())
      .EndObject()
      .Take();
}

}  // namespace nibble::openai
