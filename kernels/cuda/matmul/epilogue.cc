#include "kernels/cuda/matmul/epilogue.h"

namespace nibble::cuda {
namespace {

// Returns the bytes that each token has in y.
size_t OutputPitch(const Epilogue& epilogue, size_t rows) {
  switch (epilogue.kind) {
    case Epilogue::Kind::kBf16:
    case Epilogue::Kind::kResidual:
      return rows * sizeof(Bf16);
    case Epilogue::Kind::kF32:
      return rows * sizeof(float);
    case Epilogue::Kind::kGated:
      return rows / 2 * sizeof(Bf16);
    case Epilogue::Kind::kQkv:
      return sizeof(Bf16) * epilogue.query_heads * epilogue.cache.head_dim;
  }
  __builtin_unreachable();
}

}  // namespace

Epilogue Epilogue::FromToken(size_t first_token, size_t rows) const {
  Epilogue part = *this;
  auto& [its_kind, its_y, its_bias, its_norm, its_gate, its_heads, its_cache, its_positions,
         its_places, its_turns, its_magnitude, its_addend] = part;
  const auto skip = [first_token](auto*& array, size_t width) {
    if (array != nullptr) array += first_token * width;
  };
  its_y = static_cast<std::byte*>(y) + first_token * OutputPitch(*this, rows);
  skip(its_norm.scaled, rows);
  skip(its_norm.squares, rows / kColumnsPerSquare);
  skip(its_positions, 1);
  skip(its_places, 1);
  skip(its_addend, rows);
  return part;
}

}  // namespace nibble::cuda
