"""conda_install.py FOLDER PACKAGE...: installs from conda-forge where there is no conda."""

import asyncio
import os
import sys
import traceback
from pathlib import Path

from rattler import VirtualPackage, install, solve


async def main(folder: Path, packages: list[str]) -> None:
    # Virtual packages describe the host, such as its glibc, which many packages require.
    records = await solve(["conda-forge"], packages, virtual_packages=VirtualPackage.detect())
    await install(records, target_prefix=folder, show_progress=False)


if __name__ == "__main__":
    status = 0
    try:
        asyncio.run(main(Path(sys.argv[1]), sys.argv[2:]))
    except Exception:
        traceback.print_exc()
        status = 1
    # One of rattler's Rust threads delivers the result, and still uses the interpreter after it has
    # woken this thread. Python cannot join that thread, and it crashes if the interpreter shuts
    # down under it. So the process ends without that shutdown; the files are complete by now.
    sys.stderr.flush()
    os._exit(status)
