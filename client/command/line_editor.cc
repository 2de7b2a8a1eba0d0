#include "client/command/line_editor.h"

#include <histedit.h>
#include <langinfo.h>
#include <signal.h>
#include <sys/ioctl.h>
#include <unistd.h>

#include <clocale>
#include <cstdio>
#include <string_view>

#include "absl/strings/ascii.h"
#include "absl/strings/strip.h"
#include "base/check.h"

namespace nibble {
namespace {

constexpr int kHistoryMessages = 1000;

// Between the first two, the terminal puts a paste between the other two.
constexpr char kBracketPastes[] = "\x1b[?2004h";
constexpr char kStopBracketing[] = "\x1b[?2004l";
constexpr wchar_t kPasteStart[] = L"\x1b[200~";
constexpr std::wstring_view kPasteEnd = L"\x1b[201~";
// A key's function cannot call libedit's own ones, so it types this key, which no terminal has.
constexpr wchar_t kEndLine[] = L"\x1b[999~";

bool InputIsWaiting() {
  int bytes = 0;
  return ioctl(STDIN_FILENO, FIONREAD, &bytes) == 0 && bytes > 0;
}

unsigned char InsertPaste(EditLine* editor, wint_t /*key*/) {
  std::wstring text;
  wchar_t previous = 0;
  for (wchar_t c = 0; !text.ends_with(kPasteEnd); previous = c) {
    if (el_wgetc(editor, &c) != 1) return CC_EOF;
    if (c == L'\0' || (previous == L'\r' && c == L'\n')) continue;
    text += c == L'\r' ? L'\n' : c;
  }
  text.resize(text.size() - kPasteEnd.size());
  return text.empty() || el_winsertstr(editor, text.c_str()) == 0 ? CC_REFRESH : CC_ERROR;
}

// Enter ends the message, unless it follows a backslash or more input is already waiting. The
// latter is a paste without brackets: the terminal has none, or it came while an answer was shown.
unsigned char OnEnter(EditLine* editor, wint_t /*key*/) {
  const LineInfoW& line = *el_wline(editor);
  if (!InputIsWaiting()) {
    if (line.cursor == line.buffer || line.cursor != line.lastchar || line.cursor[-1] != L'\\') {
      el_wpush(editor, kEndLine);
      return CC_NORM;
    }
    el_deletestr(editor, 1);
  }
  el_winsertstr(editor, L"\n");
  return CC_REFRESH;
}

unsigned char OnCtrlC(EditLine* editor, wint_t /*key*/) {
  const LineInfoW& line = *el_wline(editor);
  const int length = static_cast<int>(line.lastchar - line.buffer);
  el_cursor(editor, length);
  el_deletestr(editor, length);
  el_wpush(editor, kEndLine);
  return CC_REFRESH;
}

unsigned char OnCtrlZ(EditLine* editor, wint_t /*key*/) {
  std::fputs(kStopBracketing, stderr);
  el_set(editor, EL_PREP_TERM, 0);
  kill(0, SIGTSTP);
  el_set(editor, EL_PREP_TERM, 1);
  std::fputs(kBracketPastes, stderr);
  return CC_REDISPLAY;
}

const char* Prompt(EditLine* /*editor*/) { return "> "; }

// libedit decodes keys by the locale, and the server takes UTF-8 whatever that is.
void UseUtf8() {
  std::setlocale(LC_CTYPE, "");
  if (std::string_view(nl_langinfo(CODESET)) != "UTF-8") std::setlocale(LC_CTYPE, "C.UTF-8");
}

void BindKeys(EditLine* editor) {
  const auto bind = [editor](const wchar_t* key, const wchar_t* function) {
    el_wset(editor, EL_BIND, key, function, nullptr);
  };
  bind(L"^R", L"em-inc-search-prev");
  bind(L"^W", L"ed-delete-prev-word");
  bind(L"^I", L"ed-insert");
  bind(L"\x1b[3~", L"ed-delete-next-char");
  bind(L"\x1b[1;5C", L"em-next-word");
  bind(L"\x1b[1;5D", L"ed-prev-word");

  el_wset(editor, EL_ADDFN, L"nibble-paste", L"Insert a paste", InsertPaste);
  el_wset(editor, EL_ADDFN, L"nibble-enter", L"End the message or its line", OnEnter);
  el_wset(editor, EL_ADDFN, L"nibble-clear", L"Drop the message", OnCtrlC);
  el_wset(editor, EL_ADDFN, L"nibble-suspend", L"Suspend the program", OnCtrlZ);
  bind(kEndLine, L"ed-newline");
  bind(kPasteStart, L"nibble-paste");
  bind(L"^J", L"nibble-enter");
  bind(L"^M", L"nibble-enter");
  bind(L"^C", L"nibble-clear");
  bind(L"^Z", L"nibble-suspend");
  // While a message is edited, no key sends a signal, and CR and LF arrive as they were sent.
  el_wset(editor, EL_SETTY, L"-d", L"-isig", L"-icrnl", L"-inlcr", nullptr);
}

}  // namespace

struct LineEditor::State {
  std::unique_ptr<History, void (*)(History*)> history{history_init(), history_end};
  std::unique_ptr<EditLine, void (*)(EditLine*)> editor{nullptr, el_end};
};

LineEditor::LineEditor() : state_(std::make_unique<State>()) {
  UseUtf8();
  state_->editor.reset(el_init("nibble", stdin, stderr, stderr));
  EditLine* editor = state_->editor.get();
  NIBBLE_CHECK(editor != nullptr && state_->history != nullptr);
  HistEvent event;
  history(state_->history.get(), &event, H_SETSIZE, kHistoryMessages);
  history(state_->history.get(), &event, H_SETUNIQUE, 1);
  el_set(editor, EL_HIST, history, state_->history.get());
  el_set(editor, EL_EDITOR, "emacs");
  el_set(editor, EL_PROMPT, Prompt);
  el_set(editor, EL_SIGNAL, 1);  // It restores the terminal on a signal, and follows its size.
  BindKeys(editor);
}

LineEditor::~LineEditor() = default;

std::optional<std::string> LineEditor::Read() {
  EditLine* editor = state_->editor.get();
  el_resize(editor);  // The window may have changed during an answer.
  // The terminal must pass keys on as they are from the moment that the prompt invites them.
  el_set(editor, EL_PREP_TERM, 1);
  std::fputs(kBracketPastes, stderr);
  int length = 0;
  const char* line = el_gets(editor, &length);
  std::fputs(kStopBracketing, stderr);
  if (line == nullptr) return std::nullopt;

  const std::string message(absl::StripSuffix(line, "\n"));
  if (HistEvent event; !absl::StripAsciiWhitespace(message).empty()) {
    history(state_->history.get(), &event, H_ENTER, message.c_str());
  }
  return message;
}

}  // namespace nibble
