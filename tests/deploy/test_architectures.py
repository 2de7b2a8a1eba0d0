"""Which GPUs a bundle has code for, by the rules of scripts/check_architectures.py,
and what scripts/check_sass.py finds in that code."""

import json
import runpy

from server_process import ROOT

CHECK = runpy.run_path(str(ROOT / "scripts/check_architectures.py"))


def uncovered(*targets):
    return [gpu for gpu in CHECK["GPUS"] if not CHECK["loaded_by"](gpu, targets)]


def test_the_default_bundle_has_something_for_every_gpu():
    presets = json.loads((ROOT / "CMakePresets.json").read_text())["configurePresets"]
    (bundle,) = (preset for preset in presets if preset["name"] == "bundle")
    targets = [
        f"compute_{name.removesuffix('-virtual')}" if "-" in name else f"sm_{name}"
        for name in bundle["cacheVariables"]["NIBBLE_CUDA_ARCHITECTURES"].split(";")
    ]
    assert uncovered(*targets) == []
    # Older PTX would run too, but without PDL and the register budgets of Blackwell.
    assert CHECK["loaded_by"](110, targets) == "compute_100"


def test_code_serves_its_own_family_and_ptx_every_later_gpu():
    assert uncovered("sm_80", "sm_89", "sm_90a", "sm_100", "compute_120") == [87, 88, 110]
    assert uncovered("compute_80") == []
    assert uncovered("compute_90a", "sm_120") == [80, 86, 87, 88, 89, 100, 103, 110, 990]
    assert CHECK["loaded_by"](86, ["compute_80", "sm_80", "sm_89"]) == "sm_80"


def test_a_target_that_one_source_file_lacks_does_not_count():
    listing = """\
ELF file    1: server.1.sm_80.cubin
ELF file    2: server.2.sm_90a.cubin
PTX file    1: server.1.sm_100.ptx
ELF file    3: server.3.sm_90a.cubin
PTX file    2: server.2.sm_100.ptx
"""
    assert CHECK["targets_of"](listing) == {"sm_90a", "compute_100"}


def test_a_descriptor_in_an_odd_register_is_found():
    faulty_kernels = runpy.run_path(str(ROOT / "scripts/check_sass.py"))["faulty_kernels"]
    listing = [
        "Function : sound",
        "LDGSTS.E.BYPASS.128 [R30+0x240], desc[UR10][R6.64] ;",
        "Function : faulty",
        "@!P2 LDGSTS.E.BYPASS.128 [R7+UR0], desc[UR1][R114.64] ;",
    ]
    assert faulty_kernels(listing) == ["faulty"]
