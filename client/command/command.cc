#include "client/command/command.h"
#include "absl/strings/str_replace.h"
#include "base/sampling_fields.h"

#include <CLI/CLI.hpp>
#include <cstdlib>
#include <functional>
#include <limits>
#include <optional>
#include <type_traits>

#include "absl/strings/numbers.h"
#include "absl/strings/str_format.h"
#include "absl/strings/str_join.h"
#include "absl/strings/str_split.h"
#include "absl/strings/strip.h"
#include "absl/time/clock.h"
#include "base/status.h"
#include "client/client.h"
#include "client/command/bench.h"
#include "client/command/chat.h"
#include "client/command/connection.h"
#include "client/command/user_text.h"

namespace nibble {
namespace {

constexpr char kDefaultAddress[] = "127.0.0.1:50051";
constexpr int kMaxCallers = 4096;        // Each is a thread.
constexpr int kMaxLongPrompt = 1 << 21;  // Its ids fit the largest message that the server takes.
constexpr double kMaxSeconds = 1e6;
// For calls that do no work, so that a silent address does not hang a script.
constexpr absl::Duration kQuickCallTimeout = absl::Seconds(10);

struct Flags {
  std::string address = kDefaultAddress;
  ConnectionFlags connection_flags;
  ConnectOptions connection;
  std::optional<double> timeout_seconds;

  std::optional<std::string> prompt;
  v1::GenerateRequest request;
  bool stats = false;

  std::optional<std::string> system;
  std::string template_arguments;

  double wait_seconds = 0;

  BenchLoad load;
  bool json = false;

  Client Connect() const { return Client(address, connection); }
  CallOptions Options(absl::Duration default_timeout = absl::InfiniteDuration()) const {
    return {.timeout = timeout_seconds ? absl::Seconds(*timeout_seconds) : default_timeout};
  }
};

// CLI11's own conversions take 010 for 8, nothing for 0, and -1 for the largest unsigned number.
template <class T>
T ParseNumber(const std::string& option, const std::string& text) {
  T value{};
  if constexpr (std::is_integral_v<T>) {
    if (absl::SimpleAtoi(text, &value)) return value;
    throw CLI::ValidationError(
        option, absl::StrCat("must be a whole number from ", std::numeric_limits<T>::min(), " to ",
                             std::numeric_limits<T>::max(), ", but is \"", text, "\""));
  } else {
    if (double wide = 0; absl::SimpleAtod(text, &wide)) return static_cast<T>(wide);
    throw CLI::ValidationError(option, absl::StrCat("must be a number, but is \"", text, "\""));
  }
}

template <class T>
CLI::Option* AddNumber(CLI::App& command, const std::string& name, const char* help,
                       std::function<void(T)> set) {
  const auto parse = [name, set](const std::string& text) { set(ParseNumber<T>(name, text)); };
  return command.add_option_function<std::string>(name, parse, help)
      ->type_name(std::is_integral_v<T> ? "N" : "NUMBER");
}

// `target` is a T, or an optional one.
template <class T, class Target>
CLI::Option* AddInRange(CLI::App& command, const char* name, const char* help, T least, T most,
                        Target& target) {
  return AddNumber<T>(command, name, help, [=, &target](T value) {
    if (!(value >= least && value <= most)) {
      throw CLI::ValidationError(
          name, absl::StrCat("must be from ", least, " to ", most, ", but is ", value));
    }
    target = value;
  });
}

CLI::App* AddCommand(CLI::App& app, const char* name, const char* help, Flags& flags) {
  CLI::App* command = app.add_subcommand(name, help);
  command->add_option("--address", flags.address, "The server's gRPC port; else NIBBLE_ADDRESS")
      ->type_name("HOST:PORT")
      ->capture_default_str();
  ConnectionFlags& files = flags.connection_flags;
  const auto file = [&](const char* option, std::string& path, const char* text) {
    command->add_option(option, path, text)->type_name("FILE");
  };
  file("--api-key-file", files.api_key_file, "Send its first key; else NIBBLE_API_KEY");
  command->add_flag("--tls", files.tls, "Use TLS; the next three imply it");
  file("--tls-ca", files.tls_ca, "Trust these authorities in place of the system's");
  file("--tls-cert", files.tls_cert, "A certificate, for a server that asks for one");
  file("--tls-key", files.tls_key, "Its private key");
  AddInRange(*command, "--timeout", "Seconds that a call may take", 0.001, kMaxSeconds,
             flags.timeout_seconds);
  return command;
}

void CheckAddress(const std::string& address) {
  if (address.empty() || address.starts_with("http://") || address.starts_with("https://")) {
    throw CLI::ValidationError(
        "--address (NIBBLE_ADDRESS)",
        absl::StrCat("must be HOST:PORT, such as ", kDefaultAddress, ", but is \"", address, "\""));
  }
}

void AddLogitBias(const std::string& text, v1::GenerateRequest& request) {
  const std::pair<std::string, std::string> parts = absl::StrSplit(text, absl::MaxSplits('=', 1));
  int32_t token_id = 0;
  float bias = 0;
  if (!absl::SimpleAtoi(parts.first, &token_id) || !absl::SimpleAtof(parts.second, &bias)) {
    throw CLI::ValidationError("--logit-bias", text + " is not ID=BIAS, such as 42=-5");
  }
  (*request.mutable_logit_bias())[token_id] = bias;
}

// An option sets its field only when given, and the server alone judges the value.
void AddRequestOptions(CLI::App& command, v1::GenerateRequest& request) {
  using Request = v1::GenerateRequest;
  const auto field = [&]<class T>(const std::string& name, void (Request::*set)(T),
                                  const char* help) {
    AddNumber<T>(command, name, help, std::bind_front(set, &request));
  };
  const auto repeated = [&](const char* name, const std::function<void(const std::string&)>& add,
                            const char* help) {
    const auto add_all = [add](const std::vector<std::string>& values) {
      for (const std::string& value : values) add(value);
    };
    // One value each time, or the option would swallow a prompt that follows it.
    return command.add_option_function<std::vector<std::string>>(name, add_all, help)
        ->allow_extra_args(false);
  };
  const auto add_bias = [&request](const std::string& text) { AddLogitBias(text, request); };
  const auto add_stop = [&request](const std::string& text) { request.add_stop(text); };
  const auto add_stop_token = [&request](const std::string& text) {
    request.add_stop_token_ids(ParseNumber<int32_t>("--stop-token-id", text));
  };

  command.add_option("--model", *request.mutable_model(), "An adapter's name, or the base's")
      ->type_name("NAME");
  field("--max-tokens", &Request::set_max_tokens, "The most tokens to generate");
  field("--min-tokens", &Request::set_min_tokens, "Do not end before this many tokens");
#define NIBBLE_ADD_FLAG(type, name, least, most, range, help) \
  field(absl::StrReplaceAll("--" #name, {{"_", "-"}}), &Request::set_##name, help);
  NIBBLE_SAMPLING_FIELDS(NIBBLE_ADD_FLAG)
#undef NIBBLE_ADD_FLAG
  field("--seed", &Request::set_seed, "Repeats an answer");
  repeated("--logit-bias", add_bias, "Add to a token's logit; repeatable")->type_name("ID=BIAS");
  repeated("--stop", add_stop, "End before this text; repeatable");
  repeated("--stop-token-id", add_stop_token, "End at this token; repeatable")->type_name("ID");
  command.add_flag_callback(
      "--ignore-eos", [&request] { request.set_ignore_eos(true); }, "Go on past end-of-text");
  command
      .add_option_function<std::string>(
          "--regex",
          [&request](const std::string& text) { request.mutable_output_format()->set_regex(text); },
          "The whole answer matches this regular expression")
      ->type_name("PATTERN");
}

void AddGenerateOptions(CLI::App& command, Flags& flags) {
  command.add_option("prompt", flags.prompt, "The text to continue; else standard input");
  AddRequestOptions(command, flags.request);
  command.add_flag("--stats", flags.stats, "Print counts, times and the seed to standard error");
}

void AddChatOptions(CLI::App& command, Flags& flags) {
  command.add_option("message", flags.prompt, "Answer only this; else each line of standard input");
  command.add_option("--system", flags.system, "The system prompt");
  command
      .add_option("--template-arguments", flags.template_arguments,
                  R"(For the chat template, such as {"enable_thinking": false})")
      ->type_name("JSON");
  AddRequestOptions(command, flags.request);
}

void AddBenchOptions(CLI::App& command, Flags& flags) {
  const auto count = [&](const char* name, int& value, int most, const char* help) {
    AddInRange(command, name, help, 1, most, value)->default_str(std::to_string(value));
  };
  constexpr int kAny = std::numeric_limits<int>::max();
  count("--callers", flags.load.callers, kMaxCallers, "Requests sent at once");
  count("--prompt-tokens", flags.load.prompt_tokens, kAny, "Random tokens in each prompt");
  count("--output-tokens", flags.load.output_tokens, kAny, "Tokens generated for each");
  AddInRange(command, "--min-seconds", "Repeat the load for this long", 0.0, kMaxSeconds,
             flags.load.min_seconds);
  const auto setting = [&](const char* name, float& value, const char* help) {
    AddNumber<float>(command, name, help, [&value](float given) {
      value = given;
    })->default_str(absl::StrCat(value));
  };
  setting("--temperature", flags.load.temperature, "0 is greedy");
  setting("--top-p", flags.load.top_p, "Keep the likeliest tokens up to this probability");
  setting("--repetition-penalty", flags.load.repetition_penalty, "1 has no effect");
  command
      .add_option("--model", flags.load.models, "An adapter's name; callers take several in turn")
      ->type_name("NAME")
      ->allow_extra_args(false);
  CLI::Option* unary = command.add_flag("--unary", flags.load.unary, "Take each answer whole");
  AddInRange(command, "--long-prompt-tokens",
             "Time the callers' longest wait while one more prompt of this length is read", 1,
             kMaxLongPrompt, flags.load.long_prompt_tokens)
      ->excludes(unary);
  command.add_flag("--json", flags.json, "Print JSON");
}

absl::Status CheckTexts(const Flags& flags) {
  RETURN_IF_ERROR(CheckUtf8("the prompt", flags.prompt.value_or("")));
  for (const std::string& stop : flags.request.stop()) RETURN_IF_ERROR(CheckUtf8("--stop", stop));
  RETURN_IF_ERROR(CheckUtf8("--regex", flags.request.output_format().regex()));
  RETURN_IF_ERROR(CheckUtf8("--model", flags.request.model()));
  RETURN_IF_ERROR(CheckUtf8("--system", flags.system.value_or("")));
  return CheckUtf8("--template-arguments", flags.template_arguments);
}

absl::Status SetPrompt(Flags& flags, std::istream* input) {
  if (!flags.prompt && input != nullptr) flags.prompt = ReadPrompt(*input);
  if (!flags.prompt || flags.prompt->empty()) {
    return Invalid("no prompt: give it as an argument or on standard input");
  }
  flags.request.set_prompt(*flags.prompt);
  return CheckTexts(flags);
}

absl::Status SetChat(Flags& flags) {
  if (flags.prompt && flags.prompt->empty()) return Invalid("the message is empty");
  v1::Chat& chat = *flags.request.mutable_chat();
  chat.set_template_arguments_json(flags.template_arguments);
  if (flags.system) {
    v1::Message& message = *chat.add_messages();
    message.set_role("system");
    message.set_content(*flags.system);
  }
  return CheckTexts(flags);
}

absl::Status Generate(const Flags& flags, const Console& console) {
  v1::GenerateResponse last;
  bool line_is_open = false;
  const auto print = [&](const v1::GenerateResponse& delta) {
    if (!delta.text().empty()) line_is_open = delta.text().back() != '\n';
    last = delta;
    return static_cast<bool>(console.output << delta.text() << std::flush);
  };
  const absl::Status status = flags.Connect().GenerateStream(flags.request, print, flags.Options());
  if (line_is_open) console.output << std::endl;
  if (status.ok() && flags.stats) {
    console.errors << absl::StrFormat(
        "%s: %d prompt tokens (%d cached), %d generated; first token %.3f s, total %.3f s; "
        "seed %d\n",
        absl::StripPrefix(v1::FinishReason_Name(last.finish_reason()), "FINISH_REASON_"),
        last.usage().prompt_tokens(), last.usage().cached_tokens(), last.usage().generated_tokens(),
        last.timings().first_token_seconds(), last.timings().total_seconds(), last.seed());
  }
  return status;
}

absl::Status Chat(const Flags& flags, const Console& console) {
  const Client client = flags.Connect();
  ChatSession session(client, flags.request, flags.Options(), console);
  if (flags.prompt) return session.Ask(*flags.prompt);
  if (console.input == nullptr) {
    ASSIGN_OR_RETURN(const v1::ModelInfo model,
                     client.GetModelInfo(flags.Options(kQuickCallTimeout)));
    console.errors << "This is "
                   << (flags.request.model().empty() ? model.name() : flags.request.model())
                   << ". Ctrl-C stops an answer, /clear starts anew, and Ctrl-D leaves.\n";
  }
  return session.Run();
}

absl::Status Info(const Flags& flags, const Console& console) {
  ASSIGN_OR_RETURN(const v1::ModelInfo model,
                   flags.Connect().GetModelInfo(flags.Options(kQuickCallTimeout)));
  const auto line = [&](const char* name, const auto& value) {
    console.output << absl::StrFormat("%-17s", name) << value << '\n';
  };
  line("name", model.name());
  if (model.models_size() > 1) line("models", absl::StrJoin(model.models(), ", "));
  line("architecture", model.architecture());
  line("device", model.device());
  line("weight_formats", absl::StrJoin(model.weight_formats(), ", "));
  line("weight_bytes", model.weight_bytes());
  line("max_context", model.max_context());
  line("kv_cache_tokens", model.kv_cache_tokens());
  line("vocabulary_size", model.vocabulary_size());
  line("eos_token_ids", absl::StrJoin(model.eos_token_ids(), ", "));
  line("takes_chat", model.takes_chat() ? "yes" : "no");
  return absl::OkStatus();
}

absl::Status Health(const Flags& flags, const Console& console) {
  const absl::Time deadline = absl::Now() + absl::Seconds(flags.wait_seconds);
  // A new connection for each try, since gRPC's own waits ever longer before it reconnects.
  const auto check = [&] { return flags.Connect().CheckHealth(flags.Options(kQuickCallTimeout)); };
  absl::Status status = check();
  while (!status.ok() && absl::Now() < deadline) {
    absl::SleepFor(absl::Milliseconds(100));
    status = check();
  }
  if (status.ok()) console.output << "SERVING\n";
  return status;
}

absl::Status Bench(const Flags& flags, const Console& console) {
  ASSIGN_OR_RETURN(const BenchResult result,
                   RunBench(flags.address, flags.connection, flags.load, flags.Options()));
  console.output << (flags.json ? BenchAsJson : BenchAsText)(flags.load, result);
  return absl::OkStatus();
}

ExitCode Report(const absl::Status& status, const Flags& flags, const Console& console) {
  if (!console.output.flush()) {
    console.errors << "nibble: cannot write to standard output\n";
    return kExitFailed;
  }
  if (status.ok()) return kExitOk;
  console.errors << "nibble: " << absl::StatusCodeToString(status.code()) << ": "
                 << status.message() << '\n';
  if (!absl::IsUnavailable(status)) return kExitFailed;
  console.errors << "No nibble-server is ready at " << flags.address
                 << ". Start one, wait with `nibble health --wait 60`, or set --address.\n";
  return kExitUnavailable;
}

}  // namespace

ExitCode RunCommand(const std::vector<std::string>& arguments, const Console& console) {
  Flags flags;
  // Not through CLI11, where the commands that were not chosen would write it over --address.
  if (const char* address = std::getenv("NIBBLE_ADDRESS"); address != nullptr && *address != '\0') {
    flags.address = address;
  }
  CLI::App app("The client of nibble-server.", "nibble");
  app.set_version_flag("--version", "nibble " NIBBLE_VERSION);
  app.require_subcommand(0, 1);
  CLI::App* generate = AddCommand(app, "generate", "Stream a prompt's completion", flags);
  CLI::App* chat = AddCommand(app, "chat", "Hold a conversation", flags);
  CLI::App* info = AddCommand(app, "info", "Describe the served model", flags);
  CLI::App* health = AddCommand(app, "health", "Exit 0 if the server takes requests", flags);
  CLI::App* bench = AddCommand(app, "bench", "Measure throughput and latency", flags);
  AddGenerateOptions(*generate, flags);
  AddChatOptions(*chat, flags);
  AddInRange(*health, "--wait", "Keep trying for this many seconds", 0.0, kMaxSeconds,
             flags.wait_seconds);
  AddBenchOptions(*bench, flags);
  try {
    app.parse(std::vector(arguments.rbegin(), arguments.rend()));  // CLI11 takes them reversed.
    CheckAddress(flags.address);
  } catch (const CLI::ParseError& error) {
    return app.exit(error, console.output, console.errors) == 0 ? kExitOk : kExitUsage;
  }

  absl::StatusOr<ConnectOptions> connection = ReadConnectOptions(flags.connection_flags);
  if (!connection.ok()) {
    console.errors << "nibble: " << connection.status().message() << '\n';
    return kExitUsage;
  }
  flags.connection = *std::move(connection);

  if (*generate || *chat) {
    const absl::Status status = *chat ? SetChat(flags) : SetPrompt(flags, console.input);
    if (!status.ok()) {
      console.errors << "nibble: " << status.message() << '\n';
      return kExitUsage;
    }
    return Report((*chat ? Chat : Generate)(flags, console), flags, console);
  }
  if (*info) return Report(Info(flags, console), flags, console);
  if (*health) return Report(Health(flags, console), flags, console);
  if (*bench) return Report(Bench(flags, console), flags, console);
  console.errors << app.help();
  return kExitUsage;
}

}  // namespace nibble
