#include "server/app/flag_hints.h"

#include <algorithm>
#include <string_view>

#include "absl/strings/ascii.h"
#include "absl/strings/str_join.h"
#include "absl/strings/str_replace.h"
#include "absl/strings/str_split.h"
#include "base/nearest_name.h"
#include "server/log/log.h"

namespace nibble {
namespace {

struct Counterpart {
  const char* theirs;  // Flags of vLLM and llama.cpp, with spaces between them.
  const char* advice;
};

// docs/migrating.md has the most common of these as a table.
constexpr Counterpart kCounterparts[] = {
    {"-m -hf -hfr --hf-repo", "use --model FILE.gguf, or --model ID:TAG for a file on the Hub"},
    {"--revision", "use --model ID@REVISION"},
    {"-a --alias", "use --served-model-name"},
    {"--host --port", "use --http-listen HOST:PORT"},
    {"--api-key", "use --api-key-file, or set NIBBLE_API_KEY"},
    {"--ssl-certfile --ssl-cert-file", "use --tls-cert"},
    {"--ssl-keyfile --ssl-key-file", "use --tls-key"},
    {"--ssl-ca-certs", "use --tls-client-ca"},
    {"--allowed-origins --cors-origins", "use --allow-origin, once for each origin"},
    {"--max-model-len -c --ctx-size", "use --max-context"},
    {"--max-num-seqs -np --parallel", "use --max-running"},
    {"--max-num-batched-tokens -b --batch-size -ub --ubatch-size", "use --max-batch-tokens"},
    {"--gpu-memory-utilization", "use --gpu-memory-fraction"},
    {"--kv-cache-memory-bytes --num-gpu-blocks-override", "use --kv-cache-tokens"},
    {"--kv-cache-dtype -ctk --cache-type-k -ctv --cache-type-v", "use --kv-cache-type bf16|fp8"},
    {"-t", "use --threads"},
    {"-ngl --gpu-layers --n-gpu-layers -mg --main-gpu",
     "use --device cpu|cuda[:N], which takes the whole model"},
    {"-q --quantization",
     "use --quantize for 16-bit weights, and nothing for a quantized checkpoint"},
    {"--enable-lora --lora-modules", "use --lora NAME=FOLDER|ID, or --lora-dir"},
    {"--chat-template-file", "use --chat-template"},
    {"--tool-call-parser --reasoning-parser --reasoning-format",
     "leave it out, or use --chat-dialect if the template's is wrong"},
    {"--no-enable-prefix-caching", "use --no-prefix-cache"},
    {"--speculative-config -md --model-draft --spec-draft-model --spec-type", "use --draft"},
    {"--spec-draft-n-max --draft-max", "use --draft-tokens"},
    {"--override-generation-config --default-chat-template-kwargs --chat-template-kwargs --temp "
     "--temperature --top-k --top-p --min-p -n --predict --n-predict --reasoning-budget "
     "--reasoning-effort",
     "use --request-defaults JSON"},
    {"--hf-overrides --rope-scaling", "use --config-overrides JSON"},
    {"--language-model-only --no-mmproj", "use --no-images"},
    {"--limit-mm-per-prompt", "leave it out, or use --no-images to take none"},
    {"--mm-processor-kwargs --image-max-tokens", "use --max-image-tokens"},
    {"--download-dir", "set HF_HUB_CACHE"},
    {"--enable-prefix-caching --enable-chunked-prefill --enable-auto-tool-choice --jinja -fa "
     "--flash-attn -cb --cont-batching --metrics",
     "leave it out, since that is on by default"},
    {"--dtype --trust-remote-code --enforce-eager", "leave it out, since there is no such choice"},
    {"-tp --tensor-parallel-size -pp --pipeline-parallel-size -ts --tensor-split",
     "leave it out, since a model runs on one GPU"},
};

bool IsFlag(std::string_view argument) {
  const size_t start = argument.find_first_not_of('-');
  return start > 0 && start != argument.npos &&
         absl::ascii_isalpha(static_cast<unsigned char>(argument[start]));
}

std::string Hint(const std::string& flag, const std::vector<std::string>& flags) {
  const std::string dashed = absl::StrReplaceAll(flag, {{"_", "-"}});  // Both servers take either.
  for (const auto& [theirs, advice] : kCounterparts) {
    const std::vector<std::string> names = absl::StrSplit(theirs, ' ');
    if (std::ranges::count(names, dashed) > 0) return absl::StrCat(" (", advice, ")");
  }
  const std::optional<std::string> nearest = NearestName(flag, flags);
  return nearest ? absl::StrCat(" (did you mean ", *nearest, "?)") : "";
}

}  // namespace

absl::Status UnknownArguments(const std::vector<std::string>& arguments,
                              const std::vector<std::string>& flags) {
  std::vector<std::string> faults;
  if (!IsFlag(arguments.front())) {
    faults.emplace_back("an argument belongs to no flag (the model is named with --model)");
  }
  for (const std::string& argument : arguments) {
    if (argument == "--") break;  // What follows it is no flag, whatever it looks like.
    if (!IsFlag(argument)) continue;
    const std::string flag = argument.substr(0, argument.find('='));
    faults.push_back(absl::StrCat("unknown flag ", Quoted(flag), Hint(flag, flags)));
  }
  return Invalid(absl::StrJoin(faults, "; "));
}

}  // namespace nibble
