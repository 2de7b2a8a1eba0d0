"""--config-overrides gives the model of an edited copy."""

import json
import shutil
import subprocess

import pytest

from recorded import MODELS

YARN = {"rope_type": "yarn", "factor": 4.0, "original_max_position_embeddings": 256}


def behaviour(server):
    answer = server.generate(
        token_ids=range(3, 60), max_tokens=8, temperature=0, logprobs=True, ignore_eos=True
    )
    return server.call("GetModelInfo").max_context, list(answer.logprobs)


@pytest.mark.parametrize("name", ["qwen3-w8a16", "qwen3.5-affine4"])
def test_yarn_without_a_copy(serve, tmp_path, name):
    overrides = {"rope_scaling": YARN, "max_position_embeddings": 1024}
    copy = shutil.copytree(MODELS / name, tmp_path / "copy")
    config = json.loads((copy / "config.json").read_text())
    config.get("text_config", config).update(overrides)
    (copy / "config.json").write_text(json.dumps(config))
    with serve(copy, "--deterministic") as server:
        expected = behaviour(server)
    with serve(name, "--deterministic", "--config-overrides", json.dumps(overrides)) as server:
        assert behaviour(server) == expected
    with serve(name, "--deterministic") as server:
        assert behaviour(server)[1] != expected[1]


def test_check_sees_the_overrides(bin_folder):
    flags = ["--check", "--model", MODELS / "qwen3-w8a16", "--config-overrides"]
    command = [bin_folder / "nibble-server", *flags, '{"hidden_size": "wide"}']
    done = subprocess.run(command, capture_output=True, text=True, timeout=60, check=False)
    assert done.returncode == 1
    assert "config.json with --config-overrides: hidden_size must be" in done.stderr
