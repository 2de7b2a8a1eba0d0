#include "client/command/chat.h"

#include <optional>
#include <ostream>
#include <utility>

#include "absl/strings/ascii.h"
#include "absl/strings/str_format.h"
#include "absl/time/clock.h"
#include "base/status.h"
#include "client/command/interrupt.h"
#include "client/command/line_editor.h"
#include "client/command/user_text.h"

namespace nibble {
namespace {

constexpr char kHelp[] =
    "/clear          Start a new conversation\n"
    "/exit, Ctrl-D   Leave\n"
    "/help           Show this list\n"
    "Ctrl-C          Stop the answer, or drop what you have typed\n"
    "Up, Down        Recall an earlier message; Ctrl-R searches them\n"
    "\\ and Enter     Go on in a new line. A paste keeps its lines.\n";

// Prints one answer: its text to the output, and its reasoning and speed beside that.
class AnswerPrinter {
 public:
  explicit AnswerPrinter(const Console& console) : console_(console) {
    answer_.set_role("assistant");
  }

  const v1::Message& answer() const { return answer_; }

  bool Add(const v1::GenerateResponse& delta) {
    // A stream that is stopped has no timings from the server.
    timings_.set_total_seconds(absl::ToDoubleSeconds(absl::Now() - started_at_));
    if (tokens_ == 0) timings_.set_first_token_seconds(timings_.total_seconds());
    if (delta.has_timings()) timings_ = delta.timings();
    tokens_ += delta.token_ids_size();
    finish_reason_ = delta.finish_reason();

    if (answer_.reasoning().empty() && !delta.reasoning().empty()) console_.errors << "[thinking] ";
    Print(delta.reasoning(), console_.errors, *answer_.mutable_reasoning());
    Print(delta.text(), console_.output, *answer_.mutable_content());
    return static_cast<bool>(console_.output);
  }

  void EndLine() {
    if (open_line_ != nullptr) *std::exchange(open_line_, nullptr) << std::endl;
  }

  void PrintSpeed(bool stopped) const {
    std::string line = absl::StrCat(tokens_, tokens_ == 1 ? " token" : " tokens");
    // The first token's time is the prompt's.
    const double seconds = timings_.total_seconds() - timings_.first_token_seconds();
    if (tokens_ > 1 && seconds > 0) {
      absl::StrAppendFormat(&line, ", %.1f tokens/s", (tokens_ - 1) / seconds);
    }
    if (stopped) line += "; stopped";
    if (finish_reason_ == v1::FINISH_REASON_LENGTH) line += "; cut by --max-tokens or the context";
    console_.errors << '[' << line << "]\n";
  }

 private:
  void Print(const std::string& text, std::ostream& stream, std::string& whole) {
    if (text.empty()) return;
    if (open_line_ != &stream) EndLine();
    stream << text << std::flush;
    open_line_ = text.ends_with('\n') ? nullptr : &stream;
    whole += text;
  }

  const Console& console_;
  const absl::Time started_at_ = absl::Now();
  v1::Message answer_;
  v1::Timings timings_;
  int tokens_ = 0;
  v1::FinishReason finish_reason_ = v1::FINISH_REASON_UNSPECIFIED;
  std::ostream* open_line_ = nullptr;  // The stream whose last line has not ended.
};

}  // namespace

ChatSession::ChatSession(Client client, v1::GenerateRequest request,
                         std::vector<std::string> images, CallOptions options,
                         const Console& console)
    : client_(std::move(client)),
      request_(std::move(request)),
      images_(std::move(images)),
      options_(std::move(options)),
      console_(console),
      opening_messages_(request_.chat().messages_size()) {}

absl::Status ChatSession::Ask(const std::string& message, std::stop_token stop) {
  RETURN_IF_ERROR(CheckUtf8("the message", message));
  v1::GenerateRequest request = request_;
  v1::Message& question = *request.mutable_chat()->add_messages();
  question.set_role("user");
  for (const std::string& image : images_) question.add_parts()->set_image(image);
  images_.empty() ? question.set_content(message) : question.add_parts()->set_text(message);

  AnswerPrinter printer(console_);
  const absl::Status status = client_.GenerateStream(
      request, [&](const v1::GenerateResponse& delta) { return printer.Add(delta); },
      {.timeout = options_.timeout, .stop = stop});
  printer.EndLine();
  const bool stopped = absl::IsCancelled(status) && stop.stop_requested();
  if (!stopped) RETURN_IF_ERROR(status);
  printer.PrintSpeed(stopped);

  // A question that was stopped before any answer is taken back.
  if (stopped && printer.answer().content().empty()) return absl::OkStatus();
  *request.mutable_chat()->add_messages() = printer.answer();
  request_ = std::move(request);
  images_.clear();
  return absl::OkStatus();
}

absl::Status ChatSession::Run() {
  const bool at_terminal = console_.input == nullptr;
  std::optional<LineEditor> editor;
  if (at_terminal && console_.errors_at_terminal) editor.emplace();
  while (true) {
    if (at_terminal) console_.errors << (editor ? "\n" : "\n> ") << std::flush;
    const std::optional<std::string> message =
        editor ? editor->Read() : ReadMessage(at_terminal ? *console_.terminal : *console_.input);
    if (!message && at_terminal) console_.errors << '\n';
    if (!message) return absl::OkStatus();

    const absl::string_view command = absl::StripAsciiWhitespace(*message);
    if (command.empty()) continue;
    if (command == "/exit") return absl::OkStatus();
    if (command == "/help") {
      console_.errors << kHelp;
      continue;
    }
    if (command == "/clear") {
      auto& messages = *request_.mutable_chat()->mutable_messages();
      messages.erase(messages.begin() + opening_messages_, messages.end());
      images_.clear();
      continue;
    }
    const Interrupt interrupt;
    const absl::Status status = Ask(*message, interrupt.token());
    if (status.ok()) continue;
    if (!at_terminal || !console_.output) return status;
    console_.errors << "nibble: " << status.message() << "\nThat message was left out. "
                    << (images_.empty() ? "/clear starts a new conversation.\n"
                                        : "Its images go with the next, unless you type /clear.\n");
  }
}

}  // namespace nibble
