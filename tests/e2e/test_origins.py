"""Which web pages may call the HTTP port, and the CORS headers that they get."""

import json
from contextlib import closing
from http.client import HTTPConnection

import pytest

MODEL = "llama-bf16"
BODY = json.dumps({"prompt": "Hello", "max_tokens": 2})
APP, OTHER = "https://app.example", "https://other.example"
SDK_HEADERS = "anthropic-version,authorization,content-type,x-api-key,x-request-id,x-stainless-os"


def send(server, headers, method="POST", path="/v1/completions", body=BODY):
    with closing(HTTPConnection(server.http_address)) as connection:
        connection.request(method, path, body if method == "POST" else None, headers)
        response = connection.getresponse()
        return response.status, response.headers, response.read().decode()


def preflight(server, origin):
    asks = {"Access-Control-Request-Method": "POST", "Access-Control-Request-Headers": SDK_HEADERS}
    return send(server, {"Origin": origin} | asks, "OPTIONS")


@pytest.fixture(scope="module")
def open_server(serve):
    with serve(MODEL) as server:
        yield server


def test_without_a_key_a_foreign_page_cannot_generate(open_server):
    before = open_server.metric("nibble_steps_total")
    own = f"http://{open_server.http_address}"
    for origin in (OTHER, "http://localhost:3000", "http://127.0.0.1:1", own + "0", "null"):
        # A browser sends a body of plain text without a preflight.
        status, headers, text = send(open_server, {"Origin": origin, "Content-Type": "text/plain"})
        assert (status, headers["Access-Control-Allow-Origin"]) == (403, None)
        assert "--allow-origin" in json.loads(text)["error"]["message"]
        assert preflight(open_server, origin)[0] == 403
    assert open_server.metric("nibble_steps_total") == before
    assert open_server.log().count("--allow-origin") == 1
    assert "example" not in open_server.log()


@pytest.mark.parametrize(
    ("origin", "status"),
    [
        ("http://127.0.0.1:8000", 200),
        ("http://[::1]:8000", 200),
        ("http://192.0.2.1", 200),
        ("http://localhost:8000", 200),
        ("http://gpu-box:8000", 200),
        ("http://gpu-box.local:8000", 200),
        ("https://llm.example", 200),  # Through a proxy that ends TLS.
        # The owner of a public name can point it at the server after the page has loaded.
        ("http://rebound.example:8000", 403),
        ("http://127.0.0.1.example:8000", 403),
        ("http://localhost.example:8000", 403),
    ],
)
def test_the_servers_own_page_may_call_under_a_name_that_cannot_be_rebound(
    open_server, origin, status
):
    assert send(open_server, {"Origin": origin, "Host": origin.partition("//")[2]})[0] == status


def test_programs_that_are_not_web_pages_may_call(open_server):
    for headers in ({}, {"Origin": "vscode-webview://abc"}, {"Origin": "app://notes"}):
        status, reply, _ = send(open_server, headers)
        assert (status, reply["Access-Control-Allow-Origin"]) == (200, None)


def test_an_allowed_origin_lets_in_no_other(serve):
    flags = ("--allow-origin", "HTTPS://App.Example:443/", "--allow-origin=http://localhost:3000")
    with serve(MODEL, *flags) as server:
        for origin in (APP, "http://localhost:3000"):
            status, headers, _ = send(server, {"Origin": origin})
            assert (status, headers["Access-Control-Allow-Origin"]) == (200, origin)
        for origin in (OTHER, APP + ".org", "http://app.example", "null"):
            status, headers, _ = send(server, {"Origin": origin})
            assert (status, headers["Access-Control-Allow-Origin"]) == (403, None)
            assert headers["Vary"] == "Origin"


def test_a_preflight_needs_no_key_and_the_page_can_read_every_answer(serve):
    with serve(MODEL, "--allow-origin", APP, environment={"NIBBLE_API_KEY": "k"}) as server:
        status, headers, _ = preflight(server, APP)
        assert (status, headers["Access-Control-Allow-Origin"]) == (200, APP)
        assert headers["Access-Control-Allow-Headers"] == SDK_HEADERS
        assert preflight(server, OTHER)[0] == 403

        keyed = {"Origin": APP, "Authorization": "Bearer k"}
        replies = [
            send(server, keyed),
            send(server, keyed, body=json.dumps(json.loads(BODY) | {"stream": True})),
            send(server, keyed, body="{"),
            send(server, {"Origin": APP}),
            send(server, keyed, "GET", "/absent"),
            send(server, keyed | {"Content-Length": str(1 << 30)}, body=None),
        ]
        assert [status for status, _, _ in replies] == [200, 200, 400, 401, 404, 413]
        for _, headers, _ in replies:
            assert headers["Access-Control-Allow-Origin"] == APP
            assert headers["Access-Control-Expose-Headers"] == "*"

        # The key decides for any other origin, as for a proxy that passes the header on.
        assert send(server, {"Origin": OTHER})[0] == 401
        status, headers, _ = send(server, keyed | {"Origin": OTHER})
        assert (status, headers["Access-Control-Allow-Origin"]) == (200, None)


def test_a_star_allows_every_origin(serve):
    with serve(MODEL, environment={"NIBBLE_ALLOW_ORIGIN": "*"}) as server:
        for status, headers, _ in (preflight(server, OTHER), send(server, {"Origin": "null"})):
            assert (status, headers["Access-Control-Allow-Origin"]) == (200, "*")
