"""API keys, TLS and mutual TLS, on both ports."""

import json
import os
import shutil
import signal
import ssl
import subprocess
import threading

import grpc
import pytest

from api import call, connect, eventually
from server_process import ROOT, ServerError

MODEL = "llama-bf16"
REQUEST = {"prompt": "Hello", "max_tokens": 2}
CODE = grpc.StatusCode


class Authority:
    def __init__(self, folder, name, *options):
        self.folder = folder
        self.cert, self.key = self.make(name, *options)

    def make(self, name, *options):
        cert, key = self.folder / f"{name}.pem", self.folder / f"{name}.key"
        command = [
            "openssl",
            "req",
            "-x509",
            "-newkey",
            "rsa:2048",
            "-noenc",
            "-subj",
            f"/CN={name}",
        ]
        subprocess.run([*command, "-out", cert, "-keyout", key, *options], check=True)
        return cert, key

    def issue(self, name):
        extensions = ("subjectAltName=IP:127.0.0.1", "basicConstraints=CA:FALSE")
        options = [part for extension in extensions for part in ("-addext", extension)]
        return self.make(name, "-CA", self.cert, "-CAkey", self.key, *options)


@pytest.fixture(scope="module")
def authorities(tmp_path_factory):
    return [Authority(tmp_path_factory.mktemp(name), name) for name in ("first", "second")]


def credentials_of(key=None, trusted=None, identity=()):
    """The headers, gRPC's credentials and the TLS context of a caller."""
    headers = {"authorization": f"Bearer {key}"} if key else {}
    if not trusted:
        return headers, None, None
    pems = (path.read_bytes() for path in (trusted.cert, *reversed(identity)))
    context = ssl.SSLContext(ssl.PROTOCOL_TLS_CLIENT)
    context.load_verify_locations(trusted.cert)
    if identity:
        context.load_cert_chain(*identity)
    return headers, grpc.ssl_channel_credentials(*pems), context


def verdicts(server, key=None, trusted=None, identity=()):
    """The gRPC code and the HTTP status of a new connection to each port; 0 if there is none."""
    headers, credentials, context = credentials_of(key, trusted, identity)
    with connect(server.grpc_address, credentials) as channel:
        try:
            call(channel, "Generate", list(headers.items()), **REQUEST)
            code = CODE.OK
        except grpc.RpcError as error:
            code = error.code()
    try:
        return code, server.post(REQUEST, headers, context)[0]
    except OSError:
        return code, 0


TAKEN, REFUSED, NO_CONNECTION = (CODE.OK, 200), (CODE.UNAUTHENTICATED, 401), (CODE.UNAVAILABLE, 0)


def assert_probes_are_open(server):
    assert [server.get(path)[0] for path in ("/health", "/live", "/metrics")] == [200] * 3


def test_keys(serve, tmp_path):
    keys = tmp_path / "keys"
    keys.write_bytes(b"\xef\xbb\xbfsecret-one\r\n\r\n# secret-old\r\n  secret-two  ")
    with serve(MODEL, "--api-key-file", keys, "--log-format=json", "--log-level=debug") as server:
        assert [verdicts(server, key) for key in ("secret-one", "secret-two")] == [TAKEN] * 2
        for key in (None, "secret-on", "secret-one1", "secret-old", "# secret-old"):
            assert verdicts(server, key) == REFUSED
        assert server.post(REQUEST)[1]["error"]["code"] == "invalid_api_key"
        assert server.get("/v1/models")[0] == server.get("/%761/models/x")[0] == 401
        for name in ("Tokenize", "Detokenize", "GetModelInfo", "GenerateStream"):
            with pytest.raises(grpc.RpcError, match="needs an API key"):
                list(server.call(name))
        assert_probes_are_open(server)
        assert server.nibble("health") == "SERVING\n"
        assert "llama" in server.nibble("info", "--api-key-file", keys)
        assert server.metric("nibble_refusals_total", "unauthenticated") == 12
        assert [line.get("key_line") for line in server.events("request", 5)][:5] == [
            1,
            1,
            4,
            4,
            None,
        ]

        keys.write_text("secret-three\nsecret-four\n")
        eventually(lambda: verdicts(server, "secret-three") == TAKEN)
        assert verdicts(server, "secret-one") == REFUSED
        # A mistake in the file locks nobody out, lets nobody in, and does not undo a revocation.
        keys.write_text("secret-three # Ann\n# secret-four\nsecret with spaces\n")
        eventually(lambda: "Keeping the earlier API keys" in server.log())
        assert verdicts(server, "secret-three") == TAKEN
        assert [verdicts(server, key) for key in ("secret-four", "secret")] == [REFUSED] * 2
        keys.write_text("")
        eventually(lambda: verdicts(server, "secret-three") == REFUSED)
        assert verdicts(server) == REFUSED
        eventually(lambda: "holds no key, so every call is refused" in server.log())
        assert "secret" not in server.log()


def test_tls_and_a_new_certificate(serve, authorities, tmp_path):
    first, second = authorities
    cert, key = (shutil.copy(path, tmp_path) for path in first.issue("server"))
    with serve(MODEL, "--tls-cert", cert, "--tls-key", key) as server:
        assert verdicts(server, trusted=first) == TAKEN
        assert verdicts(server, trusted=second) == NO_CONNECTION
        assert verdicts(server) == (CODE.UNAVAILABLE, 401)
        assert_probes_are_open(server)
        assert server.nibble("generate", "--tls-ca", first.cert, "--max-tokens", 2, "Hello")

        new_cert, new_key = second.issue("server")
        shutil.copy(new_cert, cert)
        eventually(lambda: "Keeping the earlier TLS files: --tls-key is not" in server.log())
        assert verdicts(server, trusted=first) == TAKEN
        shutil.copy(new_key, key)
        eventually(lambda: verdicts(server, trusted=second) == TAKEN)
        assert verdicts(server, trusted=first) == NO_CONNECTION


def test_mutual_tls_and_a_new_authority(serve, authorities, tmp_path):
    first, second = authorities
    cert, key = first.issue("server")
    clients = shutil.copy(first.cert, tmp_path)
    known, unknown = first.issue("client-a"), second.issue("client-b")
    flags = ("--tls-cert", cert, "--tls-key", key, "--tls-client-ca", clients)
    with serve(MODEL, *flags, "--log-format=json") as server:
        assert verdicts(server, trusted=first, identity=known) == TAKEN
        assert [line["certificate"] for line in server.events("request", 2)] == ["client-a"] * 2
        assert verdicts(server, trusted=first) == (CODE.UNAVAILABLE, 401)
        assert verdicts(server, trusted=first, identity=unknown) == NO_CONNECTION
        assert_probes_are_open(server)
        options = ("--tls-ca", first.cert, "--tls-cert", known[0], "--tls-key", known[1])
        assert server.nibble("health", *options) == "SERVING\n"
        line = {"custom_id": "a", "method": "POST", "url": "/v1/completions", "body": REQUEST}
        (tmp_path / "in").write_text(json.dumps(line))
        batch = ("batch", tmp_path / "in", "-o", tmp_path / "out", "--url")
        batch += (f"https://{server.http_address}/v1/",)
        with pytest.raises(ServerError, match="certificate"):
            server.nibble(*batch, "--tls-ca", second.cert, *options[2:])
        server.nibble(*batch, *options)

        shutil.copy(second.cert, clients)
        eventually(lambda: verdicts(server, trusted=first, identity=unknown) == TAKEN)
        assert verdicts(server, trusted=first, identity=known) == NO_CONNECTION


def test_an_intermediate_authority_is_enough(serve, authorities):
    root = authorities[0]
    middle = Authority(root.folder, "middle", "-CA", root.cert, "-CAkey", root.key)
    cert, key = root.issue("server")
    flags = ("--tls-cert", cert, "--tls-key", key, "--tls-client-ca", middle.cert)
    with serve(MODEL, *flags) as server:
        assert verdicts(server, trusted=root, identity=middle.issue("inside")) == TAKEN
        assert verdicts(server, trusted=root, identity=root.issue("outside")) == NO_CONNECTION


def test_keys_from_a_pipe_last(serve, authorities, tmp_path):
    first, second = authorities
    os.mkfifo(pipe := tmp_path / "keys")
    threading.Thread(target=pipe.write_text, args=["secret\n"], daemon=True).start()
    cert, key = (shutil.copy(path, tmp_path) for path in first.issue("server"))
    with serve(MODEL, "--api-key-file", pipe, "--tls-cert", cert, "--tls-key", key) as server:
        # Once the certificate has changed, the keys have had their turn too.
        for path in second.issue("server"):
            shutil.copy(path, tmp_path)
        eventually(lambda: verdicts(server, "secret", trusted=second) == TAKEN)


def test_unfit_files_stop_the_start(serve, authorities, tmp_path):
    first, second = authorities
    empty = tmp_path / "empty"
    empty.touch()
    pair = ("--tls-cert", first.cert, "--tls-key", first.key)
    expired = tmp_path / "expired"
    sign_again = ["openssl", "x509", "-in", first.cert, "-key", first.key, "-days", "-1"]
    subprocess.run([*sign_again, "-out", expired], check=True)
    for flags, message in [
        (("--api-key-file", ""), "--api-key-file .*must name a file"),
        (("--tls-cert", expired, "--tls-key", first.key), "--tls-cert has expired"),
        (("--api-key-file", empty), "--api-key-file holds no key"),
        (("--api-key-file", tmp_path / "absent"), "--api-key-file: .*absent"),
        (("--tls-cert", first.cert), "need each other"),
        (("--tls-client-ca", first.cert), "needs --tls-cert"),
        (("--tls-cert", first.key, "--tls-key", first.key), "--tls-cert must hold certificates"),
        (("--tls-cert", first.cert, "--tls-key", first.cert), "--tls-key must hold a private key"),
        (("--tls-cert", first.cert, "--tls-key", second.key), "--tls-key is not the key"),
        ((*pair, "--tls-client-ca", empty), "--tls-client-ca must hold certificates"),
    ]:
        with pytest.raises(ServerError, match=message), serve(MODEL, *flags):
            pass


def test_an_open_port_without_a_key_gets_a_warning(serve, tmp_path):
    keys = tmp_path / "keys"
    keys.write_text("secret\n")
    wide = ("--grpc-listen", "0.0.0.0:0")
    for flags, warnings in [((), 0), (wide, 1), ((*wide, "--api-key-file", keys), 0)]:
        with serve(MODEL, *flags) as server:
            pass
        assert server.log().count("warning Anyone who can reach 0.0.0.0:") == warnings


def test_the_variable_is_a_key_beside_those_of_the_file(serve, tmp_path):
    environment = {"NIBBLE_API_KEY": "secret-variable\r\n"}
    with serve(MODEL, environment=environment) as server:
        assert [verdicts(server, key) for key in (None, "secret")] == [REFUSED] * 2
        assert verdicts(server, "secret-variable") == TAKEN
        assert_probes_are_open(server)
        smoke = [ROOT / "deploy/smoke.sh", server.grpc_address]
        subprocess.run(smoke, env=os.environ | {"NIBBLE_API_KEY": "secret-variable"}, check=True)
    assert "secret" not in server.log()

    (keys := tmp_path / "keys").write_text("secret-file\n")
    with serve(MODEL, "--api-key-file", keys, environment=environment) as server:
        assert [verdicts(server, key) for key in ("secret-file", "secret-variable")] == [TAKEN] * 2
        keys.write_text("")
        eventually(lambda: verdicts(server, "secret-file") == REFUSED)
        assert verdicts(server, "secret-variable") == TAKEN

    for value in (" ", "#secret", "secret and more"):
        with (
            pytest.raises(ServerError, match="NIBBLE_API_KEY") as refusal,
            serve(MODEL, environment={"NIBBLE_API_KEY": value}),
        ):
            pass
        assert "secret" not in str(refusal.value)


def test_an_unknown_variable_is_logged_without_its_value(serve):
    with serve(MODEL, environment={"NIBBLE_APIKEY": "secret"}) as server:
        pass
    assert 'warning Ignoring the unknown variable "NIBBLE_APIKEY"' in server.log()
    assert "secret" not in server.log()


def test_sighup_reloads_the_files_and_the_server_goes_on(serve, authorities, tmp_path):
    first, _ = authorities
    cert, key = first.issue("server")
    (keys := tmp_path / "keys").write_text("secret\n")
    with serve(MODEL, "--api-key-file", keys, "--tls-cert", cert, "--tls-key", key) as server:
        # The files have not changed, so only the signal can cause these lines.
        server.process.send_signal(signal.SIGHUP)
        eventually(lambda: "Reloaded the API keys" in server.log())
        eventually(lambda: "Reloaded the TLS files" in server.log())
        assert verdicts(server, "secret", trusted=first) == TAKEN
    with serve(MODEL) as server:
        server.process.send_signal(signal.SIGHUP)
        eventually(lambda: "SIGHUP" in server.log())
        assert verdicts(server) == TAKEN


LONG_PROMPT = [5 + i % 200 for i in range(400)]


def hits_over_grpc(server, salt="", **caller):
    headers, credentials, _ = credentials_of(**caller)
    with connect(server.grpc_address, credentials) as channel:
        fields = {"token_ids": LONG_PROMPT, "max_tokens": 1, "cache_salt": salt}
        return call(channel, "Generate", list(headers.items()), **fields).usage.cached_tokens


def hits_over_http(server, **caller):
    headers, _, context = credentials_of(**caller)
    _, answer = server.post({"prompt": LONG_PROMPT, "max_tokens": 1}, headers, context)
    return answer["usage"]["prompt_tokens_details"]["cached_tokens"]


@pytest.mark.parametrize("model", [MODEL, "qwen3.5-bf16"])  # The second has state snapshots.
def test_each_key_has_a_prefix_cache_of_its_own(serve, tmp_path, model):
    (keys := tmp_path / "keys").write_text("a\nb\nc\n")
    with serve(model, "--api-key-file", keys, environment={"NIBBLE_API_KEY": "v"}) as server:
        assert hits_over_grpc(server, key="a") == 0
        assert hits_over_http(server, key="a") > 0
        assert hits_over_grpc(server, key="a", salt="other") == 0
        assert hits_over_grpc(server, key="b") == hits_over_http(server, key="c") == 0
        assert hits_over_http(server, key="v") == 0

        # The cache follows the key, and not its line.
        keys.write_text("new\na\n")
        eventually(lambda: verdicts(server, "new") == TAKEN)
        assert hits_over_grpc(server, key="new") == 0
        assert hits_over_grpc(server, key="a") > 0

    with serve(model, "--api-key-file", keys, "--shared-prefix-cache") as server:
        assert hits_over_grpc(server, key="a") == 0
        assert hits_over_http(server, key="new") > 0
        assert hits_over_grpc(server, key="new", salt="other") == 0


def test_each_certificate_has_a_prefix_cache_of_its_own(serve, authorities, tmp_path):
    first, second = authorities
    cert, key = first.issue("server")
    (clients := tmp_path / "clients").write_text(first.cert.read_text() + second.cert.read_text())
    ann, namesake, bob = (
        {"trusted": first, "identity": authority.issue(name)}
        for authority, name in [(first, "ann"), (second, "ann"), (first, "bob")]
    )
    with serve(MODEL, "--tls-cert", cert, "--tls-key", key, "--tls-client-ca", clients) as server:
        assert hits_over_grpc(server, **ann) == 0
        assert hits_over_http(server, **ann) > 0
        assert hits_over_grpc(server, **namesake) == hits_over_http(server, **bob) == 0
