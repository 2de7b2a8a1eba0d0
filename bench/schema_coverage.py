#!/usr/bin/env python3
"""Measures how many of JSONSchemaBench's schemas are accepted, and checks them in both directions.

  git clone https://github.com/guidance-ai/jsonschemabench
  .tools/venv/bin/python bench/schema_coverage.py jsonschemabench

It takes a seeded sample of each split. The answers of random walks through the masks must be valid.
The set's valid instances must pass the masks, as they are and with their keys reversed, unless they
have a key that their object does not list. Its invalid instances must not pass.
"""

import collections
import json
import random
import shutil
import subprocess
import tempfile
from pathlib import Path
from typing import Any

from schema_validator import load, validator_for
from server_process import ROOT, bench_parser

WALKS, MAX_TOKENS = 4, 600
COLUMNS = ("Schemas", "Accepted", "Answers", "Invalid answers", "Valid instances", "Blocked")


def reversed_keys(value: Any) -> Any:
    if isinstance(value, dict):
        return {key: reversed_keys(value[key]) for key in reversed(value)}
    return [reversed_keys(item) for item in value] if isinstance(value, list) else value


def opened(schema: Any, holds_names: bool = False) -> Any:
    """The same schema, with each object that is silent about other keys allowing them."""
    if isinstance(schema, list):
        return [opened(item) for item in schema]
    if not isinstance(schema, dict):
        return schema
    copy = {
        key: value
        if key in ("const", "enum") and not holds_names
        else opened(value, key in ("properties", "definitions", "$defs") and not holds_names)
        for key, value in schema.items()
    }
    return (
        {"additionalProperties": True} | copy if "properties" in copy and not holds_names else copy
    )


class Walker:
    def __init__(self, bin_folder: Path, folder: Path) -> None:
        shutil.copy(ROOT / "tests/data/tokenizers/qwen/tokenizer.json", folder)
        (folder / "tokenizer_config.json").write_text('{"eos_token": "</s>"}')
        command = [str(bin_folder / "grammar_walk"), str(folder), str(WALKS), str(MAX_TOKENS)]
        self.process = subprocess.Popen(command, stdin=subprocess.PIPE, stdout=subprocess.PIPE)

    def run(self, schema: Any, texts: list[str]) -> Any:
        assert self.process.stdin and self.process.stdout
        self.process.stdin.write(json.dumps([json.dumps(schema), *texts]).encode() + b"\n")
        self.process.stdin.flush()
        return json.loads(self.process.stdout.readline())


def check(walker: Walker, path: Path, counts: collections.Counter[str]) -> list[str]:
    """Returns a note for the refusal, or for each disagreement."""
    case = json.loads(path.read_bytes())
    schema, tests = case["schema"], case.get("tests", [])
    texts = [json.dumps(test["data"]) for test in tests]
    texts += [json.dumps(reversed_keys(t["data"]), indent=2, ensure_ascii=False) for t in tests]
    result = walker.run(schema, texts)
    counts["Schemas"] += 1
    if "error" in result:
        return [f"refused: {result['error']}"]
    counts["Accepted"] += 1
    notes = []
    validator = validator_for(json.dumps(schema))
    for answer in (bytes.fromhex(answer).decode() for answer in result["answers"]):
        try:
            error = next(validator.iter_errors(load(answer)), None)
        except Exception as failure:  # The package cannot read some patterns and references.
            counts["Unchecked answers"] += 1
            notes.append(f"unchecked: {failure!r:.200}")
            continue
        counts["Answers"] += 1
        if error:
            counts["Invalid answers"] += 1
            notes.append(f"invalid answer: {error.json_path:.100} {error.message:.300}")
    for test, text, passes in zip(tests * 2, texts, result["passes"], strict=True):
        counts["Valid instances" if test["valid"] else "Invalid instances"] += 1
        if passes == test["valid"]:
            continue
        if passes:
            kind = "Passed though invalid"
        elif walker.run(opened(schema), [text]).get("passes") == [True]:
            kind = "Blocked for an unlisted key"
        else:
            kind = "Blocked"
        counts[kind] += 1
        notes.append(f"{kind}: {test.get('python_error', text)!r:.300}")
    return notes


def main() -> None:
    parser = bench_parser(__doc__)
    parser.add_argument("clone", type=Path, help="a clone of JSONSchemaBench")
    parser.add_argument("--each", type=int, default=100, help="schemas from each split")
    parser.add_argument("--seed", type=int, default=0)
    parser.add_argument(
        "--verbose", action="store_true", help="print each refusal and disagreement"
    )
    options = parser.parse_args()

    print(f"| Split | {' | '.join(COLUMNS)} |\n|---|{'---:|' * len(COLUMNS)}")
    total: collections.Counter[str] = collections.Counter()
    with tempfile.TemporaryDirectory(prefix="nibble-bench-") as folder:
        walker = Walker(options.bin, Path(folder))
        for split in sorted(path.name for path in (options.clone / "data").iterdir()):
            paths = sorted((options.clone / "maskbench/data").glob(f"{split}---*.json"))
            counts: collections.Counter[str] = collections.Counter()
            for path in random.Random(options.seed).sample(paths, min(options.each, len(paths))):
                for note in check(walker, path, counts):
                    if options.verbose:
                        print(f"{path.name}: {note}")
            print(f"| {split} | {' | '.join(f'{counts[c]:,}' for c in COLUMNS)} |", flush=True)
            total += counts
    print(f"| All | {' | '.join(f'{total[c]:,}' for c in COLUMNS)} |\n")
    for name in sorted(total.keys() - set(COLUMNS)):
        print(f"{name}: {total[name]:,}")


if __name__ == "__main__":
    main()
