"""Runs nibble-server and the nibble command, for the benchmarks and the end-to-end tests."""

import argparse
import os
import re
import socket
import subprocess
import tempfile
import time
import urllib.error
import urllib.request
from collections.abc import Callable, Mapping, Sequence
from pathlib import Path
from typing import Self

ROOT = Path(__file__).resolve().parent.parent
# A bundle has its programs in bin/.
DEFAULT_BIN = ROOT / "bin" if (ROOT / "bin").is_dir() else ROOT / "build/release/bin"

# Random weights repeat themselves, which would flatter a drafter. It is a variable and not a flag,
# so that a flag overrides it and an older build ignores it.
NO_DRAFTS = {"NIBBLE_DRAFT": "none"}


class ServerError(Exception):
    """The server did not start, or a command against it failed."""


def bench_parser(description: str | None) -> argparse.ArgumentParser:
    """The parser of a benchmark's options, with --bin. Its help keeps the description's lines."""
    parser = argparse.ArgumentParser(
        description=description, formatter_class=argparse.RawDescriptionHelpFormatter
    )
    parser.add_argument("--bin", type=Path, default=DEFAULT_BIN, help="nibble's programs' folder")
    return parser


def run_main(main: Callable[[], None]) -> None:
    """Runs a script, which a ServerError or an OSError ends with its message and no traceback."""
    try:
        main()
    except (ServerError, OSError) as error:
        raise SystemExit(str(error)) from None


def free_addresses(count: int) -> list[str]:
    """Each is left in TIME_WAIT: a server can take it, but for a minute nobody else is given it."""
    addresses = []
    for _ in range(count):
        with socket.create_server(("127.0.0.1", 0)) as listener:
            host, port = listener.getsockname()
            with socket.create_connection((host, port)):
                listener.accept()[0].close()
        addresses.append(f"{host}:{port}")
    return addresses


class ServerProcess:
    """Starts at once, on free loopback ports. As a context manager, waits until it is ready."""

    def __init__(
        self,
        bin_folder: Path,
        *flags: object,
        environment: Mapping[str, str] | None = None,
        name: str = "nibble-server",
        stderr: int = subprocess.STDOUT,
        launcher: Sequence[str] = (),
    ) -> None:
        """`launcher` is a command that execs the server, such as prlimit with its options."""
        self.bin_folder = bin_folder
        self.grpc_address, self.http_address = free_addresses(2)
        program = bin_folder / name
        if not program.is_file():
            raise ServerError(f"there is no {program}: build it, or name its folder with --bin")
        # In the environment, so that `flags` can override them.
        ports = {"NIBBLE_GRPC_LISTEN": self.grpc_address, "NIBBLE_HTTP_LISTEN": self.http_address}
        self._log = tempfile.NamedTemporaryFile(prefix="nibble-server-")  # noqa: SIM115
        self.process = subprocess.Popen(
            [*launcher, program, *map(str, flags)],
            stdin=subprocess.DEVNULL,
            stdout=self._log,
            stderr=stderr,
            env={**os.environ, **ports, **(environment or {})},
        )

    def __enter__(self) -> Self:
        try:
            self.wait_for("/health")
        except BaseException:
            self.stop()
            raise
        return self

    def __exit__(self, *_: object) -> None:
        if self.stop() != 0:
            raise ServerError(f"the server exited with {self.process.returncode}:\n{self.log()}")

    def log(self) -> str:
        return Path(self._log.name).read_text(errors="replace")

    def get(self, path: str) -> tuple[int, str]:
        """The HTTP status and body; the status is 0 while the port is closed."""
        without_proxy = urllib.request.build_opener(urllib.request.ProxyHandler({}))
        try:
            with without_proxy.open(f"http://{self.http_address}{path}", timeout=60) as response:
                return response.status, response.read().decode()
        except urllib.error.HTTPError as error:
            return error.code, error.read().decode()
        except OSError:
            return 0, ""

    def counter(self, name: str) -> float:
        """The sum of a metric's series."""
        found = re.findall(rf"^{name}(?:{{.*}})? (\S+)$", self.get("/metrics")[1], re.MULTILINE)
        return sum(map(float, found))

    def wait_for(self, path: str, timeout_seconds: float = 900) -> None:
        deadline = time.monotonic() + timeout_seconds
        while self.get(path)[0] != 200:
            if self.process.poll() is not None or time.monotonic() > deadline:
                raise ServerError(f"the server never answered {path}:\n{self.log()}")
            time.sleep(0.02)

    def nibble(self, *arguments: object) -> str:
        """The output of a `nibble` command against this server."""
        command = [self.bin_folder / "nibble", *arguments, "--address", self.grpc_address]
        done = subprocess.run(list(map(str, command)), capture_output=True, text=True, check=False)
        if done.returncode != 0:
            raise ServerError(f"{done.stderr}The server's log ends:\n{self.log()[-2000:]}")
        return done.stdout

    def info(self) -> dict[str, str]:
        lines = (line.partition(" ") for line in self.nibble("info").splitlines())
        return {name: value.strip() for name, _, value in lines}

    def stop(self) -> int:
        """Sends SIGTERM, and returns the exit status."""
        self.process.terminate()
        try:
            return self.process.wait(60)
        except subprocess.TimeoutExpired:
            self.process.kill()
            return self.process.wait()
