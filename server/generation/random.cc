#include "server/generation/random.h"

#include <random>
#include <string_view>

namespace nibble {

uint64_t RandomBits() {
  thread_local std::mt19937_64 bits = [] {
    std::random_device device;
    std::seed_seq seed{device(), device(), device(), device()};
    return std::mt19937_64(seed);
  }();
  return bits();
}

std::string NewCallId() {
  constexpr std::string_view kAlphabet =
      "0123456789ABCDEFGHIJKLMNOPQRSTUVWXYZabcdefghijklmnopqrstuvwxyz";
  std::string id(9, ' ');
  for (char& character : id) character = kAlphabet[RandomBits() % kAlphabet.size()];
  return id;
}

uint64_t SeedOfChoice(uint64_t seed, int index) {
  if (index == 0) return seed;
  // Not seed + index, with which callers who count their seeds up would get answers twice.
  std::mt19937_64 bits(seed);
  bits.discard(index);
  return bits();
}

}  // namespace nibble
