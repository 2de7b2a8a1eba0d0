"""What the Helm chart renders, and what it refuses."""

import json
import re

import pytest
import yaml
from chart import CHART, REQUIRED, container_of, pod_of, render, unpack_released_chart, values
from programs import run

from server_process import DEFAULT_BIN, ROOT

ALWAYS = {"Deployment", "Service", "Headless", "PodDisruptionBudget"}
OPTIONAL = {"ServiceAccount", "Ingress", "HTTPRoute", "HorizontalPodAutoscaler"}
OPTIONAL |= {"ServiceMonitor", "PrometheusRule"}


@pytest.mark.parametrize("settings", [{}, values("everything")], ids=["plain", "everything"])
def test_the_objects_fit_each_other_and_the_server(settings):
    run("helm", "lint", "--strict", CHART, *REQUIRED, "-f", "-", input=json.dumps(settings))
    objects = render(settings)
    assert objects.keys() == (ALWAYS | OPTIONAL if settings else ALWAYS)
    assert ("replicas" in objects["Deployment"]["spec"]) == (not settings)

    pod, container = pod_of(objects), container_of(objects)
    assert container["resources"]["limits"] == {settings.get("gpuResource", "nvidia.com/gpu"): 1}
    assert "--device=cuda" in container["args"]
    arguments = " ".join(container["args"])
    known = run(DEFAULT_BIN / "nibble-server", "--help")
    assert all(flag in known for flag in re.findall(r"--[\w-]+", arguments))
    mounts = tuple(mount["mountPath"] + "/" for mount in container["volumeMounts"])
    assert all(path.startswith(mounts) for path in re.findall(r"=(/\S+)", arguments))
    # The image's addresses cover both IP families.
    assert "listen" not in json.dumps(container).lower()
    assert pod["spec"]["terminationGracePeriodSeconds"] > 10 + 120
    assert pod["spec"]["automountServiceAccountToken"] is False

    selector = objects["Deployment"]["spec"]["selector"]["matchLabels"]
    assert pod["metadata"]["labels"] == selector | settings.get("podLabels", {})
    assert objects["Service"]["spec"]["selector"] == selector
    assert objects["Headless"]["spec"]["selector"] == selector
    assert objects["PodDisruptionBudget"]["spec"]["selector"]["matchLabels"] == selector


def test_numbers_are_written_in_full():
    settings = {"args": ["--kv-cache-tokens", 1000000], "image": {"tag": 20261229}}
    container = container_of(render(settings))
    assert container["args"][-2:] == ["--kv-cache-tokens", "1000000"]
    assert container["image"] == "example/nibble:20261229"


def test_without_a_gpu():
    container = container_of(render({"gpu": False}))
    assert "--device=cpu" in container["args"] and "limits" not in container["resources"]


def test_routes_lead_to_the_http_port():
    objects = render(values("everything"))
    backend = {"service": {"name": "test-nibble", "port": {"name": "http"}}}
    assert [
        (rule["host"], path["path"], path["pathType"], path["backend"])
        for rule in objects["Ingress"]["spec"]["rules"]
        for path in rule["http"]["paths"]
    ] == [
        ("api.example.com", "/v1", "Prefix", backend),
        ("api.example.com", "/tokenize", "Exact", backend),
        ("*.chat.example.com", "/", "Prefix", backend),
    ]
    added = {"backendRefs": [{"name": "test-nibble", "port": 8000}], "timeouts": {"request": "1h"}}
    rules = values("everything")["httpRoute"]["rules"]
    assert objects["HTTPRoute"]["spec"]["rules"] == [added | rule for rule in rules]
    plain = render({"httpRoute": {"enabled": True, "parentRefs": [{"name": "public"}]}})
    assert plain["HTTPRoute"]["spec"]["rules"] == [added]


def test_an_existing_service_account_is_used_and_not_created():
    objects = render({"serviceAccount": {"name": "reader", "automount": True}})
    assert "ServiceAccount" not in objects
    assert pod_of(objects)["spec"]["serviceAccountName"] == "reader"
    assert pod_of(objects)["spec"]["automountServiceAccountToken"] is True


@pytest.mark.parametrize(
    ("gpu", "settings", "least", "goal"),
    [
        (True, {}, 2, "32"),
        (False, {}, 2, "4"),
        (True, {"maxReplicas": 1}, 1, "32"),
        (True, {"minReplicas": 1, "requestsPerReplica": 100}, 1, "100"),
    ],
)
def test_the_autoscalers_defaults(gpu, settings, least, goal):
    objects = render({"gpu": gpu, "autoscaling": {"enabled": True} | settings})
    spec = objects["HorizontalPodAutoscaler"]["spec"]
    assert spec["minReplicas"] == least
    assert {
        metric["pods"]["metric"]["name"]: metric["pods"]["target"]["averageValue"]
        for metric in spec["metrics"]
    } == {"nibble:requests:in_flight": goal, "nibble_requests_waiting": "4"}


@pytest.mark.parametrize(
    ("release", "settings", "name"),
    [
        ("qwen3.5", {}, "qwen3-5-nibble"),
        ("8b", {}, "nibble-8b"),
        ("1.5", {}, "nibble-1-5"),
        ("chat", {"nameOverride": "llm"}, "chat-llm"),
        ("8b", {"nameOverride": "llm"}, "llm-8b"),
        ("8b", {"fullnameOverride": "no"}, "no"),
    ],
)
def test_names(release, settings, name):
    objects = render(values("everything") | settings, release)
    assert objects.pop("Headless")["metadata"]["name"] == f"{name}-headless"
    assert {item["metadata"]["name"] for item in objects.values()} == {name}
    assert objects["HorizontalPodAutoscaler"]["spec"]["scaleTargetRef"]["name"] == name
    assert objects["Service"]["spec"]["selector"] == {
        "app.kubernetes.io/name": settings.get("nameOverride", "nibble"),
        "app.kubernetes.io/instance": release,
    }


@pytest.mark.parametrize(
    "release", ["chat", "nibble", "my-nibble-2", "a--b", *("a" * size for size in (47, 50, 53))]
)
def test_a_release_keeps_its_names_and_selectors(tmp_path, release):
    before = render(release=release, chart=unpack_released_chart(tmp_path))
    after = render(release=release)
    assert after["Service"]["spec"].pop("type") == "ClusterIP"
    assert after == before


def test_null_still_removes_a_default(tmp_path):
    settings = dict.fromkeys(["args", "env", "nodeSelector", "tolerations", "rollingUpdate"])
    settings |= {"resources": {"requests": {"memory": None}}, "secrets": {"tls": None}}
    before = render(settings, chart=unpack_released_chart(tmp_path))
    assert render(settings)["Deployment"] == before["Deployment"]


@pytest.mark.parametrize(
    ("setting", "named"),
    [
        ("replicaCount=3", "replicaCount"),
        ("secrets.apiKey=keys", "apiKey"),
        ("resources.request.cpu=1", "request"),
        ("ingress.hosts[0].hostname=a", "hostname"),
        ("replicas=two", "replicas"),
        ("drainSeconds=2m", "drainSeconds"),
        ("vllmMetrics=no", "vllmMetrics"),
        ("args=--deterministic", "args"),
        ("podAnnotations.port=8000", "podAnnotations"),
        ("service.type=Loadbalancer", "service"),
        ("gpuResource=mig-1g.10gb", "gpuResource"),
        ("fullnameOverride=qwen3.5", "fullnameOverride"),
        ("nameOverride=8b", "nameOverride"),
        ("autoscaling.requestsPerReplica=0", "requestsPerReplica"),
        ("extraVolumeMounts[0].name=a", "mountPath"),
        ("extraVolumeMounts[0].name=a,extraVolumeMounts[0].readonly=true", "readonly"),
        ("autoscaling.enabled=true,autoscaling.maxReplicas=null", "needs maxReplicas"),
        ("autoscaling.enabled=true,autoscaling.minReplicas=9", "above maxReplicas"),
        ("extraVolumes[0].name=cache", "extraVolumes cannot have the name cache"),
        ("extraVolumes[0].name=tls,secrets.tls=a", "extraVolumes cannot have the name tls"),
        (r"podLabels.app\.kubernetes\.io/name=a", "podLabels cannot set app.kubernetes.io/name"),
        ("secrets.clientCa=a", "needs secrets.tls"),
        ("ingress.enabled=true", "needs ingress.hosts"),
        ("httpRoute.enabled=true", "needs httpRoute.parentRefs"),
        ("prometheusRule.enabled=true", "needs serviceMonitor.enabled"),
    ],
)
def test_a_bad_value_is_refused_by_name(setting, named):
    with pytest.raises(AssertionError, match=re.escape(named)):
        run("helm", "template", CHART, *REQUIRED, "--set", setting)


def test_a_tag_that_yaml_would_shorten_is_refused():
    with pytest.raises(AssertionError, match="tag"):
        run("helm", "template", CHART, *REQUIRED, "-f", "-", input="image: {tag: 1.10}")


def test_null_drops_the_resources_and_the_second_metric():
    objects = render(
        {"resources": None, "autoscaling": {"enabled": True, "waitingPerReplica": None}}
    )
    assert container_of(objects)["resources"] == {"limits": {"nvidia.com/gpu": 1}}
    assert len(objects["HorizontalPodAutoscaler"]["spec"]["metrics"]) == 1


def test_the_chart_has_the_servers_version():
    chart = yaml.safe_load((CHART / "Chart.yaml").read_bytes())
    version = run(DEFAULT_BIN / "nibble-server", "--version").split()[1]
    assert chart["version"] == chart["appVersion"] == version


def test_the_schema_closes_each_group_of_values():
    schema = json.loads((CHART / "values.schema.json").read_bytes())

    def check(defaults, node):
        node = schema["definitions"][node["$ref"].split("/")[-1]] if "$ref" in node else node
        assert node["additionalProperties"] is False
        assert defaults.keys() <= node["properties"].keys()
        return node["properties"]

    defaults = yaml.safe_load((CHART / "values.yaml").read_bytes())
    properties = check(defaults, schema)
    assert properties.keys() - defaults.keys() == {"global", "enabled"}
    for name, group in defaults.items():
        if group and isinstance(group, dict):
            check(group, properties[name])


def test_it_works_as_a_subchart(tmp_path):
    run("helm", "package", CHART, "--destination", tmp_path / "charts")
    dependency = {"name": "nibble", "version": "*", "condition": "nibble.enabled"}
    parent = {"apiVersion": "v2", "name": "app", "version": "1.0.0", "dependencies": [dependency]}
    (tmp_path / "Chart.yaml").write_text(json.dumps(parent))
    settings = {"enabled": True, "model": "org/model", "image": {"repository": "example/nibble"}}
    settings = {"global": {"team": "a"}, "nibble": values("everything") | settings}
    assert render(settings, chart=tmp_path) == render(values("everything"))


def test_the_documents_values_render():
    examples = re.findall(r"```yaml\n(.*?)```", (ROOT / "docs/kubernetes.md").read_text(), re.S)
    assert examples
    for example in examples:
        assert render(yaml.safe_load(example)) != render()
