"""Outside programs, and a server for them to work on."""

import subprocess
from contextlib import contextmanager

from api import Server
from recorded import MODELS
from server_process import DEFAULT_BIN, ROOT


def run(*command, **keywords):
    done = subprocess.run(
        list(map(str, command)), capture_output=True, text=True, cwd=ROOT, **keywords
    )
    assert done.returncode == 0, done.stdout + done.stderr
    return done.stdout


@contextmanager
def running(*command, **keywords):
    with subprocess.Popen(list(map(str, command)), **keywords) as process:
        try:
            yield process
        finally:
            process.kill()


def tiny_server(*flags, bin_folder=DEFAULT_BIN, **keywords):
    model = ("--model", MODELS / "llama-bf16", "--device", "cpu", "--threads", 1)
    return Server(bin_folder, *model, *flags, **keywords)
