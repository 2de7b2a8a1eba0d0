#pragma once

#include <cstdint>
#include <string>

namespace nibble::test {

// The bytes of a safetensors file.
inline std::string Container(const std::string& header, const std::string& data) {
  const uint64_t size = header.size();
  return std::string(reinterpret_cast<const char*>(&size), sizeof size) + header + data;
}

}  // namespace nibble::test
