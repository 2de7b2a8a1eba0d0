#include "server/openai/completion_writer.h"

#include <ctime>
#include <utility>

#include "server/api/json_writer.h"
#include "server/openai/errors.h"

namespace nibble::openai {
namespace {

std::string Identity(const Request& request, const ServedModel& model) {
  const bool chat = request.route == Route::kChat;
  const char* chat_object = request.stream ? "chat.completion.chunk" : "chat.completion";
  JsonWriter json;
  json.Key("id").String(absl::StrCat(chat ? "chatcmpl-" : "cmpl-", request.settings.request_id));
  json.Key("object").String(chat ? chat_object : "text_completion");
  json.Key("created").Int(std::time(nullptr));
  return json.Key("model").String(request.ModelName(model)).Take();
}

void WriteUsage(const Usage& usage, JsonWriter& json) {
  json.BeginObject().Key("prompt_tokens").Int(usage.prompt_tokens);
  json.Key("completion_tokens").Int(usage.generated_tokens);
  json.Key("total_tokens").Int(usage.prompt_tokens + usage.generated_tokens);
  json.Key("prompt_tokens_details").BeginObject().Key("cached_tokens").Int(usage.cached_tokens);
  json.EndObject().EndObject();
}

}  // namespace

CompletionWriter::CompletionWriter(const Request& request, const ServedModel& model)
    : request_(request),
      identity_(Identity(request, model)),
      prompt_counted_(request.prompts.size()) {}

std::string CompletionWriter::Add(int prompt, const Delta& delta, const Generation& from) {
  // The choices need the model's tokenizer, which an adapter may bring with it.
  while (choices_.size() < prompt_counted_.size() * request_.settings.n) {
    choices_.push_back(Choice::Make(request_, from.model(), static_cast<int>(choices_.size())));
  }
  const bool has_output = !delta.token_ids.empty() || delta.completion;
  if (has_output && !prompt_counted_[prompt]) {
    prompt_counted_[prompt] = true;
    const Usage so_far = from.usage();
    usage_.prompt_tokens += so_far.prompt_tokens;
    usage_.cached_tokens += so_far.cached_tokens;
  }
  usage_.generated_tokens += static_cast<int>(delta.token_ids.size());

  Choice& choice = *choices_[prompt * request_.settings.n + delta.index];
  const int64_t bytes_before = choice.bytes();
  choice.Add(delta);
  if (!request_.stream) held_bytes_ += choice.bytes() - bytes_before;
  // Load generators take the first event for the first token.
  if (!request_.stream || !(has_output || request_.echo)) return "";
  std::string events = SseEvent(Object(choice.Take(), request_.continuous_usage));
  if (request_.route != Route::kChat || std::exchange(has_events_, true)) return events;
  // OpenAI's SDK needs the choices to open in order, and counts a later one's first scores twice.
  for (const auto& other : choices_) {
    if (other.get() != &choice)
      events += SseEvent(Object(other->Take(), request_.continuous_usage));
  }
  return events;
}

std::string CompletionWriter::Finish() {
  if (request_.stream) {
    return (request_.include_usage ? SseEvent(Object("", /*usage=*/true)) : "") +
           SseEvent("[DONE]");
  }
  JsonWriter choices;
  for (const auto& choice : choices_) choices.Raw(choice->Take());
  return Object(choices.Take(), /*usage=*/true);
}

std::string CompletionWriter::Fail(const ApiError& error) { return SseEvent(ErrorJson(error)); }

std::string CompletionWriter::Object(std::string_view choices, bool usage) const {
  JsonWriter json;
  json.BeginObject().Raw(identity_).Key("choices").BeginArray().Raw(choices).EndArray();
  json.Key("usage");
  if (usage) {
    WriteUsage(usage_, json);
  } else {
    json.Null();
  }
  return json.EndObject().Take();
}

}  // namespace nibble::openai
