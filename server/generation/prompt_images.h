// Gives a conversation's images their tokens in its prompt.
#pragma once

#include <span>
#include <vector>

#include "server/generation/served_model.h"
#include "server/scheduler/prompt_image.h"

namespace nibble {

// Refuses images that the model does not take, or not so many, or not in such a message.
absl::Status CheckImages(const Conversation& chat, const ServedModel& model);

// Replaces the placeholder that the template wrote for each of `files` by the image's tokens. It
// reads only the files' headers. The files must have passed CheckImages.
absl::StatusOr<std::vector<PromptImage>> PlaceImages(std::span<const ImageFile> files,
                                                     const ServedModel& model,
                                                     std::vector<TokenId>& prompt);

// Keeps at most the last `most` tokens. An image that would be cut goes whole.
void KeepLastTokens(int most, std::vector<TokenId>& prompt, std::vector<PromptImage>& images);

}  // namespace nibble
