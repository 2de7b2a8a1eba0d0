"""The Helm chart, sets of values for it, and the chart as it was released."""

import json
import subprocess

import pytest
import yaml
from programs import run

from server_process import ROOT

CHART = ROOT / "deploy/helm/nibble"
RELEASED_COMMIT = "fc85ee3"
REQUIRED = ("--set", "image.repository=example/nibble,model=org/model")


def values(name):
    return yaml.safe_load((ROOT / f"tests/deploy/values/{name}.yaml").read_bytes())


def render(settings=None, release="test", namespace="default", chart=CHART):
    """The objects that Helm would install, by their kind. The headless Service is "Headless"."""
    command = ("helm", "template", release, chart, "--namespace", namespace, *REQUIRED, "-f", "-")
    return by_kind(yaml.safe_load_all(run(*command, input=json.dumps(settings or {}))))


def by_kind(objects):
    return {
        "Headless" if item.get("spec", {}).get("clusterIP") == "None" else item["kind"]: item
        for item in objects
    }


def pod_of(objects):
    return objects["Deployment"]["spec"]["template"]


def container_of(objects):
    (container,) = pod_of(objects)["spec"]["containers"]
    return container


def unpack_released_chart(folder):
    command = ["git", "cat-file", "-e", RELEASED_COMMIT]
    if subprocess.run(command, cwd=ROOT, capture_output=True).returncode != 0:
        pytest.skip(f"this checkout lacks the released commit, {RELEASED_COMMIT}")
    run("git", "archive", "-o", folder / "chart.tar", f"{RELEASED_COMMIT}:deploy/helm/nibble")
    run("tar", "-xf", folder / "chart.tar", "--one-top-level=nibble", "-C", folder)
    return folder / "nibble"
