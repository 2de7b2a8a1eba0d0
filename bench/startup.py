#!/usr/bin/env python3
"""Writes a full-size checkpoint of a shape, and measures how nibble-server starts from it.

  bench/startup.py                        Llama-3.1-8B in nested NF4: 5.7 GB in a temporary folder
  bench/startup.py --in /data -- --device cuda:1

"Own" memory is what the kernel cannot reclaim: anonymous, shared and the GPU driver's pinned
pages. Total resident memory adds the mapped files, which are the page cache's.
"""

import argparse
import os
import re
import tempfile
import threading
import time
from pathlib import Path

from random_checkpoint import FORMATS, write_checkpoint
from server_process import ServerProcess, bench_parser, run_main
from shape import read_shape


def status_bytes(pid: int, *fields: str) -> int:
    status = Path(f"/proc/{pid}/status").read_text()
    found = re.findall(rf"^(?:{'|'.join(fields)}):\s+(\d+) kB", status, re.MULTILINE)
    return 1024 * sum(map(int, found))


def driver_bytes(pid: int) -> int:
    """Host pages mapped from the driver's devices, which /proc counts with the files."""
    maps = Path(f"/proc/{pid}/smaps").read_text()
    return 1024 * sum(map(int, re.findall(r" /dev/nvidia.*\n(?:.*\n)*?Rss:\s+(\d+) kB", maps)))


class PeakOwnMemory(threading.Thread):
    """Samples it, since the kernel records only the peak of the total."""

    def __init__(self, pid: int) -> None:
        super().__init__(daemon=True)
        self._pid = pid
        self._peak_bytes = 0
        self._done = threading.Event()
        self.start()

    def run(self) -> None:
        while not self._done.wait(0.005):
            try:
                now = status_bytes(self._pid, "RssAnon", "RssShmem")
            except OSError:
                return  # The server exited, which its caller reports.
            self._peak_bytes = max(self._peak_bytes, now)

    def finish(self) -> int:
        self._done.set()
        self.join()
        return self._peak_bytes + driver_bytes(self._pid)


def drop_from_page_cache(files: list[Path]) -> None:
    for path in files:
        with path.open("rb") as file:
            os.fsync(file.fileno())
            os.posix_fadvise(file.fileno(), 0, 0, os.POSIX_FADV_DONTNEED)


def measure(options: argparse.Namespace, folder: Path, disk_bytes: int) -> list[str]:
    start = time.monotonic()
    server = ServerProcess(options.bin, "--model", folder, *options.server_flags)
    own = PeakOwnMemory(server.process.pid)
    with server:
        seconds = time.monotonic() - start
        # "Ready" counts only if it then answers.
        server.nibble("bench", "--prompt-tokens", 16, "--output-tokens", 4)
        info = server.info()
        weight_bytes = int(info["weight_bytes"])
        sizes = (own.finish(), status_bytes(server.process.pid, "VmHWM"), weight_bytes, disk_bytes)
    gigabytes = [f"{size / 1e9:.2f}" for size in sizes]
    return [info["device"], f"{seconds:.1f}", *gigabytes, f"{weight_bytes / disk_bytes:.3f}"]


def main() -> None:
    parser = bench_parser(__doc__)
    parser.add_argument("--shape", default="llama-3.1-8b", help="a name in bench/shapes, or a path")
    parser.add_argument("--format", default="nf4", choices=FORMATS)
    parser.add_argument("--in", dest="parent", type=Path, help="a folder on the disk to measure")
    parser.add_argument("server_flags", nargs="*", help="after --, for nibble-server")
    options = parser.parse_args()

    with tempfile.TemporaryDirectory(prefix="nibble-bench-", dir=options.parent) as name:
        folder = Path(name)
        write_checkpoint(read_shape(options.shape), options.format, folder)
        shards = list(folder.glob("*.safetensors"))
        disk_bytes = sum(shard.stat().st_size for shard in shards)
        print(
            "| Page cache | Device | Ready, s | Peak own, GB | Peak resident, GB"
            " | Weights, GB | On disk, GB | Ratio |\n|---|---|" + "---:|" * 6
        )
        drop_from_page_cache(shards)
        for cache in ("cold", "warm"):
            row = [cache, *measure(options, folder, disk_bytes)]
            print(f"| {' | '.join(row)} |", flush=True)


if __name__ == "__main__":
    run_main(main)
