#include "client/command/command.h"

#include <fstream>
#include <ostream>

#include "absl/strings/str_format.h"
#include "absl/strings/str_join.h"
#include "absl/strings/strip.h"
#include "absl/time/clock.h"
#include "base/status.h"
#include "client/command/chat.h"
#include "client/command/flags.h"
#include "client/command/interrupt.h"
#include "client/command/user_text.h"

namespace nibble {
namespace {

// For calls that do no work, so that a silent address does not hang a script.
constexpr absl::Duration kQuickCallTimeout = absl::Seconds(10);

absl::Status CheckTexts(const CommandFlags& flags) {
  RETURN_IF_ERROR(CheckUtf8("the prompt", flags.prompt.value_or("")));
  for (const std::string& stop : flags.request.stop()) RETURN_IF_ERROR(CheckUtf8("--stop", stop));
  RETURN_IF_ERROR(CheckUtf8("--regex", flags.request.output_format().regex()));
  RETURN_IF_ERROR(CheckUtf8("--model", flags.request.model()));
  RETURN_IF_ERROR(CheckUtf8("--system", flags.system.value_or("")));
  return CheckUtf8("--template-arguments", flags.template_arguments);
}

absl::Status SetPrompt(CommandFlags& flags, std::istream* input) {
  if (!flags.prompt && input != nullptr) flags.prompt = ReadPrompt(*input);
  if (!flags.prompt || flags.prompt->empty()) {
    return Invalid("no prompt: give it as an argument or on standard input");
  }
  flags.request.set_prompt(*flags.prompt);
  return CheckTexts(flags);
}

absl::Status SetChat(CommandFlags& flags) {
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

absl::StatusOr<std::vector<std::string>> ReadImages(const std::vector<std::string>& paths) {
  constexpr std::streamsize kMaxBytes = 32 << 20;  // The server takes no larger request.
  std::vector<std::string> images;
  for (const std::string& path : paths) {
    std::ifstream file(path, std::ios::binary);
    std::string bytes(kMaxBytes + 1, '\0');
    if (file.read(bytes.data(), kMaxBytes + 1)) {
      return Invalid("--image: ", path, " has more than ", kMaxBytes, " bytes");
    }
    if (!file.eof()) return Invalid("--image: cannot read ", path);
    images.push_back(bytes.substr(0, file.gcount()));
  }
  return images;
}

absl::Status Generate(const CommandFlags& flags, const Console& console) {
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

absl::Status Chat(const CommandFlags& flags, std::vector<std::string> images,
                  const Console& console) {
  const Client client = flags.Connect();
  ChatSession session(client, flags.request, std::move(images), flags.Options(), console);
  if (flags.prompt) return session.Ask(*flags.prompt);
  if (console.input == nullptr) {
    ASSIGN_OR_RETURN(const v1::ModelInfo model,
                     client.GetModelInfo(flags.Options(kQuickCallTimeout)));
    console.errors << "This is "
                   << (flags.request.model().empty() ? model.name() : flags.request.model())
                   << ". Ctrl-C stops an answer, Ctrl-D leaves, and /help has more.\n";
  }
  return session.Run();
}

absl::Status Info(const CommandFlags& flags, const Console& console) {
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
  line("takes_images", model.takes_images() ? "yes" : "no");
  return absl::OkStatus();
}

absl::Status Health(const CommandFlags& flags, const Console& console) {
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

absl::Status Bench(const CommandFlags& flags, const Console& console) {
  ASSIGN_OR_RETURN(const BenchResult result,
                   RunBench(flags.address, flags.connection, flags.load, flags.Options()));
  console.output << (flags.json ? BenchAsJson : BenchAsText)(flags.load, result);
  return absl::OkStatus();
}

ExitCode Report(const absl::Status& status, const CommandFlags& flags, const Console& console) {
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

ExitCode ReportUsage(const absl::Status& status, const Console& console) {
  console.errors << "nibble: " << status.message() << '\n';
  return kExitUsage;
}

ExitCode Batch(const CommandFlags& flags, const Console& console) {
  absl::StatusOr<std::vector<BatchRequest>> requests = ReadBatchInput(flags.input_file);
  if (!requests.ok()) return ReportUsage(requests.status(), console);
  const size_t total = requests->size();
  const auto opened = BatchOutput::Open(flags.output_file, *requests);
  if (!opened.ok()) return ReportUsage(opened.status(), console);
  BatchOutput& output = **opened;
  if (output.results() > 0) {
    console.errors << "Resuming: " << output.results() << " of " << total << " are done.\n";
  }

  const Interrupt interrupt;
  HttpPosts server(flags.url, flags.connection.api_key, flags.connection_flags,
                   flags.Options().timeout);
  const absl::Status status =
      RunBatch(*requests, flags.batch, server, output, console, interrupt.token());
  if (absl::IsUnavailable(status)) {
    console.errors << "nibble: no nibble-server is ready at " << flags.url << ": "
                   << status.message() << '\n';
  } else if (!status.ok()) {
    console.errors << "nibble: " << status.message() << '\n';
  }
  console.errors << output.results() << " of " << total << " results are in " << flags.output_file;
  if (output.failures() > 0) console.errors << "; " << output.failures() << " failed";
  console.errors << (status.ok() ? ".\n" : ". The same command does the rest.\n");
  if (absl::IsCancelled(status)) return kExitInterrupted;
  if (absl::IsUnavailable(status)) return kExitUnavailable;
  return status.ok() && output.failures() == 0 ? kExitOk : kExitFailed;
}

}  // namespace

ExitCode RunCommand(const std::vector<std::string>& arguments, const Console& console) {
  std::variant<CommandFlags, ExitCode> parsed = ParseCommandLine(arguments, console);
  if (const ExitCode* code = std::get_if<ExitCode>(&parsed)) return *code;
  CommandFlags& flags = std::get<CommandFlags>(parsed);
  absl::StatusOr<ConnectOptions> connection = ReadConnectOptions(flags.connection_flags);
  if (!connection.ok()) return ReportUsage(connection.status(), console);
  flags.connection = *std::move(connection);

  if (flags.command == "batch") return Batch(flags, console);
  if (flags.command == "info") return Report(Info(flags, console), flags, console);
  if (flags.command == "health") return Report(Health(flags, console), flags, console);
  if (flags.command == "bench") return Report(Bench(flags, console), flags, console);
  const bool chats = flags.command == "chat";
  const absl::Status status = chats ? SetChat(flags) : SetPrompt(flags, console.input);
  if (!status.ok()) return ReportUsage(status, console);
  if (!chats) return Report(Generate(flags, console), flags, console);
  absl::StatusOr<std::vector<std::string>> images = ReadImages(flags.image_files);
  if (!images.ok()) return ReportUsage(images.status(), console);
  return Report(Chat(flags, *std::move(images), console), flags, console);
}

}  // namespace nibble
