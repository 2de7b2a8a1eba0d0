// The names of pages in the prefix cache. They are cryptographic, so that no caller can make up a
// prompt that is answered from another caller's pages. These functions are thread-safe.
#pragma once

#include <array>
#include <cstdint>
#include <span>
#include <string_view>
#include <vector>

#include "backend/step.h"
#include "server/scheduler/prompt_image.h"

namespace nibble {

// Stands for a salt, an adapter, and every token and image from the start of a sequence to the end
// of one page.
using PrefixKey = std::array<uint8_t, 32>;

// The SHA-256 of the bytes.
PrefixKey DigestOf(std::string_view bytes);

// Those of a prompt's images that begin in its page of that index. All placeholders have one id, so
// only these tell one image's pages from another's.
std::span<const PromptImage> ImagesOfPage(std::span<const PromptImage> images, int page,
                                          int page_tokens);

// The SHA-256 of the key before, one page of tokens and its ImagesOfPage.
PrefixKey NextPrefixKey(const PrefixKey& parent, std::span<const TokenId> page,
                        std::span<const PromptImage> images = {});

// The key of a page with generated tokens, in deterministic mode. They leave other bits in the
// cache than the same tokens would in a prompt, so only a sequence with a prompt of this length
// finds it.
PrefixKey GeneratedPageKey(const PrefixKey& parent, std::span<const TokenId> page,
                           int prompt_length, std::span<const PromptImage> images = {});

// The key of the salt and the adapter alone, and then one for each full page of the prompt. It
// takes time in proportion to the prompt, so call it off the engine's thread. `adapter` is any
// text that stands for one set of weights.
std::vector<PrefixKey> MakePrefixKeys(std::span<const TokenId> prompt, std::string_view salt,
                                      int page_tokens, std::string_view adapter = {},
                                      std::span<const PromptImage> images = {});

}  // namespace nibble
