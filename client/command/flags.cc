#include "client/command/flags.h"

#include <CLI/CLI.hpp>
#include <cstdlib>
#include <functional>
#include <limits>
#include <type_traits>

#include "absl/strings/numbers.h"
#include "absl/strings/str_replace.h"
#include "absl/strings/str_split.h"
#include "absl/strings/strip.h"
#include "base/nearest_name.h"
#include "base/sampling_fields.h"
#include "base/status.h"

namespace nibble {
namespace {

constexpr int kMaxCallers = 4096;  // Each is a thread.
constexpr int kMaxTurns = 1000;
constexpr int kMaxLongPrompt = 1 << 21;  // Its ids fit the largest message that the server takes.
constexpr double kMaxSeconds = 1e6;
constexpr int kMaxConcurrency = 1000;  // Each is a socket, and 1,024 open files is the usual limit.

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

CLI::App* AddCommand(CLI::App& app, const char* name, const char* help, CommandFlags& flags) {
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

void AddGenerateOptions(CLI::App& command, CommandFlags& flags) {
  command.add_option("prompt", flags.prompt, "The text to continue; else standard input");
  AddRequestOptions(command, flags.request);
  command.add_flag("--stats", flags.stats, "Print counts, times and the seed to standard error");
}

void AddChatOptions(CLI::App& command, CommandFlags& flags) {
  command.add_option("message", flags.prompt, "Answer only this; else each line of standard input");
  command.add_option("--system", flags.system, "The system prompt");
  command.add_option("--image", flags.image_files, "Send it with the first message; repeatable")
      ->type_name("FILE")
      ->expected(1)
      ->take_all()
      ->allow_extra_args(false);
  command
      .add_option("--template-arguments", flags.template_arguments,
                  R"(For the chat template, such as {"enable_thinking": false})")
      ->type_name("JSON");
  AddRequestOptions(command, flags.request);
}

void AddBenchOptions(CLI::App& command, CommandFlags& flags) {
  const auto count = [&](const char* name, int& value, int most, const char* help) {
    AddInRange(command, name, help, 1, most, value)->default_str(std::to_string(value));
  };
  constexpr int kAny = std::numeric_limits<int>::max();
  count("--callers", flags.load.callers, kMaxCallers, "Requests sent at once");
  count("--prompt-tokens", flags.load.prompt_tokens, kAny, "Random tokens in each prompt");
  count("--output-tokens", flags.load.output_tokens, kAny, "Tokens generated for each");
  AddInRange(command, "--shared-tokens",
             "Tokens before every prompt, which an untimed call sends first", 1, kAny,
             flags.load.shared_tokens);
  CLI::Option* turns =
      AddInRange(command, "--turns", "Calls of each caller, each of which continues the last", 1,
                 kMaxTurns, flags.load.turns);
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
      ->excludes(unary, turns);
  command.add_flag("--json", flags.json, "Print JSON");
}

void AddBatchOptions(CLI::App& command, CommandFlags& flags) {
  command.add_option("input", flags.input_file, "The requests, in OpenAI's batch format")
      ->type_name("FILE")
      ->required();
  command
      .add_option("-o,--output", flags.output_file, "The results; a later run resumes from them")
      ->type_name("FILE")
      ->required();
  command.add_option("--url", flags.url, "The server's HTTP port; else port 8000 of --address")
      ->type_name("URL");
  AddInRange(command, "--concurrency", "Requests in flight", 1, kMaxConcurrency,
             flags.batch.concurrency)
      ->default_str(absl::StrCat(flags.batch.concurrency));
  AddInRange(command, "--wait", "Seconds to keep trying while no server is ready", 0.0, kMaxSeconds,
             flags.batch.wait_seconds)
      ->default_str(absl::StrCat(flags.batch.wait_seconds));
}

// The scheme, host and port to which a batch's paths are appended.
std::string BatchUrl(const CommandFlags& flags) {
  const bool tls = flags.connection_flags.uses_tls();
  if (flags.url.empty()) {
    // Beside another gRPC port, port 8000 may well be another server's.
    absl::string_view host = flags.address;
    if (!absl::ConsumeSuffix(&host, ":50051")) {
      throw CLI::ValidationError("--url",
                                 "is needed, since the port of --address (NIBBLE_ADDRESS) "
                                 "is not the default");
    }
    return absl::StrCat(tls ? "https://" : "http://", host, ":8000");
  }
  if (!flags.url.starts_with("https://") && (tls || !flags.url.starts_with("http://"))) {
    throw CLI::ValidationError("--url", tls ? "must start with https:// if a --tls option is given"
                                            : "must start with http:// or https://");
  }
  // OpenAI's SDKs have /v1 in the URL, and a batch has it in each path.
  return std::string(absl::StripSuffix(absl::StripSuffix(flags.url, "/"), "/v1"));
}

// Says which command or option was probably meant by the first that is unknown, if any was.
std::optional<std::string> Suggestion(const CLI::App& app) {
  std::vector<std::string> names;
  const bool has_command = !app.get_subcommands().empty();
  if (has_command) {
    for (const CLI::Option* option : std::as_const(*app.get_subcommands()[0]).get_options()) {
      if (option->nonpositional()) names.push_back(option->get_name());
    }
  } else {
    for (const CLI::App* command : app.get_subcommands(nullptr))
      names.push_back(command->get_name());
  }
  for (const std::string& argument : app.remaining(/*recurse=*/true)) {
    if (argument == "--") break;
    if (has_command && !argument.starts_with('-')) continue;
    const std::string given = argument.substr(0, argument.find('='));
    const std::optional<std::string> nearest = NearestName(given, names);
    if (!nearest) break;
    return absl::StrCat(given, " is unknown; did you mean ", *nearest, "?");
  }
  return std::nullopt;
}

}  // namespace

std::variant<CommandFlags, ExitCode> ParseCommandLine(const std::vector<std::string>& arguments,
                                                      const Console& console) {
  CommandFlags flags;
  // Not through CLI11, where the commands that were not chosen would write it over --address.
  if (const char* address = std::getenv("NIBBLE_ADDRESS"); address != nullptr && *address != '\0') {
    flags.address = address;
  }
  CLI::App app("The client of nibble-server.", "nibble");
  app.set_version_flag("--version", "nibble " NIBBLE_VERSION);
  app.require_subcommand(0, 1);
  AddGenerateOptions(*AddCommand(app, "generate", "Stream a prompt's completion", flags), flags);
  AddChatOptions(*AddCommand(app, "chat", "Hold a conversation", flags), flags);
  AddBatchOptions(*AddCommand(app, "batch", "Run a file of requests", flags), flags);
  AddCommand(app, "info", "Describe the served model", flags);
  CLI::App* health = AddCommand(app, "health", "Exit 0 if the server takes requests", flags);
  AddInRange(*health, "--wait", "Keep trying for this many seconds", 0.0, kMaxSeconds,
             flags.wait_seconds);
  AddBenchOptions(*AddCommand(app, "bench", "Measure throughput and latency", flags), flags);
  try {
    app.parse(std::vector(arguments.rbegin(), arguments.rend()));  // CLI11 takes them reversed.
    CheckAddress(flags.address);
    if (app.got_subcommand("batch")) flags.url = BatchUrl(flags);
  } catch (const CLI::ParseError& error) {
    const std::optional<std::string> suggestion = Suggestion(app);
    if (error.get_exit_code() == 0 || !suggestion) {
      return app.exit(error, console.output, console.errors) == 0 ? kExitOk : kExitUsage;
    }
    console.errors << "nibble: " << *suggestion << '\n';
    return kExitUsage;
  }
  if (app.get_subcommands().empty()) {
    console.errors << app.help();
    return kExitUsage;
  }
  flags.command = app.get_subcommands().front()->get_name();
  return flags;
}

}  // namespace nibble
