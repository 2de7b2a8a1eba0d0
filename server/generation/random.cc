#include "server/generation/random.h"

#include <sys/random.h>

#include <random>
#include <string_view>

#include "base/check.h"

namespace nibble {

// Callers see these bits, so they must not be able to predict another caller's from their own.
uint64_t RandomBits() {
  uint64_t bits = 0;
  NIBBLE_CHECK(getrandom(&bits, sizeof bits, 0) == sizeof bits);
  return bits;
}

std::string NewCallId() {
  constexpr std::string_view kAlphabet =
      "0123456789ABCDEFGHIJKLMNOPQRSTUVWXYZabcdefghijklmnopqrstuvwxyz";
  std::string id(9, ' ');
  uint64_t bits = RandomBits();
  for (char& character : id) {
    character = kAlphabet[bits % kAlphabet.size()];
    bits /= kAlphabet.size();
  }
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
