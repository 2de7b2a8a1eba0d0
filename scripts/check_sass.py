"""check_sass.py FILE...: looks in compiled kernels for an instruction that a GPU would refuse.

A memory descriptor is a pair of uniform registers, and so starts at an even one. ptxas can emit an
odd one for a cp.async with an L2 policy: see kernels/cuda/arch/copy_target.cuh.
"""

import re
import subprocess
import sys
from collections.abc import Iterable


def faulty_kernels(listing: Iterable[str]) -> list[str]:
    kernels, kernel = [], ""
    for line in listing:
        if "Function : " in line:
            kernel = line.split()[-1]
        elif "LDGSTS" in line and re.search(r"desc\[UR\d*[13579]\]", line):
            kernels.append(kernel)
    return list(dict.fromkeys(kernels))


def main(files: list[str]) -> int:
    faults = 0
    for file in files:
        command = ["cuobjdump", "--dump-sass", file]
        with subprocess.Popen(command, stdout=subprocess.PIPE, text=True) as process:
            for kernel in faulty_kernels(process.stdout or ()):
                print(f"{file}: {kernel} has an illegal cp.async")
                faults += 1
        faults += process.returncode != 0
    return int(faults > 0)


if __name__ == "__main__":
    sys.exit(main(sys.argv[1:]) if len(sys.argv) > 1 else __doc__)
