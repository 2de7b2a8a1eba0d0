#include "server/openai/routes.h"

#include <algorithm>
#include <ctime>
#include <string>

#include "absl/strings/str_format.h"
#include "server/api/call.h"
#include "server/api/json_writer.h"
#include "server/api/text_call.h"
#include "server/generation/random.h"
#include "server/log/log.h"
#include "server/openai/completion_writer.h"
#include "server/openai/errors.h"
#include "server/openai/response_writer.h"
#include "server/openai/tokenize.h"

namespace nibble::openai {
namespace {

// Describes the model `name`, or lists all models if it is empty.
absl::StatusOr<std::string> DescribeModels(const Generator& generator, std::string_view name,
                                           std::time_t created) {
  ASSIGN_OR_RETURN(const ServedModel* model, generator.model());
  const auto describe = [&](std::string_view id) {
    JsonWriter json;
    json.BeginObject().Key("id").String(id).Key("object").String("model");
    json.Key("created").Int(created).Key("owned_by").String("nibble");
    return json.Key("max_model_len").Int(model->backend->capacity().max_context).EndObject().Take();
  };
  if (!name.empty()) {
    if (model->Serves(name)) return describe(name);
    return absl::NotFoundError(absl::StrCat("/v1/models does not list ", Quoted(name)));
  }
  JsonWriter list;
  list.BeginObject().Key("object").String("list").Key("data").BeginArray();
  for (const std::string& id : model->AllNames()) list.Raw(describe(id));
  return list.EndArray().EndObject().Take();
}

HttpResponse FormatError(int status, std::string_view message) {
  return ErrorResponse(ErrorJson,
                       {status, std::string(message), status == 401 ? "invalid_api_key" : ""});
}

}  // namespace

HttpService MakeService(Generator& generator, const Guard& guard, ResponseStore& store) {
  const HttpGetHandler models = [&generator, created = std::time(nullptr)](std::string_view name) {
    const absl::StatusOr<std::string> json = DescribeModels(generator, name, created);
    return json.ok() ? JsonResponse(*json)
                     : ErrorResponse(ErrorJson, ApiError::From(json.status()));
  };
  const auto complete = [&generator](Route route) {
    return GenerationRoute(generator, ErrorJson, [route](std::string_view body, const Caller&) {
      return Exchange::Of<CompletionWriter>(ParseRequest(route, body));
    });
  };
  const auto respond = [&store](std::string_view body, const Caller& caller) {
    return Exchange::Of<ResponseObjectWriter>(ParseResponseRequest(body, caller, store));
  };
  const auto authorize = [&generator, &guard](std::string_view path, std::string_view authorization,
                                              Caller& caller) {
    const bool is_for_tokens = path == "/tokenize" || path == "/detokenize";
    if (!is_for_tokens && !path.starts_with("/v1/")) return absl::OkStatus();
    const absl::Status verdict = guard.Check(caller, authorization);
    const bool generates =
        !is_for_tokens && !path.starts_with("/v1/models") && !path.ends_with("/count_tokens");
    return verdict.ok() || !generates ? verdict : generator.Refuse(caller, "", verdict);
  };
  const auto count = [&generator](const Caller& caller, int status, std::string_view message) {
    // Only these statuses count as refused generations. The others answer input that may not even
    // be HTTP.
    if (status != 413 && status != 429) return;
    const auto code =
        status == 429 ? absl::StatusCode::kResourceExhausted : absl::StatusCode::kInvalidArgument;
    generator
        .Refuse(caller, "",
                LoggableError(code, "a limit of the HTTP port", ": " + std::string(message)))
        .IgnoreError();
  };
  return {.routes = {{"/v1/chat/completions", complete(Route::kChat)},
                     {"/v1/completions", complete(Route::kCompletions)},
                     {"/v1/responses", GenerationRoute(generator, ErrorJson, respond)},
                     {"/v1/models", models},
                     {"/v1/models/", models},
                     {"/tokenize", TextRoute(generator, ErrorJson, Tokenize)},
                     {"/detokenize", TextRoute(generator, ErrorJson, Detokenize)}},
          .format_error = FormatError,
          .new_request_id = [] { return absl::StrFormat("req_%016x", RandomBits()); },
          .on_refusal = count,
          .authorize = authorize};
}

}  // namespace nibble::openai
