#include "server/openai/fields.h"

#include <algorithm>
#include <array>

#include "server/log/log.h"
#include "server/openai/json.h"

namespace nibble::openai {
namespace {

// They concern accounts, storage or speed, and not the answer.
constexpr auto kIgnored = std::to_array<std::string_view>(
    {"metadata", "prediction", "prompt_cache_key", "prompt_cache_retention", "safety_identifier",
     "service_tier", "store", "user"});

// Options that are not built, each with the value that asks for nothing. Clients send those
// unasked.
struct Neutral {
  std::string_view field;
  std::string_view json;
};
constexpr auto kNeutral = std::to_array<Neutral>({
    {"best_of", "1"},
    {"echo", "false"},
    {"function_call", R"("none")"},
    {"functions", "[]"},
    {"include_stop_str_in_output", "false"},
    {"length_penalty", "1"},
    {"modalities", R"(["text"])"},
    {"skip_special_tokens", "true"},
    {"suffix", R"("")"},
    {"use_beam_search", "false"},
    {"verbosity", R"("medium")"},
});

}  // namespace

absl::Status Fields::CheckRest() const {
  ASSIGN_OR_RETURN(const auto members, body_.Members());
  for (const auto& [name, node] : members) {
    if (!node.present() || taken_.contains(name) || std::ranges::count(kIgnored, name)) continue;
    const auto neutral = std::ranges::find(kNeutral, name, &Neutral::field);
    if (neutral == kNeutral.end()) {
      return absl::UnimplementedError(absl::StrCat(
          "the field ", Quoted(name), " is unknown or not supported on this route; leave it out"));
    }
    if (!Equals(node, neutral->json)) {
      return Unsupported(node, "is not supported; leave it out, or send ", Text(neutral->json));
    }
  }
  return absl::OkStatus();
}

absl::Status RefuseMedia(const JsonNode& node) {
  if (!node.is_object()) return absl::OkStatus();
  for (const char* key :
       {"image", "images", "image_url", "audio", "audios", "audio_url", "input_audio", "video",
        "videos", "video_url", "file", "multi_modal_data"}) {
    const JsonNode media = node[key];
    if (!media.present() || Equals(media, "[]")) continue;
    return Unsupported(media, "is given, but only text is supported");
  }
  return absl::OkStatus();
}

}  // namespace nibble::openai
