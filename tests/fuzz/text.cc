// Tokenizers and their text, templates, and what models answer.
#include <nlohmann/json.hpp>

#include "backend/checkpoint/folder_checkpoint.h"
#include "base/check.h"
#include "server/jinja/from_json.h"
#include "server/jinja/template.h"
#include "server/parse/answer_parser.h"
#include "server/parse/json_text.h"
#include "server/template/tool_text.h"
#include "server/text/detokenizer.h"
#include "server/text/utf8.h"
#include "tests/fuzz/targets.h"
#include "tests/server/text/families.h"

namespace nibble::fuzz {
namespace {

bool IsUtf8(std::string_view text) { return ValidUtf8Bytes(text) == text.size(); }

// tokenizer.json, which may be empty for all the families at once, and a text.
std::vector<std::string> TokenizerSeeds() {
  const std::string text = "<s> It's 1234 cafe\u0301s,\r\n  \u65e5\u672c \U0001F600</s>";
  std::vector<std::string> seeds = {Join("", text)};
  for (const char* family : test::kFamilies) {
    const std::string file = test::ReadFile(test::FamilyFolder(family) / "tokenizer.json");
    seeds.push_back(Join(nlohmann::ordered_json::parse(file).dump(), text));
  }
  return seeds;
}

bool Encodes(const Tokenizer& tokenizer, const std::string& text) {
  const absl::StatusOr<test::Ids> ids = tokenizer.Encode(text, /*add_special_tokens=*/true);
  if (!ids.ok()) return false;
  NIBBLE_CHECK(IsUtf8(text) && tokenizer.MinTokens(text) <= std::ssize(*ids));
  NIBBLE_CHECK(IsUtf8(tokenizer.Decode(*ids)));
  Detokenizer stream(tokenizer, {});
  for (const int32_t id : *ids) {
    NIBBLE_CHECK(id >= 0 && id < tokenizer.size() && IsUtf8(stream.Push(id)));
  }
  for (const char byte : text) NIBBLE_CHECK(IsUtf8(stream.Push(byte * 3)));
  NIBBLE_CHECK(IsUtf8(stream.Flush()));
  return true;
}

bool RunTokenizer(std::string_view input) {
  const auto [file, text] = Split(input);
  if (file.empty()) {
    static std::map<std::string, std::unique_ptr<Tokenizer>> families;
    for (const char* family : test::kFamilies) {
      if (!families[family]) families[family] = test::LoadFamily(family);
      NIBBLE_CHECK(Encodes(*families[family], text) == IsUtf8(text));
    }
    return IsUtf8(text);
  }
  static const test::TempFolder folder;
  test::WriteFile(folder.path() / "tokenizer.json", file);
  const auto tokenizer = Tokenizer::Load(FolderCheckpoint(folder.path()));
  return tokenizer.ok() && Encodes(**tokenizer, text);
}

// A template, and the JSON of its variable `m`.
std::vector<std::string> JinjaSeeds() {
  std::vector<std::string> seeds = {
      ("{%- for x in m if x.role != 'tool' -%}{{ loop.index0 ~ x['role'] | upper }}"
       "{% if loop.last %}{% break %}{% elif loop.previtem is defined %}{% continue %}{% endif %}"
       "{% else %}none{% endfor %}{# note #}{% raw %}{{ }}{% endraw %}"),
      ("{% macro f(a, b=2) %}{{ a * b }}{% if b %}{{ f(a, b - 1) }}{% endif %}{% endmacro %}"
       "{{ f('é') }}{% set n = namespace(i=-7) %}{% set n.i = n.i // 2 % 3 ** 2 / 1.5e3 %}{{ n.i "
       "}}"),
      ("{{ m | tojson(indent=2, sort_keys=true) }}{{ m[::-1][0] | dictsort }}{{ m[0] | items | "
       "list "
       "}}"
       "{{ m | selectattr('role', 'equalto', 'user') | map(attribute='text') | join(', ') | trim "
       "}}"),
      ("{% set t %} a\tb {% endset %}{{ t.split()[1:] }}{{ t.strip(' ').replace('a', '\\u00e9') }}"
       "{{ '%s %d' % (t, 3) }}{{ '{} {0}'.startswith(('{', 'x')) }}{{ t | safe + '<' | length | "
       "string }}"),
      ("{% for k, v in {'a': (1, none), 2: [true]}.items() %}{{ v if k is string }}{% endfor %}"
       "{{ range(9, 0, -2) | reject('odd') | list }}{{ q | default(0.1) }}{{ 1 < 2 not in [3] }}")};
  for (std::string& seed : seeds) {
    seed = Join(seed, R"([{"role": "user", "text": "h\u00e9", "n": [1.5, 99999999999999999999]}])");
  }
  return seeds;
}

bool RunJinja(std::string_view input) {
  const auto [source, json] = Split(input);
  const absl::StatusOr<jinja::Template> parsed = jinja::Template::Parse(source);
  const absl::StatusOr<jinja::Value> value = jinja::FromCallersJson(json);
  if (!parsed.ok()) return false;
  jinja::Dict variables;
  if (value.ok()) variables.Set("m", *value);
  const absl::StatusOr<MarkedText> output = parsed->Render(variables, /*max_steps=*/20'000);
  if (!output.ok()) return false;
  const std::string_view text = output->text;
  NIBBLE_CHECK(IsUtf8(text));
  size_t last_end = 0;
  for (const auto [begin, end] : output->from_caller) {
    NIBBLE_CHECK(last_end <= begin && begin < end && end <= text.size());
    NIBBLE_CHECK(IsUtf8(text.substr(begin, end - begin)));
    last_end = end;
  }
  return true;
}

// The tools, and an answer.
std::vector<std::string> AnswerSeeds() {
  std::vector<std::string> seeds = {
      R"(<think> a </think> b <tool_call>{"name": "f", "arguments": {"s": "é"}}</tool_call>)",
      "<tool_call><function=f><parameter=n>\n1\n</parameter></function></tool_call>",
      R"([THINK]a[/THINK][TOOL_CALLS][{"name": "f", "arguments": {"n": [1.5]}}])",
      "<|channel|>analysis<|message|>a<|end|><|start|>assistant<|channel|>final<|message|>b",
      R"(<|message|>a<|end|><|message|>b<|end|> to=functions.f<|channel|>x json<|message|>{"n": 1})",
      " to=self<|message|>a<|eom|><|start|>assistant to=user<|message|>b<|eom|><|message|>c",
      R"( to=f<|message|><atem:invoke name="f"><atem:parameter name="n">1</atem:parameter>)",
      R"([TOOL_CALLS]f[ARGS]{"s": "\"x"})",
      R"({"name": "f", "parameters": {"n": null}})",
      R"(<|channel>thought a<channel|><|tool_call>call:f{s:<|"|>x<|"|>,n:[1,{a:true}]}<tool_call|>)",
      "<function=f>\n<parameter=t>\n<parameter=x>\n</parameter>\n<parameter=n\n[True]\n</function>",
      R"(<|tool_call>call:f(t=a, b<|"|>, s=<|"|>p(<|"|>q<|"|>)<|"|>)<tool_call|>)",
      R"(<tool_call>{'name': 'f', "arguments": {"t": "a "b" \d",}, "n": None</tool_call>)"};
  for (std::string& seed : seeds) {
    seed = Join(R"([{"type": "function", "function": {"name": "f", "parameters": {"properties":)"
                R"( {"t": {"type": "string"},)"
                R"( "s": {"$ref": "#/properties/n"}, "n": {"anyOf": [{"type": "integer"}]}}}}}])",
                seed);
  }
  return seeds;
}

AnswerParts ParseInPieces(const AnswerForm& form, std::string_view answer, size_t piece_bytes) {
  AnswerParser parser(form);
  AnswerParts parts;
  for (size_t at = 0; at < answer.size(); at += piece_bytes) {
    parser.Push(answer.substr(at, piece_bytes), parts);
  }
  parser.Finish(parts);
  return parts;
}

bool RunAnswers(std::string_view input) {
  const auto [tools_text, answer] = Split(input);
  const absl::StatusOr<Tools> tools = ReadTools(tools_text);
  if (!tools.ok() || !IsUtf8(answer)) return false;
  NIBBLE_CHECK(IsJsonObject(ArgumentsAsObject(answer)));
  for (const std::string& name : DialectNames()) {
    AnswerForm form{.dialect = ChooseDialect("", name), .tools = *tools};
    for (auto& [unused, tool] : form.tools) tool.held = answer.size() % 4 == 0;
    const AnswerParts whole = ParseInPieces(form, answer, answer.size());
    const AnswerParts split = ParseInPieces(form, answer, 1);
    NIBBLE_CHECK(whole.text == split.text && whole.reasoning == split.reasoning);
    NIBBLE_CHECK(whole.tool_calls == split.tool_calls);
    NIBBLE_CHECK(IsUtf8(whole.text) && IsUtf8(whole.reasoning));
    std::string sourced;
    for (const auto [begin, end] : split.text_sources) sourced += answer.substr(begin, end - begin);
    NIBBLE_CHECK(sourced == whole.text);
    // The streamed calls that join to valid JSON are exactly the whole ones.
    std::vector<ToolCall> streamed;
    for (const ToolCallPiece& call : split.call_pieces) {
      NIBBLE_CHECK(IsUtf8(call.name) && IsUtf8(call.arguments) && call.arguments.starts_with('{'));
      if (IsJson(call.arguments)) streamed.push_back({call.id, call.name, call.arguments});
    }
    NIBBLE_CHECK(streamed == whole.tool_calls);
  }
  return true;
}

}  // namespace

const Target kTokenizer{"tokenizer", TokenizerSeeds, RunTokenizer};
const Target kJinja{"jinja", JinjaSeeds, RunJinja};
const Target kAnswers{"answers", AnswerSeeds, RunAnswers};

}  // namespace nibble::fuzz
