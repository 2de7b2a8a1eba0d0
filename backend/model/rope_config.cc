#include "backend/model/rope_config.h"

#include <algorithm>
#include <climits>
#include <cmath>
#include <string>

#include "backend/model/config.h"

namespace nibble {
namespace {

constexpr double kDefaultTheta = 10000;

JsonNode FirstPresent(const JsonNode& first, const JsonNode& second) {
  return first.present() || !second.present() ? first : second;
}

absl::StatusOr<RopeScaling> ReadLlama3(const JsonNode& rope, double original_context) {
  RopeScaling scaling{.kind = RopeScaling::Kind::kLlama3, .original_context = original_context};
  ASSIGN_OR_RETURN(scaling.factor, ReadPositive(rope["factor"], std::nullopt));
  ASSIGN_OR_RETURN(scaling.low_freq_factor, ReadPositive(rope["low_freq_factor"], std::nullopt));
  ASSIGN_OR_RETURN(scaling.high_freq_factor, ReadPositive(rope["high_freq_factor"], std::nullopt));
  return scaling;
}

absl::StatusOr<RopeScaling> ReadYarn(const JsonNode& rope, double original_context,
                                     int max_positions) {
  RopeScaling scaling{.kind = RopeScaling::Kind::kYarn, .original_context = original_context};
  ASSIGN_OR_RETURN(scaling.factor, ReadPositive(rope["factor"], max_positions / original_context));
  ASSIGN_OR_RETURN(scaling.beta_fast, ReadPositive(rope["beta_fast"], scaling.beta_fast));
  ASSIGN_OR_RETURN(scaling.beta_slow, ReadPositive(rope["beta_slow"], scaling.beta_slow));
  ASSIGN_OR_RETURN(scaling.truncate, rope["truncate"].GetOr(scaling.truncate));
  return scaling;
}

absl::StatusOr<double> ReadYarnMagnitude(const JsonNode& rope, double factor) {
  const auto term = [&](double weight) {
    return 1 + 0.1 * weight * std::log(std::max(factor, 1.0));
  };
  ASSIGN_OR_RETURN(const double mscale, rope["mscale"].GetOr(0.0));
  ASSIGN_OR_RETURN(const double all_dim, rope["mscale_all_dim"].GetOr(0.0));
  const bool ratio = mscale != 0 && all_dim != 0;
  return ReadPositive(rope["attention_factor"], ratio ? term(mscale) / term(all_dim) : term(1));
}

// What transformers' classes for these families have no code for, and a checkpoint may still rely
// on through code of its own.
absl::Status CheckOneWholeRotation(const JsonNode& config, const JsonNode& rope) {
  const JsonNode fraction =
      FirstPresent(rope["partial_rotary_factor"], config["partial_rotary_factor"]);
  ASSIGN_OR_RETURN(const double rotated, fraction.GetOr(1.0));
  if (rotated != 1) return fraction.Error("must be 1 for this model_type, but is ", rotated);
  if (rope.Has("full_attention") || rope.Has("sliding_attention")) {
    return rope.Error("must be the same for all layer types for this model_type");
  }
  return absl::OkStatus();
}

}  // namespace

absl::StatusOr<RopeConfig> ReadRope(const JsonNode& config, int head_dim, int max_positions) {
  const JsonNode older = config["rope_scaling"], newer = config["rope_parameters"];
  const JsonNode& rope = older.size() == 0 ? newer : older;
  RETURN_IF_ERROR(CheckOneWholeRotation(config, rope));

  Rotation rotation{.head_dim = head_dim, .rotary_dim = head_dim, .pairing_dim = head_dim};
  // Model cards say to add a rope_scaling for long contexts. Doing so must not lose the theta that
  // transformers 5 keeps in rope_parameters.
  const JsonNode theta =
      FirstPresent(rope["rope_theta"], FirstPresent(config["rope_theta"], newer["rope_theta"]));
  ASSIGN_OR_RETURN(rotation.theta, ReadPositive(theta, kDefaultTheta));
  ASSIGN_OR_RETURN(const double original_context,
                   ReadCount(FirstPresent(config["original_max_position_embeddings"],
                                          rope["original_max_position_embeddings"]),
                             max_positions, INT_MAX));

  const JsonNode type_node = FirstPresent(rope["rope_type"], rope["type"]);
  ASSIGN_OR_RETURN(const std::string type, type_node.GetOr<std::string>("default"));
  double stretched_context = 0;
  if (type == "linear") {
    rotation.scaling.kind = RopeScaling::Kind::kLinear;
    ASSIGN_OR_RETURN(rotation.scaling.factor, ReadPositive(rope["factor"], std::nullopt));
    stretched_context = original_context * rotation.scaling.factor;
  } else if (type == "llama3") {
    ASSIGN_OR_RETURN(rotation.scaling, ReadLlama3(rope, original_context));
  } else if (type == "yarn") {
    ASSIGN_OR_RETURN(rotation.scaling, ReadYarn(rope, original_context, max_positions));
    ASSIGN_OR_RETURN(rotation.magnitude, ReadYarnMagnitude(rope, rotation.scaling.factor));
    stretched_context = original_context * rotation.scaling.factor;
  } else if (type != "default" && type != "dynamic") {
    // "dynamic" changes nothing up to max_position_embeddings, which stays the limit.
    return type_node.Error("is \"", type,
                           "\", which is not supported; use a model whose RoPE type ",
                           "is default, linear, dynamic, llama3 or yarn");
  }
  if (const absl::Status status = rotation.Validate(); !status.ok()) {
    return rope.Error("is not usable: ", status.message());
  }
  return RopeConfig{
      rotation, static_cast<int>(std::clamp<double>(stretched_context, max_positions, INT_MAX))};
}

}  // namespace nibble
