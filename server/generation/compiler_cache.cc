#include "server/generation/compiler_cache.h"

#include "server/grammar/compile/compiler.h"

namespace nibble {

void CompilerCache::Equip(ServedModel& model) {
  if (!model.tokenizer) return;
  const std::lock_guard lock(mutex_);
  std::erase_if(compilers_, [](const auto& entry) { return entry.second.expired(); });
  auto& known = compilers_[{model.tokenizer.get(), model.EosTokens()}];
  model.compiler = known.lock();
  if (model.compiler) return;
  known = model.compiler = std::make_shared<ConstraintCompiler>(
      model.tokenizer, model.backend->info().vocabulary_size, model.EosTokens());
}

}  // namespace nibble
