#include "backend/checkpoint/tokenizer_stages.h"

#include <nlohmann/json.hpp>

namespace nibble {

using nlohmann::json;

json ByteLevelPipeline(const json& normalizer, const char* regex, bool add_prefix_space) {
  const json split = {{"type", "Split"}, {"pattern", {{"Regex", regex}}}, {"behavior", "Isolated"}};
  const json bytes = {
      {"type", "ByteLevel"}, {"add_prefix_space", add_prefix_space}, {"use_regex", false}};
  return {{"normalizer", normalizer},
          {"pre_tokenizer", {{"type", "Sequence"}, {"pretokenizers", json::array({split, bytes})}}},
          {"decoder", {{"type", "ByteLevel"}}}};
}

json MetaspacePipeline(const std::string& prepend_scheme) {
  json decoders = {{{"type", "Replace"}, {"pattern", {{"String", kMetaspace}}}, {"content", " "}},
                   {{"type", "ByteFallback"}},
                   {{"type", "Fuse"}}};
  if (prepend_scheme != "never") {
    decoders.push_back({{"type", "Strip"}, {"content", " "}, {"start", 1}, {"stop", 0}});
  }
  return {{"pre_tokenizer",
           {{"type", "Metaspace"},
            {"replacement", kMetaspace},
            {"prepend_scheme", prepend_scheme},
            {"split", false}}},
          {"decoder", {{"type", "Sequence"}, {"decoders", decoders}}}};
}

}  // namespace nibble
