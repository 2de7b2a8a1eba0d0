#include "backend/model/rope_config.h"

#include <algorithm>
#include <climits>
#include <cmath>
#include <string>

#include "backend/model/config.h"

namespace nibble {
namespace {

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

// The nodes of a config that hold one layer's RoPE settings.
struct RopeKeys {
  JsonNode rope, theta;
  double default_theta = 0;
  std::optional<double> default_fraction;  // If set, the type defaults to proportional.
};

absl::StatusOr<RopeKeys> FindRopeKeys(const JsonNode& config, const RopeDefaults& defaults,
                                      bool slides) {
  JsonNode older = config["rope_scaling"], older_theta = config["rope_theta"];
  JsonNode newer = config["rope_parameters"];
  RopeKeys keys{.default_theta = defaults.theta};
  if (defaults.sliding_theta && slides) {
    older = JsonNode();
    older_theta = config["rope_local_base_freq"];
    newer = newer["sliding_attention"];
    keys.default_theta = *defaults.sliding_theta;
  } else if (defaults.sliding_theta) {
    newer = newer["full_attention"];
    if (!newer.present()) keys.default_fraction = defaults.full_fraction;
  }
  keys.rope = older.size() == 0 ? newer : older;
  if (!keys.rope.present() && defaults.parameters != nullptr) {
    ASSIGN_OR_RETURN(keys.rope,
                     JsonNode::Parse(defaults.parameters, "the default rope_parameters"));
  }
  if (keys.rope.Has("full_attention") || keys.rope.Has("sliding_attention")) {
    return keys.rope.Error("must be the same for all layer types for this model_type");
  }
  // Model cards say to add a rope_scaling for long contexts. Doing so must not lose the theta that
  // transformers 5 keeps in rope_parameters.
  keys.theta =
      FirstPresent(keys.rope["rope_theta"], FirstPresent(older_theta, newer["rope_theta"]));
  return keys;
}

// In most families only a proportional rotation may leave part of a head alone. For the other types
// their classes in transformers have no such code, and a checkpoint may rely on code of its own.
absl::StatusOr<int> ReadRotaryDim(const JsonNode& config, const RopeKeys& keys,
                                  std::optional<double> leading_fraction, bool proportional,
                                  int head_dim) {
  constexpr char kKey[] = "partial_rotary_factor";
  JsonNode node = FirstPresent(keys.rope[kKey], config[kKey]);
  // As with the theta, adding a rope_scaling must not hide the partial_rotary_factor in
  // rope_parameters.
  if (leading_fraction) node = FirstPresent(node, config["rope_parameters"][kKey]);
  ASSIGN_OR_RETURN(const double fraction,
                   node.GetOr(keys.default_fraction.value_or(leading_fraction.value_or(1))));
  if (!proportional && !leading_fraction && fraction != 1) {
    return node.Error("must be 1 unless the RoPE type is proportional, but is ", fraction);
  }
  if (!(fraction > 0 && fraction <= 1)) {
    return node.Error("must be above 0 and at most 1, but is ", fraction);
  }
  const int dim = static_cast<int>(fraction * head_dim);
  if (!proportional && (dim == 0 || dim % 2 != 0)) {
    return node.Error("(", fraction, ") must take an even number of a head's ", head_dim,
                      " elements, but takes ", dim);
  }
  return dim / 2 * 2;
}

absl::StatusOr<PositionFactor> ReadQueryFactor(const JsonNode& config, const RopeKeys& keys,
                                               const Rotation& rotation, int period) {
  constexpr char kKey[] = "llama_4_scaling_beta";
  const JsonNode node = FirstPresent(keys.rope[kKey], config["rope_parameters"][kKey]);
  ASSIGN_OR_RETURN(const double beta, node.GetOr(0.0));
  if (!(beta >= 0 && beta <= 100)) return node.Error("must be from 0 to 100, but is ", beta);
  if (beta > 0 && rotation.rotary_dim != rotation.head_dim) {
    return node.Error("is not supported together with a partial_rotary_factor");
  }
  return PositionFactor{static_cast<float>(beta), period};
}

}  // namespace

absl::StatusOr<RopeConfig> ReadRope(const JsonNode& config, const RopeDefaults& defaults,
                                    bool slides, int head_dim, int max_positions) {
  ASSIGN_OR_RETURN(const RopeKeys keys, FindRopeKeys(config, defaults, slides));
  const JsonNode& rope = keys.rope;
  const JsonNode type_node = FirstPresent(rope["rope_type"], rope["type"]);
  ASSIGN_OR_RETURN(const std::string type, type_node.GetOr<std::string>(
                                               keys.default_fraction ? "proportional" : "default"));

  const bool proportional = type == "proportional";
  Rotation rotation{.head_dim = head_dim};
  ASSIGN_OR_RETURN(rotation.rotary_dim,
                   ReadRotaryDim(config, keys, defaults.leading_fraction, proportional, head_dim));
  rotation.pairing_dim = proportional ? head_dim : rotation.rotary_dim;
  ASSIGN_OR_RETURN(rotation.theta, ReadPositive(keys.theta, keys.default_theta));
  ASSIGN_OR_RETURN(const double original_context,
                   ReadCount(FirstPresent(config["original_max_position_embeddings"],
                                          rope["original_max_position_embeddings"]),
                             max_positions, INT_MAX));

  double stretched_context = 0;
  if (type == "linear") {
    rotation.scaling.kind = RopeScaling::Kind::kLinear;
    ASSIGN_OR_RETURN(rotation.scaling.factor, ReadPositive(rope["factor"], std::nullopt));
    stretched_context = original_context * rotation.scaling.factor;
  } else if (proportional) {
    ASSIGN_OR_RETURN(rotation.scaling.factor, ReadPositive(rope["factor"], 1));
    if (rotation.scaling.factor != 1) rotation.scaling.kind = RopeScaling::Kind::kLinear;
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
                           "is default, linear, dynamic, llama3, proportional or yarn");
  }
  if (const absl::Status status = rotation.Validate(); !status.ok()) {
    return rope.Error("is not usable: ", status.message());
  }
  RopeConfig result{
      rotation, static_cast<int>(std::clamp<double>(stretched_context, max_positions, INT_MAX))};
  if (defaults.has_query_factor) {
    ASSIGN_OR_RETURN(result.query_factor,
                     ReadQueryFactor(config, keys, rotation, static_cast<int>(original_context)));
  }
  return result;
}

}  // namespace nibble
