#include "server/openai/routes.h"

#include <algorithm>
#include <ctime>
#include <string>

#include "server/log/log.h"
#include "server/openai/call.h"
#include "server/openai/errors.h"
#include "server/openai/json_writer.h"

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
    if (model->Find(name).ok()) return describe(name);
    return absl::NotFoundError(absl::StrCat("/v1/models does not list ", Quoted(name)));
  }
  JsonWriter list;
  list.BeginObject().Key("object").String("list").Key("data").BeginArray();
  for (const std::string& id : model->AllNames()) list.Raw(describe(id));
  return list.EndArray().EndObject().Take();
}

}  // namespace

HttpService MakeService(Generator& generator, const Guard& guard) {
  const HttpGetHandler models = [&generator, created = std::time(nullptr)](std::string_view name) {
    const absl::StatusOr<std::string> json = DescribeModels(generator, name, created);
    return json.ok() ? JsonResponse(*json) : ErrorResponse(json.status());
  };
  const auto generate = [&generator](Route route) -> HttpPostHandler {
    return [&generator, route](std::string_view body, const Caller& caller,
                               const HttpCall::Wake& wake) {
      return StartCall(generator, route, body, caller, wake);
    };
  };
  const auto authorize = [&generator, &guard](std::string_view path, std::string_view authorization,
                                              Caller& caller) -> std::optional<HttpResponse> {
    if (!path.starts_with("/v1/")) return std::nullopt;
    const absl::Status verdict = guard.Check(caller, authorization);
    if (verdict.ok()) return std::nullopt;
    return ErrorResponse(path.starts_with("/v1/models") ? verdict
                                                        : generator.Refuse(caller, "", verdict));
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
  return {
      .routes = {{"/v1/chat/completions", generate(Route::kChat)},
                 {"/v1/completions", generate(Route::kCompletions)},
                 {"/v1/models", models},
                 {"/v1/models/", models}},
      .format_error = [](int status, std::string_view text) { return ErrorResponse(status, text); },
      .on_refusal = count,
      .authorize = authorize};
}

}  // namespace nibble::openai
