// The fields that mean the same on every route that has them.
#pragma once

#include <optional>
#include <string_view>

#include "server/api/fields.h"
#include "server/generation/request.h"
#include "server/generation/request_defaults.h"

namespace nibble {

// Reads the model, the sampling fields, and the extras that every generating route takes.
absl::Status ReadSettings(Fields& fields, GenerationRequest& settings);
// Reads a count of tokens, and refuses a negative one under the name that its API gives it.
absl::Status ReadTokenCount(const JsonNode& node, std::optional<int>& count);

absl::StatusOr<OutputFormat> SchemaFormat(const JsonNode& schema);
// `node` has a `type` of text, json_object or json_schema. The last finds its schema in `schema`.
absl::Status ReadOutputFormat(const JsonNode& node, const JsonNode& schema,
                              std::optional<OutputFormat>& format);

// The value of --request-defaults, whose keys are those of a chat completion.
absl::StatusOr<RequestDefaults> ParseRequestDefaults(std::string_view text);

}  // namespace nibble
