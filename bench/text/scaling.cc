// How the time to tokenize and to render grows with ten times the input.
//
//   text_scaling MODEL_FOLDER...
#include <algorithm>
#include <chrono>
#include <cstdio>
#include <functional>

#include "backend/checkpoint/folder_checkpoint.h"
#include "base/check.h"
#include "base/status.h"
#include "server/template/chat_template.h"

namespace nibble {
namespace {

double BestMilliseconds(const std::function<void()>& work) {
  std::chrono::duration<double, std::milli> best = std::chrono::hours(1);
  for (int run = 0; run < 5; ++run) {
    const auto start = std::chrono::steady_clock::now();
    work();
    best = std::min<decltype(best)>(best, std::chrono::steady_clock::now() - start);
  }
  return best.count();
}

void PrintRow(const char* name, const std::function<double(int scale)>& milliseconds) {
  const double usual = milliseconds(1), tenfold = milliseconds(10);
  std::printf("  %-34s %8.2f ms %8.2f ms %5.1f times\n", name, usual, tenfold, tenfold / usual);
}

absl::Status Measure(const char* folder) {
  ASSIGN_OR_RETURN(const std::shared_ptr<const Tokenizer> tokenizer,
                   Tokenizer::Load(FolderCheckpoint(folder)));
  ASSIGN_OR_RETURN(const auto chat,
                   ChatTemplate::Load(FolderCheckpoint(folder), std::nullopt, tokenizer));
  std::printf("%s\n", folder);
  constexpr std::pair<const char*, const char*> kTexts[] = {
      {"prose, 100 kB and 1 MB", "It's 42 caf\u00e9s down the road, isn't it?\n"},
      {"one word", "antidisestablishment"},
      {"one letter", "a"},
      {"spaces", " "},
      {"digits", "1234567"},
      {"combining marks", "\u0301\u0323"}};
  for (const auto& [name, unit] : kTexts) {
    PrintRow(name, [&, repeated = unit](int scale) {
      std::string text;
      while (text.size() < size_t{100'000} * scale) text += repeated;
      return BestMilliseconds([&] { NIBBLE_CHECK(tokenizer->Encode(text, true).ok()); });
    });
  }
  PrintRow("rendering 101 and 1,001 messages", [&](int scale) {
    Conversation conversation;
    for (int turn = 0; turn <= 100 * scale; ++turn) {
      conversation.messages.push_back({turn % 2 ? "assistant" : "user", std::string(1000, 'a')});
    }
    return BestMilliseconds([&] { NIBBLE_CHECK(chat->Render(conversation).ok()); });
  });
  return absl::OkStatus();
}

}  // namespace
}  // namespace nibble

int main(int argc, char** argv) {
  absl::Status status = argc > 1 ? absl::OkStatus() : nibble::Invalid("name a model's folder");
  for (int i = 1; i < argc && status.ok(); ++i) status = nibble::Measure(argv[i]);
  if (!status.ok()) std::fprintf(stderr, "%s\n", status.ToString().c_str());
  return status.ok() ? 0 : 1;
}
