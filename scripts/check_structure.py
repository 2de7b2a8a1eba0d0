"""Checks that the product's includes agree with its folders and its CMake targets.

- The folders within a folder form no include cycle. The files that lie directly in it count as
  one more folder.
- Each CMakeLists.txt lists in DEPS every target and library whose headers its files include.
- None of them turns optimization off for a file.
"""

import graphlib
import re
import sys
from collections import defaultdict
from collections.abc import Iterator
from pathlib import Path

ROOTS = ["base", "kernels", "backend", "server", "client"]
SUFFIXES = {".cc", ".h", ".cu", ".cuh"}
# The dispatcher of the matrix products and its kernels share the types in their parent folder.
ONE_UNIT = {Path("kernels/cuda/matmul")}
# A library's headers, and a part of its target's name.
LIBRARIES = {
    "boost/": "Boost::",
    "CLI/": "CLI11::",
    "curl/": "CURL::",
    "histedit.h": "LIBEDIT",
    "hwy/": "hwy::",
    "jpeglib.h": "LIBJPEG",
    "libexif/": "LIBEXIF",
    "nlohmann/json.hpp": "nlohmann_json::",
    "oniguruma.h": "ONIGURUMA",
    "openssl/": "OpenSSL::",
    "prometheus/": "prometheus-cpp::",
    "spdlog/": "spdlog::",
    "spng.h": "SPNG",
    "utf8proc.h": "UTF8PROC",
    "webp/": "WEBP",
    "nibble/v1/": "nibble_proto",
}


def read_includes() -> Iterator[tuple[Path, str]]:
    for root in ROOTS:
        for file in sorted(Path(root).rglob("*")):
            if file.suffix in SUFFIXES:
                for header in re.findall(r'^#include [<"](.+?)[>"]', file.read_text(), re.M):
                    yield file, header


def find_cycles(includes: list[tuple[Path, str]]) -> Iterator[str]:
    uses: dict[Path, set[Path]] = defaultdict(set)
    for file, header in includes:
        user, used = file.parent, Path(header).parent
        if user == used or not Path(header).is_file():
            continue
        common = next(p for p in [user, *user.parents] if used.is_relative_to(p))
        if common not in ONE_UNIT:
            depth = len(common.parts) + 1
            nodes = [Path(*f.parts[:depth]) if f != common else f / "*" for f in (user, used)]
            uses[nodes[0]].add(nodes[1])
    try:
        graphlib.TopologicalSorter(uses).prepare()
    except graphlib.CycleError as error:
        yield "an include cycle: " + " -> ".join(map(str, reversed(error.args[1])))


def lists_of(file: Path) -> Path:
    return next(p / "CMakeLists.txt" for p in file.parents if (p / "CMakeLists.txt").exists())


def find_undeclared(includes: list[tuple[Path, str]]) -> Iterator[str]:
    for file, header in includes:
        lists = lists_of(file)
        declared = " ".join(re.findall(r"\bDEPS\b([^)]*)", lists.read_text()))
        if not Path(header).is_file():
            for prefix, library in LIBRARIES.items():
                if header.startswith(prefix) and library not in declared:
                    yield f"{lists} must list {library}"
        elif (owner := lists_of(Path(header))) != lists:
            targets = re.findall(r"nibble_library\((\w+)", owner.read_text())
            if not set(targets) & set(declared.split()):
                yield f"{lists} must list {' or '.join(dict.fromkeys(targets))}"


def find_unoptimized() -> Iterator[str]:
    """The linker may take such a file's copy of an inline function for the whole program."""
    for root in ROOTS:
        for lists in sorted(Path(root).rglob("CMakeLists.txt")):
            if "-O0" in lists.read_text():
                yield f"{lists} has -O0, which slows the standard library for all of its program"


if __name__ == "__main__":
    found = list(read_includes())
    faults = dict.fromkeys([*find_cycles(found), *find_undeclared(found), *find_unoptimized()])
    sys.exit("\n".join(faults) or None)
