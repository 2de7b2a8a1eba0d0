"""A second set of shards beside the one that the index names."""

import shutil

import pytest

from recorded import MODELS
from server_process import ServerError

EXTRA = ["model-00001-of-00002.safetensors", "model-00002-of-00002.safetensors"]


def two_sets(folder):
    shutil.copytree(MODELS / "llama-bf16", folder)
    for name in EXTRA:
        shutil.copy(folder / "model-00001-of-00003.safetensors", folder / name)
    return folder


def expect_refusal(serve, folder):
    with pytest.raises(ServerError, match=f"two sets of weights.*{EXTRA[0]}"), serve(folder):
        pass


def test_a_folder_is_refused(serve, tmp_path):
    expect_refusal(serve, two_sets(tmp_path / "model"))


def test_a_whole_hub_snapshot_follows_its_index_until_a_shard_is_copied_in(serve, tmp_path):
    blobs = two_sets(tmp_path / "blobs")
    snapshot = tmp_path / "snapshots" / ("a" * 40)
    snapshot.mkdir(parents=True)
    for blob in blobs.iterdir():
        (snapshot / blob.name).symlink_to(blob)
    request = {"prompt": "a", "temperature": 0, "max_tokens": 4, "logprobs": True}
    with serve(snapshot) as server, serve("llama-bf16") as clean:
        assert server.generate(**request).logprobs == clean.generate(**request).logprobs

    (snapshot / EXTRA[0]).unlink()
    shutil.copy(blobs / EXTRA[0], snapshot)
    expect_refusal(serve, snapshot)
