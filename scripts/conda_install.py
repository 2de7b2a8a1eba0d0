"""conda_install.py FOLDER PACKAGE...: installs from conda-forge where there is no conda."""

import asyncio
import sys
from pathlib import Path

from rattler import install, solve


async def main(folder: Path, packages: list[str]) -> None:
    records = await solve(["conda-forge"], packages)
    await install(records, target_prefix=folder, show_progress=False)


if __name__ == "__main__":
    asyncio.run(main(Path(sys.argv[1]), sys.argv[2:]))
