#include "server/app/flags.h"

#include <CLI/CLI.hpp>
#include <algorithm>
#include <filesystem>
#include <limits>
#include <map>
#include <set>

#include "absl/strings/ascii.h"
#include "absl/strings/numbers.h"
#include "absl/strings/str_join.h"
#include "absl/strings/str_replace.h"
#include "absl/strings/str_split.h"
#include "backend/step.h"
#include "backend/step_sizes.h"
#include "base/setting_limits.h"
#include "server/api/settings.h"
#include "server/app/flag_hints.h"
#include "server/app/variables.h"
#include "server/log/log.h"
#include "server/parse/dialect.h"
#include "server/text/utf8.h"

namespace nibble {
namespace {

// Declares flags, each with its variable. Values are checked in callbacks and not by CLI11's
// validators, since its newer releases drop without a word a variable that fails a validator.
class FlagSet {
 public:
  explicit FlagSet(CLI::App& app) : app_(app) {}

  void StartGroup(const char* name) { group_ = name; }
  const std::set<std::string>& variables() const { return variables_; }

  // `set` parses and stores the value. Its error gets the flag's name.
  CLI::Option* Add(const std::string& name, const char* type, const std::string& help,
                   const std::function<absl::Status(const std::string&)>& set) {
    const auto callback = [name, set](const std::string& text) {
      if (const absl::Status status = set(text); !status.ok()) {
        throw CLI::ValidationError(name + " (" + Variable(name) + ")",
                                   std::string(status.message()));
      }
    };
    CLI::Option* option = app_.add_option_function<std::string>(name, callback, help);
    return Finish(name, option->type_name(type)->take_last());
  }

  void AddText(const std::string& name, const char* type, const char* help, std::string& value) {
    Add(name, type, help, [&value](const std::string& text) {
      value = text;
      return absl::OkStatus();
    });
  }

  void AddChoice(const std::string& name, const std::vector<std::string>& choices, const char* help,
                 std::string& value) {
    const std::string all = absl::StrJoin(choices, "|");
    Add(name, all.c_str(), help, [&value, choices, all](const std::string& text) {
      value = text;
      if (std::ranges::count(choices, text) > 0) return absl::OkStatus();
      return Invalid("must be one of ", all, ", but is ", Quoted(text));
    });
  }

  // `ceiling` stands for `most` in the message, where a tighter limit is not known yet.
  template <class Integer>
  void AddCount(const std::string& name, const std::string& help, Integer least, Integer most,
                Integer& value, const char* ceiling = nullptr) {
    Add(name, "N", help, [=, &value](const std::string& text) {
      if (absl::SimpleAtoi(text, &value) && value >= least && value <= most) {
        return absl::OkStatus();
      }
      return Invalid("must be a whole number from ", least, " to ",
                     ceiling ? ceiling : absl::StrCat(most),
                     ", or left out for the default, but is ", Quoted(text));
    });
  }

  template <class Duration>
  void AddSeconds(const std::string& name, const char* help, int least, Duration& value) {
    static constexpr int kMost = 7 * 24 * 3600;
    const auto now = std::chrono::duration_cast<std::chrono::seconds>(value).count();
    Add(name, "SECONDS", absl::StrCat(help, " Default: ", now),
        [least, &value](const std::string& text) {
          int seconds = 0;
          if (!absl::SimpleAtoi(text, &seconds) || seconds < least || seconds > kMost) {
            return Invalid("must be a whole number from ", least, " to ", kMost, ", but is ",
                           Quoted(text));
          }
          value = std::chrono::seconds(seconds);
          return absl::OkStatus();
        });
  }

  void AddAddress(const std::string& name, const char* help, ListenAddress& value) {
    Add(name, "HOST:PORT", absl::StrCat(help, " Default: ", value.ToString()),
        [&value](const std::string& text) -> absl::Status {
          ASSIGN_OR_RETURN(value, ListenAddress::Parse(text));
          return absl::OkStatus();
        });
  }

  void AddList(const std::string& name, const char* type, const char* help,
               std::vector<std::string>& values) {
    Finish(name, app_.add_option(name, values, help)->type_name(type)->delimiter(','));
  }

  void AddSwitch(const std::string& name, const char* help, bool& value) {
    Finish(name, app_.add_flag(name, value, help));
  }

 private:
  static std::string Variable(const std::string& name) {
    return "NIBBLE_" + absl::AsciiStrToUpper(absl::StrReplaceAll(name.substr(2), {{"-", "_"}}));
  }

  CLI::Option* Finish(const std::string& name, CLI::Option* option) {
    variables_.insert(Variable(name));
    return option->envname(Variable(name))->group(group_);
  }

  CLI::App& app_;
  std::string group_;
  std::set<std::string> variables_;
};

std::vector<std::string> FlagNames(const CLI::App& app) {
  std::vector<std::string> names;
  for (const CLI::Option* option : app.get_options()) names.push_back(option->get_name());
  return names;
}

void AddGuard(FlagSet& set, GuardOptions& guard) {
  set.StartGroup("Access (changes to the files take effect without a restart)");
  // `--api-key-file "$UNSET"` must not leave the server open.
  const auto add = [&set](const char* name, const char* help, std::string& path) {
    set.Add(name, "FILE", help, [&path](const std::string& text) {
      path = text;
      return text.empty() ? Invalid("must name a file, but is empty") : absl::OkStatus();
    });
  };
  add("--api-key-file",
      "The keys that callers may send, one a line. NIBBLE_API_KEY gives a key without a file.",
      guard.api_key_file);
  add("--tls-cert", "The certificate and its chain, in PEM, for both ports.", guard.tls_cert);
  add("--tls-key", "Its private key.", guard.tls_key);
  add("--tls-client-ca", "Callers need a certificate from one of these authorities.",
      guard.tls_client_ca);
}

void AddOperation(FlagSet& set, Flags& flags) {
  ServerOptions& server = flags.server;
  set.StartGroup("Operation");
  set.AddChoice("--log-level", {"debug", "info", "warning", "error"},
                "Default: info, which writes a line for each request.", flags.log.level);
  set.AddChoice("--log-format", {"text", "json"}, "Default: text.", flags.log.format);
  set.AddSwitch("--log-error-messages",
                "Log the whole message of a request's error, which may quote its text.",
                flags.log.error_messages);
  set.AddSwitch("--vllm-metrics", "Also export the vllm: series that gateways read.",
                server.vllm_metrics);
  set.AddSeconds("--max-connection-age", "Ask older connections to reconnect; 0 for never.", 0,
                 server.max_connection_age);
  set.AddSeconds("--unready-seconds", "After SIGTERM, go on taking calls while not ready.", 0,
                 server.unready_time);
  set.AddSeconds("--drain-seconds", "And then give the calls in flight this long.", 0,
                 server.drain_time);
  set.AddSeconds("--step-timeout-seconds", "A step that takes longer is a device fault.", 1,
                 server.generator.step_timeout);
}

void AddLimits(FlagSet& set, Flags& flags) {
  constexpr int kAny = std::numeric_limits<int>::max();
  BackendOptions& backend = flags.backend;
  int& max_waiting = flags.server.generator.limits.max_waiting;
  set.StartGroup("Limits (the defaults fit the model and the device)");
  set.AddCount("--max-context", "Tokens of one request, prompt and output together.", kMinContext,
               kAny, backend.max_context, "the model's limit");
  set.AddCount("--kv-cache-tokens", "Tokens that the KV cache holds, over all requests.",
               int64_t{1}, kMaxCacheTokens, backend.kv_cache_tokens);
  set.Add("--gpu-memory-fraction", "SHARE",
          absl::StrCat("Share of the GPU's memory to use. Default: ", backend.gpu_memory_fraction),
          [&share = backend.gpu_memory_fraction](const std::string& text) {
            if (absl::SimpleAtod(text, &share) && share > 0 && share <= 1) return absl::OkStatus();
            return Invalid("must be above 0 and at most 1, but is ", Quoted(text));
          });
  set.AddChoice("--gpu-limits", {"l4", "a100", "rtx5090", "b200"},
                "Use no more of the GPU than this card has.", backend.gpu_limits);
  set.AddCount("--max-running", "Requests that run at once.", 1, kMaxSlots, backend.max_running);
  set.AddCount(
      "--max-waiting",
      absl::StrCat("Requests accepted beyond those; more are refused. Default: ", max_waiting), 0,
      kAny, max_waiting);
  int& answer_mib = flags.server.generator.limits.answer_mib;
  set.AddCount("--answer-memory-mib",
               absl::StrCat("Memory for answers that are not yet read. Default: ", answer_mib),
               kMinAnswerMib, kAny, answer_mib);
  set.AddCount("--max-batch-tokens", "Tokens in one step.", 1, kMaxBatchTokens,
               backend.max_batch_tokens);
  set.AddCount("--threads", "Threads that compute on the CPU.", 1, kMaxThreads, backend.threads);
}

void AddDefaults(FlagSet& set, Flags& flags) {
  set.Add("--config-overrides", "JSON", "Changes to config.json, such as a rope_scaling.",
          [&flags](const std::string& text) {
            flags.config_overrides = text;
            return JsonNode::Parse(text, "its value").status();
          });
  set.Add("--request-defaults", "JSON",
          "Values for the fields that a request leaves out, such as temperature or max_tokens.",
          [&flags](const std::string& text) -> absl::Status {
            ASSIGN_OR_RETURN(flags.request_defaults, ParseRequestDefaults(text));
            return absl::OkStatus();
          });
}

void AddResponseStore(FlagSet& set, openai::StoreLimits& store) {
  set.AddCount(
      "--response-store-mib",
      absl::StrCat("Memory for previous_response_id; 0 keeps nothing. Default: ", store.mib), 0,
      std::numeric_limits<int>::max(), store.mib);
  set.AddSeconds("--response-store-seconds", "How long a response is kept there.", 1, store.age);
}

void AddSpeculation(FlagSet& set, Flags& flags) {
  using Source = DraftOptions::Source;
  DraftOptions& draft = flags.backend.draft;
  draft.source = Source::kAuto;
  set.StartGroup("Speculative decoding");
  set.Add("--draft", "auto|none|mtp|lookup|FOLDER|ID",
          "What guesses the next tokens. Default: auto, which is mtp if the model has that layer, "
          "or else lookup.",
          [&flags, &draft](const std::string& text) {
            if (text.empty()) return Invalid("must name a drafter, but is empty");
            const std::map<std::string, Source> words = {{"auto", Source::kAuto},
                                                         {"none", Source::kNone},
                                                         {"mtp", Source::kMtp},
                                                         {"lookup", Source::kLookup}};
            draft.source = words.contains(text) ? words.at(text) : Source::kFolder;
            if (draft.source == Source::kFolder) flags.drafter = text;
            return absl::OkStatus();
          });
  set.AddCount("--draft-tokens", "Drafts in a step. Default: whatever is fastest at the time.", 1,
               kMaxDrafts, draft.tokens);
  set.Add("--draft-acceptance", "TOKENS",
          "For benchmarks with --random-weights: force this mean number of tokens a step.",
          [&mean = draft.acceptance](const std::string& text) {
            if (absl::SimpleAtod(text, &mean) && mean >= 1 && mean <= 1 + kMaxDrafts) {
              return absl::OkStatus();
            }
            return Invalid("must be from 1 to ", 1 + kMaxDrafts, ", but is ", Quoted(text));
          });
}

absl::Status CheckSpeculation(const BackendOptions& backend) {
  const DraftOptions& draft = backend.draft;
  if (draft.acceptance == 0) return absl::OkStatus();
  constexpr char kFlag[] = "--draft-acceptance (NIBBLE_DRAFT_ACCEPTANCE) ";
  if (!backend.random_weights) {
    return Invalid(kFlag, "keeps wrong drafts, so it needs --random-weights");
  }
  if (draft.source == DraftOptions::Source::kNone) {
    return Invalid(kFlag, "needs a drafter, but --draft is none");
  }
  if (draft.tokens > 0 && draft.acceptance > 1 + draft.tokens) {
    return Invalid(kFlag, "is ", draft.acceptance, ", but with --draft-tokens ", draft.tokens,
                   " a step has at most ", 1 + draft.tokens, " tokens");
  }
  return absl::OkStatus();
}

// The value of --max-loras when only --lora-dir is given.
constexpr int kUsualAdapterPlaces = 4;

void AddAdapters(FlagSet& set, Flags& flags, std::vector<std::string>& adapters) {
  BackendOptions& backend = flags.backend;
  set.StartGroup("Adapters");
  set.AddList("--lora", "NAME=FOLDER|ID",
              "A PEFT LoRA adapter, which requests choose by name; repeatable.", adapters);
  set.Add("--lora-dir", "FOLDER", "Each subfolder is an adapter, loaded when a request names it.",
          [&flags](const std::string& text) {
            flags.adapter_folder = text;
            std::error_code error;
            const std::filesystem::directory_iterator entries(text, error);
            if (error) return Invalid("cannot read ", Quoted(text), ": ", error.message());
            return absl::OkStatus();
          });
  set.AddCount(
      "--max-loras",
      absl::StrCat("How many of those have memory at once. Default: ", kUsualAdapterPlaces), 1,
      kMaxAdapterPlaces, backend.adapter_places);
  set.AddCount("--max-lora-rank",
               absl::StrCat("The rank that this memory is for. Default: ", backend.place_rank), 1,
               kMaxRank, backend.place_rank);
}

void AddImages(FlagSet& set, ImageOptions& images, bool& no_images) {
  set.StartGroup("Images");
  set.AddSwitch("--no-images", "Do not load the vision tower, and refuse images.", no_images);
  set.AddCount("--max-image-tokens",
               absl::StrCat("A larger image is scaled down. Default: ", images.max_tokens), 1,
               kMaxImageTokens, images.max_tokens);
  set.Add("--mmproj", "FILE", "A GGUF model's vision tower. Default: the one beside the model.",
          [&images](const std::string& text) {
            images.mmproj = text;
            std::error_code error;
            if (std::filesystem::is_regular_file(text, error)) return absl::OkStatus();
            return Invalid("must be a file, but is ", Quoted(text));
          });
}

absl::Status AddAdapter(const std::string& text, Flags& flags) {
  const std::pair<std::string, std::string> parts = absl::StrSplit(text, absl::MaxSplits('=', 1));
  if (!CheckServedName(parts.first).ok() || parts.second.empty()) {
    return Invalid("--lora (NIBBLE_LORA) must be NAME=FOLDER or NAME=ID, in UTF-8, but is ",
                   Quoted(text));
  }
  flags.adapters.push_back({parts.first, parts.second});
  return absl::OkStatus();
}

}  // namespace

absl::StatusOr<Flags> ParseFlags(std::vector<std::string> arguments) {
  Flags flags;
  std::string quantize, kv_cache_type, activations;
  std::vector<std::string> adapters;
  bool no_prefix_cache = false, no_images = false;
  std::vector<std::string> origins;

  CLI::App app(
      "Serves a quantized language model over gRPC, and OpenAI's and Anthropic's HTTP APIs.",
      "nibble-server");
  app.set_version_flag("--version", "nibble-server " NIBBLE_VERSION, "Print the version and exit");
  app.footer("Example: nibble-server --model HuggingFaceTB/SmolLM2-135M-Instruct --quantize nf4");
  FlagSet set(app);
  set.StartGroup("Model");
  set.AddText("--model", "PATH|ID[:TAG][@REVISION]",
              "Required. A folder, a GGUF file or a Hugging Face id, of a model or an adapter.",
              flags.model);
  set.AddText("--device", "auto|cpu|cuda[:N]",
              "Default: auto, which takes the GPU, or the CPU where there is none.",
              flags.backend.device);
  set.AddList("--served-model-name", "NAME",
              "The name in the API and metrics; repeatable. Default: the id, or the path's name.",
              flags.served_names);
  set.AddText("--chat-template", "FILE", "A Jinja chat template, in place of the model's own.",
              flags.chat_template);
  set.AddChoice("--chat-dialect", DialectNames(),
                "How the model writes tool calls. Default: as its template does.",
                flags.chat_dialect);
  AddDefaults(set, flags);
  set.AddSwitch(
      "--check",
      "Download no weights: say whether the model is supported and what it needs, and exit.",
      flags.check);
  set.AddChoice("--quantize", {"nf4", "affine4", "fp8", "nvfp4"},
                "Quantize 16-bit weights while loading.", quantize);
  set.AddChoice("--kv-cache-type", {"bf16", "fp8"},
                "fp8 holds twice the tokens, and loses some accuracy. Default: bf16",
                kv_cache_type);
  set.AddChoice("--activations", {"bf16", "fp8"},
                "fp8 is faster with FP8 weights on Hopper, and loses some accuracy. Default: bf16",
                activations);
  set.AddSwitch("--random-weights",
                "For benchmarks: build the model from its config alone. Takes token ids only, "
                "unless --chat-template is given.",
                flags.backend.random_weights);
  set.StartGroup("Service");
  flags.server.grpc.port = 50051;
  flags.server.http.port = 8000;
  set.AddAddress("--grpc-listen", "For gRPC. No host means every address, and port 0 a free one.",
                 flags.server.grpc);
  set.AddAddress("--http-listen", "For the chat page, /v1, /metrics, /health and /live.",
                 flags.server.http);
  set.AddList("--allow-origin", "ORIGIN",
              "Let web pages of this origin call, or of any with *; repeatable.", origins);
  set.AddSwitch("--no-prefix-cache", "Never reuse the work done for an earlier prompt.",
                no_prefix_cache);
  set.AddSwitch("--shared-prefix-cache",
                "Share the prefix cache among keys and certificates, whose callers can then "
                "confirm guesses at each other's prompts.",
                flags.server.generator.shared_prefix_cache);
  set.AddSwitch("--deterministic", "Give a request the same answer, bit for bit, under any load.",
                flags.backend.deterministic);
  AddImages(set, flags.backend.images, no_images);
  AddAdapters(set, flags, adapters);
  AddSpeculation(set, flags);
  AddGuard(set, flags.server.guard);
  AddOperation(set, flags);
  AddLimits(set, flags);
  AddResponseStore(set, flags.server.response_store);

  // CLI11 would read llama.cpp's -hf, -hfr and the like as -h and more.
  for (const std::string& argument : arguments) {
    if (argument.starts_with("-hf")) return UnknownArguments({argument}, {});
  }
  try {
    std::ranges::reverse(arguments);  // CLI11 takes them in reverse order.
    app.parse(arguments);
  } catch (const CLI::CallForHelp&) {
    return Flags{.message = app.help()};
  } catch (const CLI::CallForVersion& version) {
    return Flags{.message = absl::StrCat(version.what(), "\n")};
  } catch (const CLI::Error& error) {
    if (app.remaining_size() > 0) return UnknownArguments(app.remaining(), FlagNames(app));
    return Invalid(error.what());
  }

  if (flags.model.empty()) return Invalid("--model (NIBBLE_MODEL) is required");
  for (const std::string& name : flags.served_names) RETURN_IF_ERROR(CheckServedName(name));
  for (const std::string& adapter : adapters) RETURN_IF_ERROR(AddAdapter(adapter, flags));
  if (!flags.adapter_folder.empty()) {
    if (flags.backend.adapter_places == 0) flags.backend.adapter_places = kUsualAdapterPlaces;
  } else if (app.count("--max-loras") + app.count("--max-lora-rank") > 0) {
    return Invalid(
        "--max-loras and --max-lora-rank reserve memory for --lora-dir, which is not "
        "given; the adapters of --lora need neither");
  }
  RETURN_IF_ERROR(CheckSpeculation(flags.backend));
  for (const std::string& origin : origins) {
    RETURN_IF_ERROR(
        InContext("--allow-origin (NIBBLE_ALLOW_ORIGIN)", flags.server.origins.Allow(origin)));
  }
  if (quantize == "nf4") flags.backend.quantize = MatrixSource::Quantize::kNf4;
  if (quantize == "affine4") flags.backend.quantize = MatrixSource::Quantize::kAffine4;
  if (quantize == "fp8") flags.backend.quantize = MatrixSource::Quantize::kFp8;
  if (quantize == "nvfp4") flags.backend.quantize = MatrixSource::Quantize::kNvfp4;
  if (kv_cache_type == "fp8") flags.backend.kv_cache_type = KvFormat::kFp8;
  flags.backend.images.enabled = !no_images;
  flags.backend.fp8_activations = activations == "fp8";
  flags.server.generator.prefix_cache = !no_prefix_cache;
  if (flags.backend.max_batch_tokens == 0) {
    flags.server.generator.paced_step_tokens = kPacedStepTokens;
  }
  ASSIGN_OR_RETURN(flags.warnings, ReadVariables(set.variables(), flags.server));
  return flags;
}

absl::Status CheckServedName(const std::string& name) {
  if (!name.empty() && ValidUtf8Bytes(name) == name.size()) return absl::OkStatus();
  return Invalid("the model's name must be UTF-8 and not empty, but is ", Quoted(name),
                 "; give another with --served-model-name");
}

}  // namespace nibble
