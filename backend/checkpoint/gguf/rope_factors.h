#pragma once

#include <nlohmann/json_fwd.hpp>
#include <optional>
#include <span>

namespace nibble::gguf {

// The tensor whose elements divide the RoPE frequencies. It is the only one whose values the config
// depends on.
inline constexpr char kRopeFactors[] = "rope_freqs.weight";

// Returns the rope_parameters, without the theta, that divide the frequencies by `factors`: a
// llama3 scaling or a proportional rotation. It returns nothing if neither gives those numbers.
std::optional<nlohmann::json> FitRopeFactors(std::span<const float> factors, double theta);

// Returns the partial_rotary_factor that makes `rotary_dim` elements of a head turn.
double RotaryFraction(int rotary_dim, int head_dim);

}  // namespace nibble::gguf
