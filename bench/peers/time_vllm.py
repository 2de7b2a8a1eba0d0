"""Times vLLM's engine, with no network in between, on the loads of bench/serving.py.

python -m peers.time_vllm CHECKPOINT_FOLDER [ENGINE_OPTION=VALUE ...]
"""

import json
import random
import statistics
import sys
import time

from vllm import LLM, SamplingParams

from loads import ALL_LOADS, OUTPUT_TOKENS, RUNS, Load


def seconds(engine: LLM, load: Load, output_tokens: int) -> float:
    sampling = SamplingParams(
        temperature=0, max_tokens=output_tokens, ignore_eos=True, detokenize=False
    )
    runs = []
    for _ in range(RUNS):
        prompts = [
            {"prompt_token_ids": random.choices(range(100_000), k=load.prompt_tokens)}
            for _ in range(load.callers)
        ]
        start = time.perf_counter()
        answers = engine.generate(prompts, sampling, use_tqdm=False)
        runs.append(time.perf_counter() - start)
        assert all(len(answer.outputs[0].token_ids) == output_tokens for answer in answers)
    return statistics.median(runs)


def measure(engine: LLM, load: Load) -> float:
    first = seconds(engine, load, 1)
    if load.kind == "decode":
        return load.decode_rate(first, seconds(engine, load, OUTPUT_TOKENS))
    return load.callers * load.prompt_tokens / first if load.kind == "prefill" else first * 1e3


def main() -> None:
    engine = LLM(
        sys.argv[1],
        skip_tokenizer_init=True,
        max_model_len=20480,
        enable_prefix_caching=False,
        **dict(argument.split("=") for argument in sys.argv[2:]),
    )
    figures = {name: round(measure(engine, Load.parse(name)), 1) for name in ALL_LOADS}
    print(json.dumps({"figures": figures}, indent=2))


if __name__ == "__main__":
    main()
