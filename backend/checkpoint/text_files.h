#pragma once

namespace nibble {

// Every file of a checkpoint's or an adapter's folder that concerns text.
inline constexpr const char* kTextFiles[] = {
    "generation_config.json",
    "tokenizer_config.json",
    "special_tokens_map.json",
    "added_tokens.json",
    "tokenizer.json",
    "chat_template.jinja",
    "chat_template.json",
    "additional_chat_templates/default.jinja",
    "additional_chat_templates/tool_use.jinja",
};

}  // namespace nibble
