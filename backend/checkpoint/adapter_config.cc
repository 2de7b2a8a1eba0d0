#include "backend/checkpoint/adapter_config.h"

#include <algorithm>
#include <cmath>
#include <nlohmann/json.hpp>
#include <regex>
#include <utility>
#include <vector>

#include "backend/checkpoint/folder_checkpoint.h"
#include "backend/model/config.h"

namespace nibble {
namespace {

constexpr int kUsualRankAndAlpha = 8;
constexpr size_t kMaxPatternBytes = 1024;

// Settings that change the forward pass, unless they are false or empty.
constexpr std::pair<const char*, const char*> kVariants[] = {
    {"use_dora", "DoRA"},
    {"use_qalora", "QA-LoRA"},
    {"use_bdlora", "block-diagonal LoRA"},
    {"alora_invocation_tokens", "activated LoRA"},
    {"arrow_config", "routing among adapters"},
    {"kasa_config", "KaSA"},
    {"monteclora_config", "MonteCLoRA"},
    {"lora_bias", "a bias in the adapter"},
    {"fan_in_fan_out", "transposed weights"},
    {"layer_replication", "repeated layers"},
    {"target_parameters", "adapters on experts"},
    {"trainable_token_indices", "single trained tokens"},
};
// With these initializations PEFT modifies the base's weights each time it loads the adapter.
constexpr const char* kChangeTheBase[] = {"pissa", "olora", "corda", "astra", "loftq", "lora_ga"};

bool Contains(std::span<const std::string> files, std::string_view name) {
  return std::ranges::find(files, name) != files.end();
}

absl::Status CheckPlainLora(const JsonNode& file) {
  ASSIGN_OR_RETURN(const std::string type, file["peft_type"].Get<std::string>());
  if (type != "LORA") return file["peft_type"].Error("is \"", type, "\"", kMergeInstead);
  for (const auto& [key, meaning] : kVariants) {
    const nlohmann::json& value = file[key].raw();
    if (!value.empty() && value != false) return file[key].Error("means ", meaning, kMergeInstead);
  }
  const JsonNode start = file["init_lora_weights"];
  const std::string method = start.Get<std::string>().value_or("");
  if (std::ranges::any_of(kChangeTheBase,
                          [&](const char* name) { return method.starts_with(name); })) {
    return start.Error("is \"", method, "\" and so changes the base", kMergeInstead);
  }
  return absl::OkStatus();
}

}  // namespace

// A default rank or alpha, with overrides for the modules whose paths end in a pattern. The first
// pattern that matches wins.
struct AdapterConfig::Patterns {
  template <class ReadValue>
  static absl::StatusOr<std::shared_ptr<const Patterns>> Read(
      const JsonNode& usual, const JsonNode& others, const nlohmann::ordered_json& in_order,
      ReadValue read) {
    auto patterns = std::make_shared<Patterns>();
    ASSIGN_OR_RETURN(patterns->usual, read(usual));
    RETURN_IF_ERROR(others.Members().status());
    for (auto member = in_order.begin(); member != in_order.end(); ++member) {
      const std::string& pattern = member.key();
      const JsonNode node = others[pattern];
      ASSIGN_OR_RETURN(const double value, read(node));
      if (pattern.size() > kMaxPatternBytes)
        return others.Error("has a pattern of over ", kMaxPatternBytes, " bytes");
      try {
        // Without libstdc++'s second option, a pattern such as (.*)* takes exponential time.
        const auto syntax = std::regex::ECMAScript | std::regex_constants::__polynomial;
        patterns->others.emplace_back(std::regex("(.*\\.)?(" + pattern + ")", syntax), value);
      } catch (const std::regex_error&) {
        return node.Error(
            "is under a key that is no regular expression of ECMAScript's, or has a backreference");
      }
    }
    return patterns;
  }

  double Of(const std::string& name) const {
    for (const auto& [pattern, value] : others) {
      if (std::regex_match(name, pattern)) return value;
    }
    return usual;
  }

  double usual = 0;
  std::vector<std::pair<std::regex, double>> others;
};

bool HoldsOnlyAnAdapter(std::span<const std::string> files) {
  const auto is_weights = [](const std::string& name) {
    return name.starts_with("model") && name.ends_with(".safetensors");
  };
  return Contains(files, kAdapterConfigFile) &&
         !(Contains(files, "config.json") && std::ranges::any_of(files, is_weights));
}

absl::Status CheckAdapterFiles(std::span<const std::string> files) {
  if (!Contains(files, kAdapterConfigFile)) {
    return absl::NotFoundError(
        absl::StrCat("there is no ", kAdapterConfigFile, "; use an adapter that PEFT saved"));
  }
  if (Contains(files, kAdapterWeightsFile)) return absl::OkStatus();
  return absl::NotFoundError(absl::StrCat(
      "there is no ", kAdapterWeightsFile,
      Contains(files, "adapter_model.bin")
          ? ", and adapter_model.bin is a PyTorch pickle; load it in PEFT and call save_pretrained"
          : "; use an adapter that PEFT saved"));
}

absl::StatusOr<AdapterConfig> AdapterConfig::Parse(std::string_view text,
                                                   const std::string& source) {
  ASSIGN_OR_RETURN(const JsonNode file, JsonNode::Parse(text, source));
  RETURN_IF_ERROR(CheckPlainLora(file));
  // The order of the patterns matters and JsonNode sorts keys, so the text is parsed a second time.
  auto in_order = nlohmann::ordered_json::parse(text, nullptr, /*allow_exceptions=*/false);
  if (in_order.is_discarded()) return file.Error("has a number that is not finite");
  const auto read_rank = [](const JsonNode& node) {
    return ReadCount(node, kUsualRankAndAlpha, INT_MAX);
  };
  const auto read_alpha = [](const JsonNode& node) { return ReadScale(node, kUsualRankAndAlpha); };
  AdapterConfig config;
  config.file_ = file;
  ASSIGN_OR_RETURN(config.ranks_, Patterns::Read(file["r"], file["rank_pattern"],
                                                 in_order["rank_pattern"], read_rank));
  ASSIGN_OR_RETURN(config.alphas_, Patterns::Read(file["lora_alpha"], file["alpha_pattern"],
                                                  in_order["alpha_pattern"], read_alpha));
  ASSIGN_OR_RETURN(config.rank_stabilized_, file["use_rslora"].GetOr(false));
  return config;
}

absl::StatusOr<AdapterConfig> AdapterConfig::Load(const std::filesystem::path& folder) {
  ASSIGN_OR_RETURN(const std::vector<std::string> files, ListFolder(folder));
  RETURN_IF_ERROR(InContext(folder.string(), CheckAdapterFiles(files)));
  ASSIGN_OR_RETURN(const std::string text, ReadWholeFile(folder / kAdapterConfigFile));
  return Parse(text, folder / kAdapterConfigFile);
}

absl::StatusOr<std::string> AdapterConfig::Base() const {
  ASSIGN_OR_RETURN(const std::string base, file_["base_model_name_or_path"].Get<std::string>());
  ASSIGN_OR_RETURN(const std::string revision, file_["revision"].GetOr<std::string>(""));
  std::error_code ignored;
  // Some versions of Unsloth wrote "unsloth" as the revision.
  return revision.empty() || revision == "unsloth" || std::filesystem::exists(base, ignored)
             ? base
             : base + "@" + revision;
}

AdapterConfig::Module AdapterConfig::Of(const std::string& name) const {
  const double rank = ranks_->Of(name);
  return {static_cast<int>(rank),
          static_cast<float>(alphas_->Of(name) / (rank_stabilized_ ? std::sqrt(rank) : rank))};
}

}  // namespace nibble
