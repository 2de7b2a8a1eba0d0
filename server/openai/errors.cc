#include "server/openai/errors.h"

#include "server/api/json_writer.h"

namespace nibble::openai {

std::string ErrorJson(const ApiError& error) {
  const char* type = error.status >= 500   ? "server_error"
                     : error.status == 429 ? "rate_limit_error"
                                           : "invalid_request_error";
  JsonWriter json;
  json.BeginObject().Key("error").BeginObject();
  json.Key("message").String(error.message).Key("type").String(type);
  json.Key("param").Null().Key("code").StringOrNull(error.code);
  return json.EndObject().EndObject().Take();
}

}  // namespace nibble::openai
