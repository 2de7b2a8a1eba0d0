"""--config-overrides gives the model of an edited copy."""

import json
import shutil
import subprocess

import pytest

from recorded import MODELS

YARN = {"rope_type": "yarn", "factor": 4.0, "original_max_position_embeddings": 256}


def copy_with(folder, name, keys):
    copy = shutil.copytree(MODELS / name, folder / "copy")
    config = json.loads((copy / "config.json").read_text())
    (copy / "config.json").write_text(json.dumps(config | keys))
    return copy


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


@pytest.mark.parametrize("name", ["qwen3.5-bf16", "qwen3.5-affine4"])
def test_a_text_config_reaches_the_decoder_of_either_layout(serve, name):
    overrides = {"text_config": {"rope_parameters": YARN | {"factor": 16.0}}}
    with serve(name, "--config-overrides", json.dumps(overrides)) as server:
        assert server.call("GetModelInfo").max_context == 4096


def test_a_key_that_both_levels_have_reaches_the_decoder(serve, tmp_path):
    copy = copy_with(tmp_path, "qwen3.5-affine4", {"max_position_embeddings": 2048})
    with serve(copy, "--config-overrides", '{"max_position_embeddings": 512}') as server:
        assert server.call("GetModelInfo").max_context == 512


@pytest.mark.parametrize(
    ("name", "in_file", "overrides", "message"),
    [
        ("qwen3-w8a16", {}, {"hidden_size": "wide"}, "hidden_size must be"),
        ("llama-bf16", {"rope_scaling": YARN}, {"rope_parameters": YARN}, "rope_scaling wins"),
        ("llama-bf16", {}, {"rope_theta": 5}, "the rope_theta inside rope_parameters wins"),
        ("qwen3.5-affine4", {}, {"rope_theta": 5}, "the rope_theta inside rope_parameters wins"),
    ],
)
def test_check_sees_the_overrides(bin_folder, tmp_path, name, in_file, overrides, message):
    flags = ["--check", "--model", copy_with(tmp_path, name, in_file), "--config-overrides"]
    command = [bin_folder / "nibble-server", *flags, json.dumps(overrides)]
    done = subprocess.run(command, capture_output=True, text=True, timeout=60, check=False)
    assert done.returncode == 1
    assert f"config.json with --config-overrides: {message}" in done.stderr
