"""What can be checked of Compose and Helm without a Docker engine or a cluster."""

import json
import re
from pathlib import Path

import pytest
import yaml
from programs import run

from server_process import DEFAULT_BIN, ROOT

CHART = ("deploy/helm/nibble", "--set", "image.repository=example/nibble,model=org/model")
EVERYTHING = (
    *("--set", "secrets.huggingFace=a,secrets.apiKeys=b,secrets.tls=c,secrets.clientCa=d"),
    *("--set", "serviceMonitor.enabled=true,autoscaling.enabled=true,vllmMetrics=true"),
    *("--set", "cacheClaim=e,args={--max-context,4096},serviceMonitor.labels.team=f"),
)


@pytest.mark.parametrize("target", ["gpu", "cpu"])
def test_compose(target):
    files = ["-f", "deploy/compose.yaml"] + ["-f", "deploy/compose.cpu.yaml"] * (target == "cpu")
    services = json.loads(run("docker-compose", *files, "config", "--format", "json"))["services"]
    nibble = services["nibble"]
    assert f" AS {nibble['build']['target']}\n" in (ROOT / "Dockerfile").read_text()
    assert nibble["environment"]["NIBBLE_DEVICE"] == {"gpu": "cuda", "cpu": "cpu"}[target]
    assert ("nvidia" in str(nibble.get("deploy"))) == (target == "gpu")
    mounts = [volume for service in services.values() for volume in service["volumes"]]
    assert all(Path(mount["source"]).is_file() for mount in mounts if mount["type"] == "bind")


def render(*options):
    run("helm", "lint", "--strict", *CHART, *options)
    objects = yaml.safe_load_all(run("helm", "template", "test", *CHART, *options))
    return {
        (item["kind"], item["metadata"]["name"].removeprefix("test-nibble")): item["spec"]
        for item in objects
    }


@pytest.mark.parametrize("options", [(), EVERYTHING], ids=["plain", "everything"])
def test_helm(options):
    specs = render(*options)
    pod = specs["Deployment", ""]["template"]
    (container,) = pod["spec"]["containers"]
    assert container["resources"]["limits"] == {"nvidia.com/gpu": 1}
    assert "--device=cuda" in container["args"]
    known = run(DEFAULT_BIN / "nibble-server", "--help")
    assert all(flag in known for flag in re.findall(r"--[\w-]+", " ".join(container["args"])))
    mounts = tuple(mount["mountPath"] + "/" for mount in container["volumeMounts"])
    assert all(
        path.startswith(mounts) for path in re.findall(r"=(/\S+)", " ".join(container["args"]))
    )
    assert pod["spec"]["terminationGracePeriodSeconds"] > 10 + 120

    labels = pod["metadata"]["labels"]
    assert specs["Service", "-headless"]["clusterIP"] == "None"
    assert specs["Service", ""]["selector"] == specs["Service", "-headless"]["selector"] == labels
    assert specs["PodDisruptionBudget", ""]["selector"]["matchLabels"] == labels
    optional = {("ServiceMonitor", ""), ("HorizontalPodAutoscaler", "")}
    assert optional & specs.keys() == (optional if options else set())
    assert ("replicas" in specs["Deployment", ""]) == (not options)


def test_helm_writes_numbers_in_full(tmp_path):
    values = tmp_path / "values.yaml"
    values.write_text("{args: [--kv-cache-tokens, 1000000], image: {tag: 20261229}}")
    (container,) = render("-f", values)["Deployment", ""]["template"]["spec"]["containers"]
    assert container["args"][-2:] == ["--kv-cache-tokens", "1000000"]
    assert container["image"] == "example/nibble:20261229"


def test_helm_without_a_gpu():
    (container,) = render("--set", "gpu=false")["Deployment", ""]["template"]["spec"]["containers"]
    assert "--device=cpu" in container["args"] and "limits" not in container["resources"]
