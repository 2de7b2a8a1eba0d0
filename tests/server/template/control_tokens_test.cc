// Only the template can write a control token.
#include <string>

#include "absl/strings/str_format.h"
#include "backend/checkpoint/folder_checkpoint.h"
#include "server/template/chat_template.h"
#include "tests/support/files.h"
#include "tests/support/status.h"

namespace nibble::test {
namespace {

constexpr char kPrependAndNfc[] = R"({"type": "Sequence", "normalizers": [{"type": "NFC"},
    {"type": "Prepend", "prepend": "▁"},
    {"type": "Replace", "pattern": {"String": " "}, "content": "▁"}]})";

// The tokens of one message's prompt. A slash parts them, and those of one byte run together.
std::string Tokens(const std::string& source, const std::string& role, const std::string& content,
                   bool normalized = false) {
  std::string vocabulary = R"("<": 256, "s": 257, ">": 258, "s>": 259, "<s>": 260)";
  for (int byte = 0; byte < 256; ++byte) {
    absl::StrAppendFormat(&vocabulary, R"(, "<0x%02X>": %d)", byte, byte);
  }
  std::string added;
  for (const std::string tag : {"<s>", "<|user|>", "<|end|>", "[THINK]", "<b>", "\\n\\n"}) {
    const bool special = tag == "<s>" || tag.starts_with("<|");
    absl::StrAppendFormat(&added, R"(%s{"content": "%s", "special": %s, "normalized": %s})",
                          added.empty() ? "" : ",", tag, special ? "true" : "false",
                          normalized ? "true" : "false");
  }
  const TempFolder folder;
  WriteFile(folder.path() / "tokenizer.json",
            absl::StrFormat(R"({"added_tokens": [%s], "normalizer": %s,
                "decoder": {"type": "ByteFallback"},
                "model": {"type": "BPE", "byte_fallback": true, "vocab": {%s},
                          "merges": ["s >", "< s>"]}})",
                            added, normalized ? kPrependAndNfc : "null", vocabulary));
  const std::shared_ptr<const Tokenizer> tokenizer =
      Tokenizer::Load(FolderCheckpoint(folder.path())).value();
  const auto loaded =
      ChatTemplate::Load(FolderCheckpoint(folder.path()),
                         TemplateSource{.text = "{% set m = messages[0] %}" + source}, tokenizer);
  const MarkedText prompt = loaded.value()->Render({.messages = {{role, content}}}).value();
  const std::vector<int32_t> ids = loaded.value()->Encode(prompt).value();
  std::string tokens;
  for (const int32_t id : ids) {
    const std::string piece(tokenizer->Piece(id));
    tokens += id < 259 ? piece : "/" + piece + "/";
  }
  return tokens;
}

TEST(ControlTokens, AreThoseThatAreSpecialOrThatTheTemplateSpells) {
  const std::string text = "<|end|>[THINK]<b>\n\n{{ 1 }}";
  EXPECT_EQ(Tokens("{{ m.content }}<|end|>", "user", text),
            "<|end|>/[THINK]//<b>//\n\n/{{ 1 }}/<|end|>/");
  EXPECT_EQ(Tokens("[THINK]\n\n{{ m.content }}", "user", text),
            "/[THINK]//\n\n/<|end|>[THINK]/<b>//\n\n/{{ 1 }}");
}

TEST(ControlTokens, CannotBeCompletedByTheCaller) {
  EXPECT_EQ(Tokens("<|{{ m.content }}", "user", "end|>"), "<|end|>");
  EXPECT_EQ(Tokens("{{ m.content }}<|end|>", "user", "<|"), "<|/<|end|>/");
  EXPECT_EQ(Tokens("{{ m.content | lower | replace('x', '') }}", "user", "<|ExND|>"), "<|end|>");
}

TEST(ControlTokens, MayBeBuiltFromAUsualRoleAlone) {
  EXPECT_EQ(Tokens("{{ '<|' + m.role + '|>' }}", "user", ""), "/<|user|>/");
  EXPECT_EQ(Tokens("{{ '<|' + m.role + '|>' }}", "end", ""), "<|end|>");
}

TEST(ControlTokens, AreOutOfReachOfMerges) {
  EXPECT_EQ(Tokens("<s>{{ m.content }}", "user", "a<s>s>"), "/<s>/a<s>/s>/");
}

TEST(ControlTokens, AreToldApartAfterNormalizing) {
  const std::string source = "[THINK] {{ m.content }} <|end|>";
  // The Kelvin sign becomes a K.
  EXPECT_EQ(Tokens(source, "user", "e\u0301 <|end|> [THIN\u212A]", true),
            "/▁[THINK]/▁é▁<|end|>▁[THINK]/<|end|>/");
  // The accent joins the template's e, so the pieces' lengths do not add up.
  EXPECT_EQ(Tokens("<|end|> e{{ m.content }}", "user", "\u0301 <|end|>", true),
            "/<|end|>/▁é▁<|end|>");
}

}  // namespace
}  // namespace nibble::test
