"""check_architectures.py PROGRAM: checks that every GPU from Ampere on can load its kernels."""

import re
import subprocess
import sys
from collections import Counter
from collections.abc import Collection

# Compute capabilities. The last stands for every GPU that is yet to come.
GPUS = [80, 86, 87, 88, 89, 90, 100, 103, 110, 120, 121, 990]
# NVIDIA does not promise that a Tegra runs the machine code of an earlier GPU.
TEGRAS = {87, 88, 110}


def loaded_by(gpu: int, targets: Collection[str]) -> str | None:
    """The one that the driver picks of `targets`, such as sm_90a or compute_100, which is PTX."""
    usable = []
    for target in targets:
        kind, name = target.split("_")
        number, is_code = int(name.rstrip("af")), kind == "sm"
        if name.endswith("a") or (is_code and gpu in TEGRAS):
            runs = number == gpu
        elif is_code or name.endswith("f"):
            runs = number <= gpu and number // 10 == gpu // 10
        else:
            runs = number <= gpu
        if runs:
            usable.append((is_code, number, target))
    return max(usable)[2] if usable else None


def targets_of(listing: str) -> set[str]:
    """The targets in cuobjdump's listing that every source file was compiled for."""
    counts = Counter(
        ("sm_" if suffix == "cubin" else "compute_") + name
        for name, suffix in re.findall(r"\.sm_(\w+)\.(cubin|ptx)$", listing, re.MULTILINE)
    )
    return {target for target, count in counts.items() if count == max(counts.values())}


def main(program: str) -> int:
    command = ["cuobjdump", "--list-elf", "--list-ptx", program]
    targets = targets_of(subprocess.check_output(command, text=True))
    loaded = {gpu: loaded_by(gpu, targets) for gpu in GPUS}
    for gpu, target in loaded.items():
        print("later GPUs:" if gpu == GPUS[-1] else f"sm_{gpu}:", target or "NO CODE OR PTX")
    return 0 if all(loaded.values()) else 1


if __name__ == "__main__":
    sys.exit(main(sys.argv[1]) if len(sys.argv) == 2 else __doc__)
