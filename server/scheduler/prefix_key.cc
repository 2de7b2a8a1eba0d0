#include "server/scheduler/prefix_key.h"

#include <openssl/evp.h>

#include <algorithm>
#include <initializer_list>
#include <memory>

#include "base/check.h"

namespace nibble {
namespace {

PrefixKey Sha256(std::initializer_list<std::span<const std::byte>> parts) {
  // Looking the algorithm up takes longer than hashing a page.
  static const EVP_MD* const algorithm = EVP_MD_fetch(nullptr, "SHA256", nullptr);
  const std::unique_ptr<EVP_MD_CTX, decltype(&EVP_MD_CTX_free)> context(EVP_MD_CTX_new(),
                                                                        EVP_MD_CTX_free);
  NIBBLE_CHECK(context && EVP_DigestInit_ex(context.get(), algorithm, nullptr));
  for (const auto part : parts) {
    NIBBLE_CHECK(EVP_DigestUpdate(context.get(), part.data(), part.size()));
  }
  PrefixKey key;
  NIBBLE_CHECK(EVP_DigestFinal_ex(context.get(), key.data(), nullptr));
  return key;
}

// The first byte that is hashed. Without it, a salt could spell out a parent and a page.
constexpr std::byte kSaltTag[] = {std::byte{0}}, kPageTag[] = {std::byte{1}},
                    kGeneratedPageTag[] = {std::byte{2}};

std::vector<std::byte> Identities(std::span<const PromptImage> images) {
  std::vector<std::byte> bytes;
  for (const PromptImage& image : images) {
    const std::array place = {image.position, image.grid.rows, image.grid.columns};
    std::ranges::copy(std::as_bytes(std::span(place)), std::back_inserter(bytes));
    std::ranges::copy(std::as_bytes(std::span(image.digest)), std::back_inserter(bytes));
  }
  return bytes;
}

}  // namespace

PrefixKey DigestOf(std::string_view bytes) { return Sha256({std::as_bytes(std::span(bytes))}); }

std::span<const PromptImage> ImagesOfPage(std::span<const PromptImage> images, int page,
                                          int page_tokens) {
  const auto page_of = [&](const PromptImage& image) { return image.position / page_tokens; };
  return std::ranges::equal_range(images, page, {}, page_of);
}

PrefixKey NextPrefixKey(const PrefixKey& parent, std::span<const TokenId> page,
                        std::span<const PromptImage> images) {
  return Sha256(
      {kPageTag, std::as_bytes(std::span(parent)), std::as_bytes(page), Identities(images)});
}

PrefixKey GeneratedPageKey(const PrefixKey& parent, std::span<const TokenId> page,
                           int prompt_length, std::span<const PromptImage> images) {
  return Sha256({kGeneratedPageTag, std::as_bytes(std::span(&prompt_length, 1)),
                 std::as_bytes(std::span(parent)), std::as_bytes(page), Identities(images)});
}

std::vector<PrefixKey> MakePrefixKeys(std::span<const TokenId> prompt, std::string_view salt,
                                      int page_tokens, std::string_view adapter,
                                      std::span<const PromptImage> images) {
  std::vector<PrefixKey> keys;
  keys.reserve(1 + prompt.size() / page_tokens);
  const PrefixKey weights = Sha256({std::as_bytes(std::span(adapter))});
  keys.push_back(
      Sha256({kSaltTag, std::as_bytes(std::span(weights)), std::as_bytes(std::span(salt))}));
  for (int page = 0; prompt.size() >= page_tokens; ++page, prompt = prompt.subspan(page_tokens)) {
    keys.push_back(NextPrefixKey(keys.back(), prompt.first(page_tokens),
                                 ImagesOfPage(images, page, page_tokens)));
  }
  return keys;
}

}  // namespace nibble
