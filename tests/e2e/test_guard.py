"""API keys, TLS and mutual TLS, on both ports."""

import os
import shutil
import ssl
import subprocess
import threading

import grpc
import pytest

from api import call, connect, eventually
from server_process import ServerError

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


def verdicts(server, key=None, trusted=None, identity=()):
    """The gRPC code and the HTTP status of a new connection to each port; 0 if there is none."""
    headers = {"authorization": f"Bearer {key}"} if key else {}
    credentials = context = None
    if trusted:
        pems = (path.read_bytes() for path in (trusted.cert, *reversed(identity)))
        credentials = grpc.ssl_channel_credentials(*pems)
        context = ssl.SSLContext(ssl.PROTOCOL_TLS_CLIENT)
        context.load_verify_locations(trusted.cert)
        if identity:
            context.load_cert_chain(*identity)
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
        assert [line.get("key_line") for line in server.events("request")][:5] == [1, 1, 4, 4, None]

        keys.write_text("secret-three\n")
        eventually(lambda: verdicts(server, "secret-three") == TAKEN)
        assert verdicts(server, "secret-one") == REFUSED
        keys.write_text("secret with spaces\n")
        eventually(lambda: "Keeping the earlier API keys" in server.log())
        assert verdicts(server, "secret-three") == TAKEN
        keys.write_text("")
        eventually(lambda: verdicts(server, "secret-three") == REFUSED)
        assert verdicts(server) == REFUSED
        assert "holds no key, so every call is refused" in server.log()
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
        assert [line["certificate"] for line in server.events("request")] == ["client-a"] * 2
        assert verdicts(server, trusted=first) == (CODE.UNAVAILABLE, 401)
        assert verdicts(server, trusted=first, identity=unknown) == NO_CONNECTION
        assert_probes_are_open(server)
        options = ("--tls-ca", first.cert, "--tls-cert", known[0], "--tls-key", known[1])
        assert server.nibble("health", *options) == "SERVING\n"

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
            assert server.log().count("warning Anyone who can reach 0.0.0.0:") == warnings
