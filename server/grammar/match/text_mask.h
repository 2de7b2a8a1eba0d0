// Inside a text most tokens are allowed, and finding which takes a walk over the whole vocabulary.
// The result depends only on the automaton and the cursor, so it is cached.
#pragma once

#include <cstdint>
#include <memory>
#include <string_view>
#include <vector>

#include "server/grammar/limits.h"
#include "server/grammar/lru_cache.h"
#include "server/grammar/match/vocabulary.h"
#include "server/grammar/text/spelling.h"

namespace nibble::grammar {

struct TextMask {
  struct Exit {
    int32_t token;
    int32_t length;  // The token adds this many characters before it closes the text.
    bool has_comma;  // Whether a comma follows the closer.
  };

  // Adds the tokens of `inside` with which the text can be finished in `room` more characters.
  void AddInside(int room, TokenMask& mask) const;

  TokenMask inside;  // These tokens leave the text open.
  // If the text has a maximum length, plane n has bit n of the room that each token needs.
  std::vector<TokenMask> planes;
  int most_room = 0;

  // For a text with a closer, these are the tokens that close it. The trie has what follows the
  // closer in each, and gives indices into `exits`.
  std::vector<Exit> exits;
  TokenTrie after_closer;
  // For a text without one, these are the nodes of the vocabulary's two tries whose tokens cannot
  // stay in the text, but could have left it before. They are in the order of their values.
  std::vector<const TokenTrie::Node*> overruns[2];
};

// It is thread-safe.
class TextMaskCache {
 public:
  explicit TextMaskCache(const Vocabulary& vocabulary) : vocabulary_(vocabulary) {}

  // Only callers with one `salt` share the masks of a pattern, so that timing tells no caller of
  // another's. The work of a miss is added to `steps`.
  std::shared_ptr<const TextMask> Find(const TextSet& set, Spelling spelling, TextCursor cursor,
                                       std::string_view salt, int64_t& steps) const;

 private:
  const Vocabulary& vocabulary_;
  mutable LruCache<TextMask> cache_{kMaskCacheBytes};
};

}  // namespace nibble::grammar
