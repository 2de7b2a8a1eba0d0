// Between the wire's messages and the protocol-neutral types.
#pragma once

#include "base/status.h"
#include "nibble/v1/inference.pb.h"
#include "server/generation/answer.h"
#include "server/generation/request.h"
#include "server/generation/served_model.h"

namespace nibble {

absl::StatusOr<Conversation> FromMessage(const v1::Chat& chat);
absl::StatusOr<GenerationRequest> FromMessage(const v1::GenerateRequest& message);
v1::GenerateResponse ToMessage(const Delta& delta, const ServedModel& model);
v1::ModelInfo Describe(const ServedModel& model);

}  // namespace nibble
