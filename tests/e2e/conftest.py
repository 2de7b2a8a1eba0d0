import gc
import os
import sys
from pathlib import Path

import pytest

pytest.register_assert_rewrite("api", "recorded")

from api import Server  # noqa: E402
from recorded import GGUF_MODELS, GRANITE, MODELS, SMOLLM2  # noqa: E402
from server_process import DEFAULT_BIN, ROOT  # noqa: E402

REAL_MODELS = {
    SMOLLM2: ("--smollm2", "HuggingFaceTB/SmolLM2-135M-Instruct"),
    GRANITE: ("--granite", "ibm-granite/granite-3.1-1b-a400m-instruct"),
}
MODEL_PARAMETERS = ("model", "name", "base", "shape", "weight_format")


def pytest_addoption(parser):
    parser.addoption("--bin", type=Path, default=DEFAULT_BIN, help="the programs' folder")
    parser.addoption("--device", default="cpu", help="the server's --device")
    for option, hub_id in REAL_MODELS.values():
        parser.addoption(
            option, default=hub_id, help=f"a folder with {hub_id}, in place of the Hub"
        )
    parser.addoption("--smollm2-gguf", type=Path, help="SmolLM2 as a Q4_K_M file")
    parser.addoption(
        "--model",
        action="append",
        default=[],
        help="one more real model that must answer sensibly; repeatable",
    )


def pytest_configure():
    # The caller's own settings would reach every server and command.
    for name in list(os.environ):
        if name.startswith("NIBBLE_"):
            del os.environ[name]
    os.environ["no_proxy"] = f"127.0.0.1,{os.environ.get('no_proxy', '')}"
    os.environ["PATH"] += f":{ROOT}/.tools/bin:/usr/sbin"


def pytest_generate_tests(metafunc):
    if "real_model" in metafunc.fixturenames:
        extra = metafunc.config.getoption("model")
        ids = [SMOLLM2, *(f"extra{index}" for index in range(len(extra)))]
        metafunc.parametrize("real_model", [SMOLLM2, *extra], ids=ids)


@pytest.hookimpl(tryfirst=True)
def pytest_collection_modifyitems(items):
    """Groups the tests for pytest-xdist, which runs each group in one worker.

    The tests of one file and model stay together, since they share servers. A file's large
    tests form one group, so that they run one at a time and fit on the GPU. A mark's
    `among` names another file, whose group the test joins.
    """
    if "PYTEST_XDIST_WORKER" not in os.environ:
        return
    for item in items:
        params = item.callspec.params if hasattr(item, "callspec") else {}
        models = [str(params[key]) for key in MODEL_PARAMETERS if key in params]
        group = "-".join([item.path.stem, *models])
        if large := item.get_closest_marker("large"):
            group = f"{large.kwargs.get('among', item.path.stem)}-large"
        item.add_marker(pytest.mark.xdist_group(group))


@pytest.fixture(autouse=True)
def release_gpu_memory(request):
    """Torch would keep what a large test has freed, and other workers' servers need it."""
    yield
    if request.node.get_closest_marker("large") and (torch := sys.modules.get("torch")):
        gc.collect()
        torch.cuda.empty_cache()


@pytest.fixture(scope="session")
def device(pytestconfig):
    return pytestconfig.getoption("device")


@pytest.fixture(scope="session")
def bin_folder(pytestconfig):
    return pytestconfig.getoption("bin").resolve()


@pytest.fixture(scope="session")
def serve(pytestconfig, bin_folder, device):
    """serve(MODEL, FLAG...) starts a server on a name in tests/data/models, or on a path."""

    def start(model, *flags, environment=None, **keywords):
        if model in REAL_MODELS:
            option, _ = REAL_MODELS[model]
            model = pytestconfig.getoption(option)
        elif model in GGUF_MODELS or (MODELS / model / "config.json").exists():
            model = MODELS / model
        # By default a server would take the whole GPU.
        settings = {"NIBBLE_DEVICE": device, "NIBBLE_KV_CACHE_TOKENS": "16384"}
        settings |= environment or {}
        return Server(bin_folder, "--model", model, *flags, environment=settings, **keywords)

    return start
