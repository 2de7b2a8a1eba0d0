"""Shutdowns, overload and device faults. The server's steps hang or fail on demand."""

import json
import signal
from concurrent.futures import ThreadPoolExecutor, as_completed
from contextlib import contextmanager, suppress
from http.client import HTTPConnection

import grpc
import pytest

from api import call, connect, eventually

REQUEST = {"prompt": "Hello", "max_tokens": 20, "ignore_eos": True}
CODE = grpc.StatusCode


@pytest.fixture
def held(serve, tmp_path):
    """A server whose steps hang until its `fault` file says otherwise, and threads to call it."""

    @contextmanager
    def start(*flags):
        fault = tmp_path / "fault"
        fault.write_text("hang")
        settings = {"FAULT_FILE": str(fault), "NIBBLE_LOG_FORMAT": "json"}
        server = serve("llama-bf16", *flags, environment=settings, name="faulty_server")
        server.fault = fault
        with ThreadPoolExecutor(100) as pool:
            try:
                server.wait_for("/health")
                yield server, pool
            finally:
                server.process.kill()
                server.stop()

    return start


def over_grpc(server, name="Generate", **fields):
    try:
        answer = server.call(name, **REQUEST, **fields)
        deltas = answer if name == "GenerateStream" else [answer]
        return sum(len(delta.token_ids) for delta in deltas)
    except grpc.RpcError as error:
        return error.code()


def over_http(server, **fields):
    status, answer = server.post(REQUEST | fields)
    return answer["usage"]["completion_tokens"] if status == 200 else status


def start_calls(server, pool):
    """One of each kind. It returns when the first is in a step."""
    calls = [pool.submit(over_grpc, server, request_id="first")]
    eventually(lambda: server.metric("nibble_requests_running") == 1)
    calls += [pool.submit(over_grpc, server, "GenerateStream"), pool.submit(over_http, server)]
    # The engine is held, so only a refusal shows that they have arrived: it says how many have.
    eventually(lambda: "3 requests are in flight" in str(server.post(REQUEST | {"n": 8})))
    return calls


LIMITS = ("--max-running", 8, "--max-waiting", 0)


def test_sigterm_finishes_the_calls_in_flight(held):
    with held(*LIMITS) as (server, pool):
        calls = start_calls(server, pool)
        server.process.send_signal(signal.SIGTERM)
        eventually(lambda: "try another" in server.get("/health")[1])
        assert [server.get(path)[0] for path in ("/health", "/live")] == [503, 200]
        assert [over_grpc(server), over_http(server)] == [CODE.UNAVAILABLE, 503]
        server.fault.write_text("")
        assert [call.result() for call in calls] == [20] * 3
        assert server.process.wait(60) == 0


def test_a_drain_sends_connected_callers_elsewhere(held, serve):
    with (
        held(*LIMITS) as (server, pool),
        serve("llama-bf16") as other,
        # A channel stays with the first address that answers.
        connect(f"ipv4:{server.grpc_address},{other.grpc_address}") as channel,
    ):
        first = pool.submit(call, channel, "Generate", None, **REQUEST)
        eventually(lambda: server.metric("nibble_requests_running") == 1)
        http = HTTPConnection(server.http_address, timeout=60)
        http.request("GET", "/live")
        assert http.getresponse().read() == b"live\n"

        server.process.send_signal(signal.SIGTERM)
        assert http.sock.recv(1) == b""
        http = HTTPConnection(server.http_address)
        http.request("GET", "/live")
        assert http.getresponse().getheader("Connection") == "close"

        def the_other_answers():
            with suppress(grpc.RpcError):
                return call(channel, "Generate", None, **REQUEST).token_ids

        eventually(the_other_answers)
        assert not first.done()
        server.fault.write_text("")
        assert len(first.result().token_ids) == 20


def test_a_body_beyond_the_limit_is_counted(serve):
    with serve("llama-bf16", "--log-format=json") as server:
        http = HTTPConnection(server.http_address)
        http.request("POST", "/v1/completions", headers={"Content-Length": str(1 << 30)})
        assert http.getresponse().status == 413
        assert server.metric("nibble_refusals_total", "invalid") == 1
        assert [line["outcome"] for line in server.events("request", 1)] == ["refused"]


def test_calls_are_taken_for_a_while_after_readiness_ends(held):
    with held("--unready-seconds", 600) as (server, _):
        server.fault.write_text("")
        server.process.send_signal(signal.SIGTERM)
        eventually(lambda: server.get("/health")[0] == 503)
        assert [over_grpc(server), over_http(server)] == [20, 20]
        server.process.send_signal(signal.SIGTERM)
        assert server.process.wait(60) == 0


def test_a_drain_has_a_limit(held):
    with held(*LIMITS, "--drain-seconds", 1) as (server, pool):
        calls = start_calls(server, pool)
        server.process.send_signal(signal.SIGTERM)
        assert [call.result() for call in calls] == [CODE.UNAVAILABLE, CODE.UNAVAILABLE, 503]
        assert server.process.wait(60) == 0
        assert "--drain-seconds has passed" in server.log()


@pytest.mark.parametrize(
    ("fault", "seconds", "error"),
    [("fail", 600, "an illegal memory access"), ("hang", 5, "a step has not ended in 5s")],
)
def test_a_device_fault_ends_every_call_and_the_process(held, fault, seconds, error):
    with held(*LIMITS, "--step-timeout-seconds", seconds) as (server, pool):
        calls = start_calls(server, pool)
        (next_fault := server.fault.with_name("next")).write_text(fault)
        next_fault.replace(server.fault)
        assert [call.result() for call in calls] == [CODE.UNAVAILABLE, CODE.UNAVAILABLE, 503]
        assert server.get("/health")[0] != 200
        assert server.process.wait(60) == 1
        (event,) = server.events("device fault")
        assert error in event["error"]
        assert event["requests"] == ["first"]


def test_ten_times_its_capacity(held):
    with held("--max-running", 4, "--max-waiting", 6) as (server, pool):
        calls = [pool.submit(kind, server) for kind in (over_grpc, over_http) * 50]
        done = as_completed(calls, timeout=60)
        # No step has run, so these did not wait for one.
        assert {next(done).result() for _ in range(90)} == {CODE.RESOURCE_EXHAUSTED, 429}
        server.fault.write_text("")
        assert [call.result() for call in done] == [20] * 10
        assert server.metric("nibble_refusals_total", "queue_full") == 90
        assert server.metric("nibble_finishes_total", "length") == 10


@pytest.mark.parametrize("form", ["text", "json"])
def test_a_request_has_one_line_without_its_prompt(serve, tmp_path, form):
    template = tmp_path / "template"
    template.write_text("{{ raise_exception(messages[0].content) }}")
    trace = "00-0af7651916cd43dd8448eb211c80319c-b7ad6b7169203331-01"
    headers = {"x-request-id": 'a "b" \\', "traceparent": trace}
    request = REQUEST | {"prompt": "Private", "request_id": "one\nline\u2028"}
    with serve("llama-bf16", "--log-format", form, "--chat-template", template) as server:
        server.generate(metadata=list(headers.items()), **request)
        server.post(request, headers)
        with pytest.raises(grpc.RpcError, match="Private"):
            server.generate(chat={"messages": [{"role": "user", "content": "Private"}]})
    log = server.log()
    assert "Private" not in log
    assert "starting" in log.splitlines()[0] and "version" in log.splitlines()[0]
    lines = [line for line in log.splitlines() if "outcome" in line]
    assert len(lines) == 3
    for line, protocol in zip(lines, ("grpc", "http"), strict=False):
        if form == "text":
            assert r'request id="one\nline\342\200\250" outcome=ok' in line
            assert f'protocol={protocol} caller="127.0.0.1:' in line
            assert rf'x_request_id="a \"b\" \\" traceparent="{trace}" status="OK"' in line
            continue
        event = json.loads(line)
        expected = {"id": request["request_id"], "status": "OK", "generated_tokens": 20}
        expected |= {"protocol": protocol, "x_request_id": 'a "b" \\', "traceparent": trace}
        assert event.items() >= expected.items()
        assert 0 <= event["queue_seconds"] <= event["first_token_seconds"] <= event["seconds"]


def test_old_connections_are_asked_to_leave(serve):
    with serve("llama-bf16", "--max-connection-age", 1, "--log-format=json") as server:
        http = HTTPConnection(server.http_address)

        def both_have_reconnected():
            assert over_grpc(server) == 20
            http.request("POST", "/v1/completions", json.dumps(REQUEST))
            assert json.load(http.getresponse())["choices"]
            callers = {(line["protocol"], line["caller"]) for line in server.events("request")}
            protocols = [protocol for protocol, _ in callers]
            return min(protocols.count("grpc"), protocols.count("http")) > 1

        eventually(both_have_reconnected)
