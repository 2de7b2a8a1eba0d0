"""Starting, failing to start, and stopping."""

import shutil
import signal
import socket

import grpc
import pytest

from api import TIMEOUT_SECONDS, Server, eventually
from recorded import MODELS

MODEL = "llama-nf4"


def failure_of(server):
    """The log of a server that must stop by itself."""
    try:
        assert server.process.wait(TIMEOUT_SECONDS) in (1, 2), server.log()
    finally:
        server.stop()
    return server.log()


def test_the_environment_sets_flags_and_flags_win(bin_folder, device):
    environment = {
        "NIBBLE_MODEL": str(MODELS / MODEL),
        "NIBBLE_DEVICE": device,
        "NIBBLE_SERVED_MODEL_NAME": "from-environment",
        "NIBBLE_MAX_CONTEXT": "300",
        "NIBBLE_KV_CACHE_TOKENS": "1024",
        "NIBBLE_NO_PREFIX_CACHE": "true",
    }
    with Server(bin_folder, "--kv-cache-tokens", 2048, environment=environment) as server:
        info = server.call("GetModelInfo")
        answers = [server.generate(token_ids=range(200), max_tokens=1) for _ in range(2)]
    assert (info.name, info.max_context, info.kv_cache_tokens) == ("from-environment", 300, 2048)
    assert info.device.lower().startswith(device)
    assert answers[1].usage.cached_tokens == 0


def test_a_bad_variable_is_named(serve):
    server = serve(MODEL, environment={"NIBBLE_MAX_CONTEXT": "long"})
    assert "NIBBLE_MAX_CONTEXT" in failure_of(server)


@pytest.mark.parametrize("protocol", ["grpc", "http"])
def test_a_port_in_use_stops_the_start(serve, protocol):
    with serve(MODEL) as first:
        address = getattr(first, f"{protocol}_address")
        assert address in failure_of(serve(MODEL, f"--{protocol}-listen", address))
        assert len(first.generate(prompt="a", max_tokens=2, ignore_eos=True).token_ids) == 2


@pytest.mark.parametrize("damage", ["missing", "truncated"])
def test_a_damaged_shard_stops_the_start(serve, tmp_path, damage):
    folder = shutil.copytree(MODELS / "llama-bf16", tmp_path / "model")
    shard = sorted(folder.glob("*.safetensors"))[1]
    if damage == "missing":
        shard.unlink()
    else:
        shard.write_bytes(shard.read_bytes()[:-100])
    assert shard.name in failure_of(serve(folder))


@pytest.fixture
def loading_server(serve, tmp_path):
    """It waits for a stand-in for the Hub, which accepts its connection and never answers."""
    with socket.create_server(("127.0.0.1", 0)) as hub:
        environment = {
            "HF_ENDPOINT": f"http://127.0.0.1:{hub.getsockname()[1]}",
            "HF_HUB_CACHE": str(tmp_path),
            "HF_TOKEN": "none",
            "HF_HUB_OFFLINE": "0",
            "TRANSFORMERS_OFFLINE": "0",
            "HF_HUB_ETAG_TIMEOUT": str(TIMEOUT_SECONDS),
            "HF_HUB_DOWNLOAD_TIMEOUT": str(TIMEOUT_SECONDS),
        }
        server = serve("example/model", environment=environment)
        try:
            server.wait_for("/live")
            hub.settimeout(TIMEOUT_SECONDS)
            with hub.accept()[0]:
                yield server
        finally:
            server.stop()


def test_the_ports_answer_while_loading(loading_server):
    assert loading_server.get("/live")[0] == 200
    assert loading_server.get("/health")[0] == 503
    assert loading_server.metric("nibble_requests_running", 'model_name="example/model"') == 0
    with pytest.raises(grpc.RpcError) as refusal:
        loading_server.generate(prompt="a")
    assert refusal.value.code() == grpc.StatusCode.UNAVAILABLE
    # The refusal was the server's, and not a closed port's.
    assert loading_server.metric("nibble_requests_total", 'outcome="refused"') == 1


def test_sighup_while_loading_does_not_stop_the_server(loading_server):
    loading_server.process.send_signal(signal.SIGHUP)
    eventually(lambda: "SIGHUP" in loading_server.log())
    assert loading_server.get("/live")[0] == 200


def test_sigterm_while_loading_exits_0(loading_server):
    assert loading_server.stop() == 0
