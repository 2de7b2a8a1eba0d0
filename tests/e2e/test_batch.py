"""`nibble batch`: against the server, and against a stand-in for the faults that need timing."""

import json
import os
import pty
import signal
import subprocess
import threading
from collections import Counter
from contextlib import contextmanager
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer

import pytest

from api import eventually
from server_process import free_addresses

SECONDS = 120


def line(number, **body):
    body = {"prompt": f"Line {number}", "max_tokens": 4, "temperature": 0} | body
    return {"custom_id": f"r{number}", "method": "POST", "url": "/v1/completions", "body": body}


class Batch:
    def __init__(self, bin_folder, folder):
        self.input, self.output = folder / "in.jsonl", folder / "out.jsonl"
        self.command = [bin_folder / "nibble", "batch", self.input, "-o", self.output]

    def write(self, lines):
        self.input.write_text("".join(json.dumps(fields) + "\n" for fields in lines))

    def start(self, address, *options, stderr=subprocess.PIPE):
        command = [*self.command, "--url", f"http://{address}", *options]
        environment = os.environ | {"TERM": "xterm"}
        return subprocess.Popen(list(map(str, command)), stderr=stderr, text=True, env=environment)

    def run(self, address, *options, code=0):
        process = self.start(address, *options)
        errors = process.communicate(timeout=SECONDS)[1]
        assert process.returncode == code, errors
        return errors

    def count(self):
        return self.output.read_bytes().count(b"\n") if self.output.exists() else 0

    def results(self):
        results = [json.loads(text) for text in self.output.read_bytes().splitlines()]
        by_id = {result["custom_id"]: result for result in results}
        assert len(by_id) == len(results), "a line is repeated"
        return by_id


@pytest.fixture
def batch(bin_folder, tmp_path):
    return Batch(bin_folder, tmp_path)


@pytest.fixture(scope="module")
def server(serve):
    with serve("llama-bf16", "--max-running=2", "--max-waiting=2", "--deterministic") as server:
        yield server


@contextmanager
def stand_in(status_of):
    """Gives each body back with the status `status_of(body)`, or hangs up if that is None."""

    class Handler(BaseHTTPRequestHandler):
        def do_POST(self):
            body = self.rfile.read(int(self.headers["Content-Length"]))
            if status := status_of(json.loads(body)):
                self.send_response(status)
                self.send_header("X-Request-Id", "from-header")
                self.end_headers()
                self.wfile.write(b"<html>" if status == 418 else body)

        def log_message(self, *_):
            pass

    with ThreadingHTTPServer(("127.0.0.1", 0), Handler) as httpd:
        threading.Thread(target=httpd.serve_forever, args=[0.01]).start()
        try:
            yield f"127.0.0.1:{httpd.server_port}"
        finally:
            httpd.shutdown()


def test_each_line_gets_its_own_answer_through_a_full_queue(batch, server):
    lines = [line(number, max_tokens=32) for number in range(20)]
    batch.write([*lines, line("bad", temperature=-1)])
    # As Windows saves it, with a blank line and without the last line's end.
    text = batch.input.read_bytes().strip().replace(b"\n", b"\r\n\r\n")
    batch.input.write_bytes(b"\xef\xbb\xbf" + text)
    assert "21 of 21 results" in batch.run(server.http_address, code=1)
    results = batch.results()
    for fields in lines:
        result = results[fields["custom_id"]]
        assert list(result) == ["id", "custom_id", "response", "error"]
        assert (result["response"]["status_code"], result["error"]) == (200, None)
        assert result["response"]["body"]["choices"] == server.post(fields["body"])[1]["choices"]
    assert results["rbad"]["response"]["status_code"] == 400
    assert "temperature" in results["rbad"]["response"]["body"]["error"]["message"]

    # A second run has nothing to send, and still reports the failure.
    assert "1 failed" in batch.run(free_addresses(1)[0], code=1)
    assert batch.results() == results


@pytest.mark.parametrize(("number", "code"), [(signal.SIGINT, 130), (signal.SIGKILL, -9)])
def test_it_resumes_with_no_line_lost_or_repeated(batch, number, code):
    batch.write(map(line, range(12)))
    asked, resumed = Counter(), threading.Event()

    def odd_lines_hang(body):
        index = int(body["prompt"].split()[1])
        asked[index] += 1
        if index % 2 == 0 or resumed.is_set():
            return 200
        resumed.wait(SECONDS)

    with stand_in(odd_lines_hang) as address:
        process = batch.start(address, "--concurrency=4")
        eventually(lambda: batch.count() == 4 and len(asked) == 8)
        assert "another nibble batch is writing" in batch.run(address, code=2)
        process.send_signal(number)
        process.communicate(timeout=SECONDS)
        assert process.returncode == code
        resumed.set()
        assert "Resuming: 4 of 12" in batch.run(address, "--concurrency=4")
    assert asked == {index: 2 if index in (1, 3, 5, 7) else 1 for index in range(12)}
    bodies = {name: result["response"]["body"] for name, result in batch.results().items()}
    assert bodies == {f"r{index}": line(index)["body"] for index in range(12)}


def test_a_last_line_that_was_cut_short_is_done_again(batch):
    batch.write([line(0), line(1, z="é\n", a=[1.5, 2**63])])
    with stand_in(lambda _: 200) as address:
        batch.run(address, "--concurrency=1")
        whole = batch.output.read_bytes()
        assert b'"request_id":"from-header"' in whole
        assert '"z":"é\\n","a":[1.5,9223372036854775808]'.encode() in whole
        first = whole.index(b"\n")
        for size in (1, first, first + 1, first + 3, first + 40, len(whole) - 1):
            batch.output.write_bytes(whole[:size])
            batch.run(address, "--concurrency=1")
            assert batch.output.read_bytes() == whole


@pytest.mark.parametrize(
    "layout",
    [b"%b\n%b", b"\n%b\n\n%b\n\n", b"\xef\xbb\xbf%b\r\n\r\n%b", b"%b\n%b\n "],
    ids=range(4),
)
def test_an_output_that_an_editor_saved_keeps_its_results(batch, layout):
    batch.write(map(line, range(3)))
    asked = []
    with stand_in(lambda body: asked.append(body) or 200) as address:
        batch.run(address, "--concurrency=1")
        first, deleted, last = batch.output.read_bytes().splitlines()
        edited = layout % (first, last)
        batch.output.write_bytes(edited)
        assert "Resuming: 2 of 3" in batch.run(address)
    assert asked[3:] == [line(1)["body"]]
    assert batch.output.read_bytes() == edited.removesuffix(b"\n") + b"\n" + deleted + b"\n"


def test_an_output_that_holds_anything_else_is_left_alone(batch):
    batch.write([line(0)])
    with stand_in(lambda _: 200) as address:
        batch.run(address)
        result = batch.output.read_bytes()
        for text in (b"my notes", batch.input.read_bytes(), result + b"notes", result * 2):
            batch.output.write_bytes(text)
            assert "name another --output" in batch.run(address, code=2)
            assert batch.output.read_bytes() == text
        # The same custom_id with another request must not pass for done.
        batch.output.write_bytes(result)
        batch.write([line(0, prompt="Changed")])
        assert 'line 1 answers custom_id "r0"' in batch.run(address, code=2)


@pytest.mark.parametrize(
    ("text", "message"),
    [
        ("{", "it is not JSON"),
        ("[]", "it is not a JSON object"),
        ('{"a": 1e999}', "it has a number that is too large"),
        ('{"body":' + "[" * 100_000 + "]" * 100_000 + "}", "it is nested"),
        (json.dumps(line(0)), 'custom_id "r0" is that of line 1'),
        (json.dumps(line(1) | {"custom_id": 1}), "custom_id must"),
        (json.dumps(line(1) | {"method": "GET"}), "method must"),
        (json.dumps(line(1) | {"url": "v1/completions"}), "url must"),
        (json.dumps(line(1) | {"body": "Hello"}), "body must"),
        (json.dumps(line(1, stream=True)), "body.stream must"),
    ],
    ids=range(10),
)
def test_a_bad_line_is_named_before_anything_is_sent(batch, text, message):
    batch.input.write_text(f"{json.dumps(line(0))}\n{text}\n")
    assert f"in.jsonl, line 2: {message}" in batch.run(free_addresses(1)[0], code=2)
    assert not batch.output.exists()


def test_a_server_that_is_busy_or_restarts_is_tried_again(batch):
    batch.write([line(0)])
    statuses = [503, None, 429, 200]
    with stand_in(lambda _: statuses.pop(0)) as address:
        batch.run(address, f"--wait={SECONDS}")
    assert batch.results()["r0"]["response"]["status_code"] == 200


@pytest.mark.parametrize(
    ("status", "code", "message"),
    [(503, 3, "status 503"), (None, 3, "is ready at"), (401, 1, "--api-key"), (418, 1, "--url")],
)
def test_a_failure_that_is_not_a_requests_own_is_no_result(batch, status, code, message):
    batch.write([line(0)])
    with stand_in(lambda _: status) as address:
        assert message in batch.run(address, "--wait=0", code=code)
    assert batch.results() == {}


def test_the_grpc_port_as_its_url_is_named_as_the_fault(batch, server):
    batch.write([line(0)])
    assert "--url is nibble-server's HTTP port" in batch.run(server.grpc_address, code=1)


def test_a_timeout_is_a_result_and_a_terminal_gets_a_bar(batch):
    batch.write([line(0)])
    screen, terminal = pty.openpty()
    ended = threading.Event()
    with stand_in(lambda _: ended.wait(SECONDS) and None) as address:
        code = batch.start(address, "--timeout=2", stderr=terminal).wait(SECONDS)
        ended.set()
    assert code == 1
    assert b"\r\x1b[K[" + b"." * 24 + b"] 0 of 1" in os.read(screen, 1 << 16)
    result = batch.results()["r0"]
    assert (result["response"], result["error"]["code"]) == (None, "request_timeout")


def test_it_sends_its_key(batch, serve, tmp_path):
    batch.write([line(0)])
    (keys := tmp_path / "keys").write_text("secret")
    with serve("llama-bf16", "--api-key-file", keys) as server:
        batch.run(server.http_address, code=1)
        batch.run(server.http_address, "--api-key-file", keys)


def test_it_does_not_guess_the_http_port_of_another_server(batch):
    batch.write([line(0)])
    command = [*batch.command, "--address", free_addresses(1)[0]]
    done = subprocess.run(command, capture_output=True, text=True)
    assert done.returncode == 2
    assert "--url: is needed" in done.stderr
