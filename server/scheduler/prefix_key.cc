#include "server/scheduler/prefix_key.h"

#include <openssl/evp.h>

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

}  // namespace

PrefixKey NextPrefixKey(const PrefixKey& parent, std::span<const TokenId> page) {
  return Sha256({kPageTag, std::as_bytes(std::span(parent)), std::as_bytes(page)});
}

PrefixKey GeneratedPageKey(const PrefixKey& parent, std::span<const TokenId> page,
                           int prompt_length) {
  return Sha256({kGeneratedPageTag, std::as_bytes(std::span(&prompt_length, 1)),
                 std::as_bytes(std::span(parent)), std::as_bytes(page)});
}

std::vector<PrefixKey> MakePrefixKeys(std::span<const TokenId> prompt, std::string_view salt,
                                      int page_tokens, std::string_view adapter) {
  std::vector<PrefixKey> keys;
  keys.reserve(1 + prompt.size() / page_tokens);
  const PrefixKey weights = Sha256({std::as_bytes(std::span(adapter))});
  keys.push_back(
      Sha256({kSaltTag, std::as_bytes(std::span(weights)), std::as_bytes(std::span(salt))}));
  for (; prompt.size() >= page_tokens; prompt = prompt.subspan(page_tokens)) {
    keys.push_back(NextPrefixKey(keys.back(), prompt.first(page_tokens)));
  }
  return keys;
}

}  // namespace nibble
