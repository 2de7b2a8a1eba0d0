"""The server with the tools around it: grpcurl, promtool, nibble and the benchmarks."""

import json
import os
import re
import subprocess
import sys

import pytest

from recorded import IMAGES, MODELS, read_expected
from server_process import ROOT, free_addresses
from shape import read_shape

MODEL = "llama-nf4"


def run(*command, **keywords):
    return subprocess.run(list(map(str, command)), capture_output=True, text=True, **keywords)


def smoke(*arguments):
    return run(ROOT / "deploy/smoke.sh", *arguments)


@pytest.fixture(scope="module")
def server(serve):
    with serve(MODEL) as server:
        yield server


def assert_steps_follow_the_callers(server):
    request = {"prompt": "Once upon a time", "max_tokens": 32, "ignore_eos": True}
    gemv, qmm = server.steps()
    server.generate(**request)
    # One step reads the prompt and samples the first token.
    assert server.steps() == (gemv + 31, qmm + 1)

    gemv, qmm = server.steps()
    server.generate_together([request] * 16)
    gemv_after, qmm_after = server.steps()
    print(f"16 callers took {gemv_after - gemv} gemv steps and {qmm_after - qmm} qmm steps")
    assert qmm_after - qmm > 16  # More than their prompts could account for.


def test_steps_are_gemv_for_one_caller_and_qmm_for_many(serve):
    with serve(MODEL, "--draft", "none") as server:
        assert_steps_follow_the_callers(server)


def test_a_real_model_answers_grpcurl(serve, real_model):
    with serve(real_model) as server:
        done = smoke(server.grpc_address, "Paris")
        print(server.nibble("info"), done.stdout)
        assert done.returncode == 0, done.stderr
    with serve(real_model, "--draft", "none") as server:
        assert_steps_follow_the_callers(server)


def test_the_smoke_script_tells_good_from_bad(server, serve):
    done = smoke(server.grpc_address)
    assert done.returncode == 0, done.stderr

    def assert_fails(check, *arguments):
        done = smoke(*arguments)
        assert done.returncode == 1
        assert f"FAILED: {check}" in done.stderr

    assert_fails("health", *free_addresses(1))
    assert_fails("text", server.grpc_address, "what no random model says")
    with serve(MODEL, "--random-weights") as healthy_without_text:
        assert_fails("stream", healthy_without_text.grpc_address)


def test_promtool(server):
    server.generate(prompt="a", max_tokens=4)
    for done in (
        run("promtool", "check", "metrics", input=server.get("/metrics")[1]),
        run("promtool", "check", "config", ROOT / "deploy/prometheus.yml"),
    ):
        assert done.returncode == 0, done.stdout + done.stderr


def test_the_nibble_command(server, bin_folder):
    environment = os.environ | {"NIBBLE_ADDRESS": server.grpc_address}

    def nibble(*arguments, **keywords):
        command = [bin_folder / "nibble", *arguments]
        return subprocess.run(command, capture_output=True, env=environment, **keywords)

    assert nibble("health").stdout == b"SERVING\n"
    assert server.info()["name"] == MODEL

    prompt = read_expected(MODEL)["cases"][1]["text"]
    text = server.generate(prompt=prompt, temperature=0, max_tokens=12).text
    greedy = ("generate", "--temperature=0", "--max-tokens=12")
    for done in (nibble(*greedy, prompt), nibble(*greedy, input=f"{prompt}\n".encode())):
        assert (done.returncode, done.stdout.decode()) == (0, text.removesuffix("\n") + "\n")

    refused = nibble("generate", "--top-p=7", prompt)
    assert refused.returncode == 1
    assert b"top_p" in refused.stderr


def test_nibble_bench_counts_what_the_server_counts(server):
    before = server.metric("nibble_generated_tokens_total")
    load = ("--callers", 6, "--prompt-tokens", 100, "--output-tokens", 20)
    for _ in range(2):
        result = json.loads(server.nibble("bench", "--json", *load))
        counts = [result[f"{kind}_tokens"] for kind in ("prompt", "cached", "generated")]
        assert counts == [600, 0, 120]
    assert server.metric("nibble_generated_tokens_total") - before == 240


@pytest.mark.parametrize(
    ("script", "options", "row"),
    [
        ("serving.py", ["--loads", "decode:2x32", "first-token:1x8"], "| Decode 2 x 32, tokens/s"),
        ("startup.py", ["--format", "nf4"], "| warm |"),
        ("startup.py", ["--format", "affine3"], "| warm |"),
    ],
)
def test_a_benchmark_runs(bin_folder, device, script, options, row):
    done = run(
        *(sys.executable, ROOT / "bench" / script, "--bin", bin_folder, *options),
        *("--shape", MODELS / "llama-bf16", "--", "--device", device, "--kv-cache-tokens", 2048),
    )
    assert done.returncode == 0, done.stderr
    assert row in done.stdout


def test_a_random_checkpoint_loads_and_overwrites_nothing(serve, tmp_path):
    script = (sys.executable, ROOT / "bench/random_checkpoint.py", MODELS / "llama-bf16")
    assert run(*script, "fp8-block", tmp_path / "blocks").returncode == 0
    assert "exists already" in run(*script, "bf16", tmp_path / "blocks").stderr
    with serve(tmp_path / "blocks") as server:
        assert "fp8" in json.dumps(server.info()).lower()
        assert len(server.generate(token_ids=[5], max_tokens=2, ignore_eos=True).token_ids) == 2


def test_the_benchmark_of_images_outlives_streams_that_fill_the_context(bin_folder):
    tower = {"depth": 1, "hidden_size": 32, "intermediate_size": 32, "num_heads": 2}
    done = run(
        *(sys.executable, ROOT / "bench/images.py", "--bin", bin_folder, "--runs=1", "--streams=2"),
        *("--shape", MODELS / "qwen3.5-bf16", "--tower", json.dumps(tower)),
        *("--image", IMAGES / "tall.jpg", "--", "--device=cpu", "--kv-cache-tokens", 8192),
        *("--max-context", 128),
    )
    assert done.returncode == 0, done.stderr
    [image, text] = re.findall(r"\| (?:Image|Text) \| (\d+) \|", done.stdout)
    assert image == text


def test_the_serving_benchmark_saves_every_part_and_outlives_one_that_fails(
    bin_folder, device, tmp_path
):
    for program in ("nibble", "nibble-server"):  # But no cuda_bench.
        (tmp_path / program).symlink_to((bin_folder / program).resolve())
    saved = tmp_path / "figures.json"
    done = run(
        *(sys.executable, ROOT / "bench/serving.py", "--bin", tmp_path, "--all", "--runs", 1),
        *("--shape", MODELS / "llama-bf16", "--loads", "decode:2x32", "--output", saved),
        *("--long-prompt-tokens", 5000, "--", "--device", device),
        *("--max-running", 64, "--kv-cache-tokens", 200000),
    )
    assert done.returncode == 1
    assert done.stderr.endswith("not measured in full: the roof; the kernel table\n"), done.stderr
    (model,) = json.loads(saved.read_bytes())["models"].values()
    variants = ("", " unary", " sampled", " deterministic")
    assert set(model["figures"]) == {"nf4", *(f"affine4{variant}" for variant in variants)}
    assert model["long_prompt"]["longest_wait_ms"] > 0
    for heading in ("Its cost in affine4", "Cost of streaming", "Cost of sampling"):
        assert heading in done.stdout
    assert run(sys.executable, ROOT / "bench/table.py", saved).stdout == done.stdout


def test_the_serving_benchmark_gives_only_agents_a_hybrids_prefix_cache(
    bin_folder, device, tmp_path
):
    narrow = {"hidden_size": 256, "intermediate_size": 256, "num_hidden_layers": 4}
    narrow |= {"num_attention_heads": 1, "num_key_value_heads": 1}
    narrow |= {"linear_num_key_heads": 1, "linear_num_value_heads": 1}
    narrow |= {"vocab_size": 512, "bos_token_id": 1, "eos_token_id": 2}
    (tmp_path / "config.json").write_text(json.dumps(read_shape("qwen3.5-27b") | narrow))
    done = run(
        *(sys.executable, ROOT / "bench/serving.py", "--bin", bin_folder, "--shape", tmp_path),
        *("--formats", "affine4", "--runs", 1, "--loads", "agents:2x600", "decode:1x8"),
        *("--", "--device", device, "--kv-cache-tokens", 20000),
    )
    assert done.returncode == 0, done.stderr
    assert done.stderr.count("the server is ready") == 2
    assert "| 2 agents after 600 shared tokens, s a turn |" in done.stdout


def test_the_benchmark_of_a_mixture_shows_that_its_routes_spread(bin_folder, device, tmp_path):
    narrow = {"hidden_size": 256, "moe_intermediate_size": 64, "num_hidden_layers": 8}
    narrow |= {"num_attention_heads": 4, "num_key_value_heads": 1, "head_dim": 64}
    narrow |= {"vocab_size": 16384, "bos_token_id": 1, "eos_token_id": 2}
    (tmp_path / "config.json").write_text(json.dumps(read_shape("qwen3-30b-a3b") | narrow))
    done = run(
        *(sys.executable, ROOT / "bench/serving.py", "--bin", bin_folder, "--shape", tmp_path),
        *("--formats", "affine4", "--loads", "first-token:1x8", "--", "--device", device),
        *("--max-running", 128, "--kv-cache-tokens", 16384),
    )
    assert done.returncode == 0, done.stderr
    touched = re.findall(r"step of (\d+) tokens touches: (\S+) of 128", done.stderr)
    # What tokens touch that each choose 8 experts of 128 by themselves.
    independent = {tokens: 128 * (1 - (15 / 16) ** tokens) for tokens in (8, 32, 128)}
    assert {int(t): float(count) for t, count in touched} == pytest.approx(independent, rel=0.05)


def test_servers_that_start_together_get_different_ports():
    assert len({free_addresses(1)[0] for _ in range(500)}) == 500
