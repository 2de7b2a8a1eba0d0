#pragma once

#include <map>
#include <memory>
#include <mutex>
#include <utility>
#include <vector>

#include "server/generation/served_model.h"

namespace nibble {

// Gives models their compilers of output formats. A compiler indexes the whole vocabulary, so those
// with the same tokenizer and EOS ids share one. Thread-safe.
class CompilerCache {
 public:
  void Equip(ServedModel& model);

 private:
  // A compiler keeps its tokenizer alive, so an address in a live entry is never reused.
  using Key = std::pair<const Tokenizer*, std::vector<TokenId>>;

  std::mutex mutex_;
  std::map<Key, std::weak_ptr<const ConstraintCompiler>> compilers_;
};

}  // namespace nibble
