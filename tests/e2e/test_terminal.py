"""`nibble chat` at a terminal, against a stand-in that records the messages that it gets."""

import os
import pty
import queue
import select
import subprocess
import termios
import threading
from concurrent.futures import ThreadPoolExecutor

import grpc
import pytest
from google.protobuf.message_factory import GetMessageClass

from api import SERVICE

UP, LEFT, CTRL_A, CTRL_C, CTRL_D, CTRL_R = "\x1b[A", "\x1b[D", "\x01", "\x03", "\x04", "\x12"
PROMPT = "\x1b[?2004h> "  # It first asks the terminal to mark pastes.
SECONDS = 60


class Chat:
    def __init__(self, bin_folder, home, *flags):
        self.messages = queue.Queue()
        self.server = grpc.server(ThreadPoolExecutor(2), [self.handlers()])
        port = self.server.add_insecure_port("127.0.0.1:0")
        self.server.start()
        self.keyboard, self.terminal = pty.openpty()
        termios.tcsetwinsize(self.terminal, (24, 80))
        self.settings = termios.tcgetattr(self.terminal)
        self.screen = b""
        # setsid makes it the controlling terminal, where Ctrl-C is a signal.
        command = [bin_folder / "nibble", "chat", f"--address=127.0.0.1:{port}", *flags]
        self.process = subprocess.Popen(
            ["setsid", "--ctty", *command],
            **dict.fromkeys(("stdin", "stdout", "stderr"), self.terminal),
            env=os.environ | {"TERM": "xterm", "LC_ALL": "C", "HOME": str(home)},
        )

    def handlers(self):
        generate, info = (SERVICE.methods_by_name[n] for n in ("GenerateStream", "GetModelInfo"))

        def answer(request, context):
            if len(parts := request.chat.messages[-1].parts) > 1:
                context.abort(grpc.StatusCode.INVALID_ARGUMENT, f"{len(parts) - 1} bad images")
            text = request.chat.messages[-1].content
            self.messages.put(text)
            yield GetMessageClass(generate.output_type)(text="Heard.").SerializeToString()
            if text == "Take your time.":
                cancelled = threading.Event()
                if context.add_callback(cancelled.set):
                    cancelled.wait(SECONDS)

        parse = GetMessageClass(generate.input_type).FromString
        methods = {
            generate.name: grpc.unary_stream_rpc_method_handler(answer, parse),
            info.name: grpc.unary_unary_rpc_method_handler(lambda *_: b""),
        }
        return grpc.method_handlers_generic_handler(SERVICE.full_name, methods)

    def type(self, keys):
        os.write(self.keyboard, keys.encode())

    def expect(self, text):
        """Waits for `text`, and returns what was shown before it."""
        while text.encode() not in self.screen:
            assert select.select([self.keyboard], [], [], SECONDS)[0], self.screen
            self.screen += os.read(self.keyboard, 1 << 16)
        before, _, self.screen = self.screen.partition(text.encode())
        return before.decode()

    def send(self, keys):
        """Types the keys and Enter, and returns the message that the server got."""
        self.type(keys + "\r")
        self.expect(PROMPT)
        return self.messages.get_nowait()


@pytest.fixture
def chat(bin_folder, tmp_path, request):
    chat = Chat(bin_folder, tmp_path, *getattr(request, "param", ()))
    try:
        chat.expect(PROMPT)
        yield chat
        chat.type(CTRL_D)
        chat.expect("\x1b[?2004l")
        assert chat.process.wait(SECONDS) == 0
        assert chat.messages.empty()
        assert termios.tcgetattr(chat.terminal) == chat.settings
        assert not list(tmp_path.iterdir())
    finally:
        chat.process.kill()
        chat.server.stop(0)
        os.close(chat.keyboard)
        os.close(chat.terminal)


def test_a_line_is_edited_by_characters_in_any_locale(chat):
    assert chat.send(f"日本x語{LEFT}\x7f{CTRL_A}é 🙂 ") == "é 🙂 日本語"


def test_earlier_messages_come_back(chat):
    for text in ("first", "second"):
        chat.send(text)
    assert chat.send(UP + UP + "!") == "first!"
    assert chat.send(CTRL_R + "sec") == "second"


def test_a_paste_is_one_message_and_waits_for_enter(chat):
    chat.type("Fix: \x1b[200~def f():\r\n\treturn 1 + \\\r2\r\r/exit\r\x1b[201~")
    chat.expect("/exit")
    assert chat.send("Thanks") == "Fix: def f():\n\treturn 1 + \\\n2\n\n/exit\nThanks"


def test_a_paste_that_is_larger_than_the_screen_is_whole_in_the_history_too(chat):
    text = "".join(f"line {number} é\n" for number in range(2000)) + "end"
    typist = threading.Thread(target=chat.type, args=[f"\x1b[200~{text}\x1b[201~\r"])
    typist.start()
    chat.expect(PROMPT)
    assert chat.messages.get_nowait() == text
    assert chat.send(UP) == text


def test_a_paste_that_the_terminal_does_not_mark_is_one_message(chat):
    assert chat.send("one\r\ttwo\rthree") == "one\n\ttwo\nthree"


def test_a_backslash_goes_on_in_a_new_line(chat):
    chat.type("one\\\r")
    chat.expect("\n")
    assert chat.send("two") == "one\ntwo"


def test_ctrl_c_drops_a_half_typed_line(chat):
    for keys in (f"never sent{LEFT}{LEFT}", "", "\x1b[200~a\rb\x1b[201~"):
        chat.type(keys + CTRL_C)
        chat.expect(PROMPT)
    assert chat.send("sent") == "sent"


def test_ctrl_c_stops_an_answer(chat):
    chat.type("Take your time.\r")
    chat.expect("Heard.")
    chat.type(CTRL_C)
    assert "; stopped]" in chat.expect(PROMPT)
    assert chat.messages.get_nowait() == "Take your time."
    assert chat.send("More") == "More"


def test_help_lists_the_commands_and_sends_nothing(chat):
    chat.type("/help\r")
    shown = chat.expect(PROMPT)
    assert all(command in shown for command in ("/clear", "/exit", "Ctrl-C"))


@pytest.mark.parametrize("chat", [("--image", __file__) * 2], indirect=True, ids=["two"])
def test_refused_images_stay_until_they_are_cleared(chat):
    chat.type("What is this?\r")
    shown = chat.expect(PROMPT)
    assert "2 bad images" in shown
    assert "Its images go with the next, unless you type /clear." in shown
    chat.type("/clear\r")
    chat.expect(PROMPT)
    assert chat.send("Hello") == "Hello"
