// The stated limits of docs/structured-output.md. They bound the time and memory of compiling.
#pragma once

#include <cstddef>
#include <cstdint>

namespace nibble {

inline constexpr size_t kMaxSchemaBytes = 256 << 10;  // Of all tools together.
inline constexpr int kMaxSchemaDepth = 64;            // Of brackets in its text.
inline constexpr int kMaxSubschemas = 2048;
// Of each object's count of optional properties, added up: their cost grows with its square.
inline constexpr size_t kMaxOptionalSquares = 256 * 256;
// Of choices, or of a schema's property names and enum and const values.
inline constexpr size_t kMaxLiteralBytes = 32 << 10;

inline constexpr int64_t kGrammarCacheBytes = 256 << 20;

}  // namespace nibble
