#include "server/jinja/template.h"

#include "base/status.h"
#include "server/jinja/interpreter.h"
#include "server/jinja/parser.h"

namespace nibble::jinja {

absl::StatusOr<Template> Template::Parse(std::string_view source) {
  if (source.size() > kMaxSourceBytes) {
    return Invalid("it has ", source.size(), " bytes, and the limit is ", kMaxSourceBytes);
  }
  try {
    return Template(std::make_shared<const Program>(ParseProgram(source)));
  } catch (const Error& error) {
    return Invalid("line ", error.line, ": ", error.message);
  }
}

absl::StatusOr<MarkedText> Template::Render(const Dict& variables, int64_t max_steps) const {
  const Budget budget(max_steps);
  Interpreter interpreter(*program_);
  try {
    return interpreter.Run(variables).Release();
  } catch (const Error& error) {
    if (error.cause == Error::kRefusal) return absl::FailedPreconditionError(error.message);
    return absl::Status(error.cause == Error::kLimit ? absl::StatusCode::kResourceExhausted
                                                     : absl::StatusCode::kInvalidArgument,
                        absl::StrCat("line ", interpreter.line(), ": ", error.message));
  }
}

bool Template::Spells(std::string_view text) const {
  return Find(program_->literals, text) != kNowhere;
}

}  // namespace nibble::jinja
