#include "server/anthropic/routes.h"

#include <string>
#include <utility>
#include <vector>

#include "server/anthropic/message_writer.h"
#include "server/anthropic/request.h"
#include "server/api/call.h"
#include "server/api/text_call.h"

namespace nibble::anthropic {
namespace {

absl::StatusOr<std::string> CountTokens(std::string_view body, const ServedModel& served) {
  ASSIGN_OR_RETURN(Request request, ParseRequest(body));
  ASSIGN_OR_RETURN(const auto model, served.Find(request.settings.model));
  ASSIGN_OR_RETURN(const std::vector<TokenId> tokens,
                   model->Tokenize(*std::move(request.settings.chat)));
  return absl::StrCat(R"({"input_tokens":)", tokens.size(), "}");
}

}  // namespace

void AddRoutes(Generator& generator, HttpService& service) {
  service.routes["/v1/messages"] =
      GenerationRoute(generator, ErrorJson, [](std::string_view body, const Caller&) {
        return Exchange::Of<MessageWriter>(ParseRequest(body));
      });
  service.routes["/v1/messages/count_tokens"] = TextRoute(generator, ErrorJson, CountTokens);
  service.error_formats["/v1/messages"] = [](int status, std::string_view message) {
    return ErrorResponse(ErrorJson, {status, std::string(message)});
  };
}

}  // namespace nibble::anthropic
