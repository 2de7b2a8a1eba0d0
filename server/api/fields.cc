#include "server/api/fields.h"

#include <algorithm>
#include <array>

#include "server/api/json.h"
#include "server/log/log.h"

namespace nibble {
namespace {

// clang-format off

// These concern accounts, storage, speed or a user interface, and not the answer.
constexpr auto kIgnored = std::to_array<std::string_view>({
    // OpenAI. No local model is trained on its verbosity.
    "metadata", "prediction", "prompt_cache_key", "prompt_cache_options", "prompt_cache_retention",
    "safety_identifier", "service_tier", "store", "user", "verbosity",
    // vLLM
    "guided_decoding_backend", "media_io_kwargs", "mm_processor_kwargs", "stream_interval",
    // llama.cpp
    "cache_prompt", "id_slot", "n_cache_reuse", "n_discard", "n_keep", "return_progress",
    "sse_ping_interval", "timings_per_token", "backend_sampling",
    // The settings of llama.cpp's samplers that kNeutral allows only to be off.
    "dry_allowed_length", "dry_base", "dry_penalty_last_n", "dry_sequence_breakers",
    "dynatemp_exponent", "mirostat_eta", "mirostat_tau", "repeat_last_n", "xtc_threshold",
    // Ollama. A prompt that does not fit is refused here, whatever num_ctx says.
    "keep_alive", "low_vram", "main_gpu", "num_batch", "num_ctx", "num_gpu", "num_keep",
    "num_thread", "numa", "use_mlock", "use_mmap",
    // Open WebUI
    "background_tasks", "chat_id", "function_calling", "id", "model_item", "parent_id",
    "parent_message", "reasoning_tags", "session_id", "stream_delta_chunk_size", "stream_response",
    "variables"});

// Options that are not built, each with a value that asks for nothing or for what is done anyway.
// Clients send those unasked.
struct Neutral {
  std::string_view field;
  std::string_view json;
};
constexpr auto kNeutral = std::to_array<Neutral>({
    // OpenAI
    {"best_of", "1"}, {"echo", "false"}, {"function_call", R"("none")"},
    {"function_call", R"("auto")"}, {"functions", "[]"}, {"modalities", R"(["text"])"},
    {"suffix", R"("")"},
    // vLLM
    {"bad_words", "[]"}, {"documents", "[]"}, {"early_stopping", "false"},
    {"include_reasoning", "true"}, {"include_stop_str_in_output", "false"},
    {"kv_transfer_params", "{}"}, {"length_penalty", "1"}, {"logits_processors", "[]"},
    {"return_prompt_text", "false"}, {"return_token_ids", "false"},
    {"return_tokens_as_token_ids", "false"}, {"skip_special_tokens", "true"},
    {"spaces_between_special_tokens", "true"}, {"use_beam_search", "false"}, {"vllm_xargs", "{}"},
    // llama.cpp
    {"dry_multiplier", "0"}, {"dynatemp_range", "0"}, {"grammar", R"("")"}, {"lora", "[]"},
    {"min_keep", "0"}, {"mirostat", "0"}, {"n_indent", "0"}, {"n_predict", "-1"}, {"n_probs", "0"},
    {"parse_tool_calls", "true"}, {"post_sampling_probs", "false"},
    {"reasoning_format", R"("auto")"}, {"reasoning_format", R"("deepseek")"},
    {"repeat_penalty", "1"}, {"return_tokens", "false"}, {"t_max_predict_ms", "0"},
    {"tfs_z", "1"}, {"thinking_forced_open", "false"}, {"top_a", "0"}, {"top_n_sigma", "-1"},
    {"typ_p", "1"}, {"typical_p", "1"}, {"xtc_probability", "0"},
    // Ollama
    {"format", R"("")"}, {"num_predict", "-1"}, {"raw", "false"},
    // Open WebUI
    {"files", "[]"}, {"filter_ids", "[]"}, {"tool_ids", "[]"}, {"tool_servers", "[]"}});

// clang-format on

// Ollama and Open WebUI keep further fields in these objects.
constexpr auto kGroups = std::to_array<std::string_view>({"features", "options", "params"});

absl::Status CheckUnread(const std::string& name, const JsonNode& node) {
  if (!node.present() || std::ranges::count(kIgnored, name) > 0) return absl::OkStatus();
  if (node.is_object() && std::ranges::count(kGroups, name) > 0) {
    ASSIGN_OR_RETURN(const auto members, node.Members());
    for (const auto& [key, value] : members) {
      if (name == "features" && Equals(value, "false")) continue;
      RETURN_IF_ERROR(InContext(name, CheckUnread(key, value)));
    }
    return absl::OkStatus();
  }
  const auto first = std::ranges::find(kNeutral, name, &Neutral::field);
  if (first == kNeutral.end()) {
    return absl::UnimplementedError(absl::StrCat(
        "the field ", Quoted(name), " is unknown or not supported on this route; leave it out"));
  }
  const auto is_given = [&](const Neutral& neutral) {
    return neutral.field == name && Equals(node, neutral.json);
  };
  if (std::any_of(first, kNeutral.end(), is_given)) return absl::OkStatus();
  return Unsupported(node, "is not supported; leave it out, or send ", Text(first->json));
}

}  // namespace

void Fields::IgnoreIf(std::string_view name, std::string_view json) {
  if (Equals(body_[name], json)) taken_.insert(name);
}

absl::Status Fields::CheckRest() const {
  ASSIGN_OR_RETURN(const auto members, body_.Members());
  for (const auto& [name, node] : members) {
    if (!taken_.contains(name)) RETURN_IF_ERROR(CheckUnread(name, node));
  }
  return absl::OkStatus();
}

absl::Status UnsupportedType(const JsonNode& node, const char* supported) {
  ASSIGN_OR_RETURN(const std::string type, node["type"].Get<std::string>());
  return Unsupported(node["type"], "is ", Quoted(type), ", but only ", supported, " supported");
}

absl::Status RefuseMedia(const JsonNode& node) {
  if (!node.is_object()) return absl::OkStatus();
  for (const char* key :
       {"image", "images", "image_url", "audio", "audios", "audio_url", "input_audio", "video",
        "videos", "video_url", "file", "multi_modal_data"}) {
    const JsonNode media = node[key];
    if (!media.present() || Equals(media, "[]")) continue;
    return Unsupported(media, "is given, but only text is supported there");
  }
  return absl::OkStatus();
}

}  // namespace nibble
