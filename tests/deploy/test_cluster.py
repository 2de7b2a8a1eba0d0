"""The chart, installed and upgraded by Helm on a real API server, with Kubernetes' controllers."""

import itertools
import json
import re

import pytest
import yaml
from chart import (
    CHART,
    REQUIRED,
    by_kind,
    container_of,
    pod_of,
    render,
    unpack_released_chart,
    values,
)
from control_plane import control_plane
from custom_metrics import custom_metrics

from api import eventually

# The definitions of these kinds are stand-ins, which take any fields.
CUSTOM_KINDS = {
    "ServiceMonitor": "monitoring.coreos.com",
    "PrometheusRule": "monitoring.coreos.com",
    "HTTPRoute": "gateway.networking.k8s.io",
}
# An autoscaler gives these reasons when it has its metrics, and holds back no change.
CONTENT = {"ValidMetricFound", "ReadyForNewScale"}
NAMESPACES = (f"test-{index}" for index in itertools.count())


def plural(kind):
    return kind.lower() + ("es" if kind.endswith("s") else "s")


def definition(kind, group):
    schema = {"type": "object", "x-kubernetes-preserve-unknown-fields": True}
    version = {"name": "v1", "served": True, "storage": True, "schema": {"openAPIV3Schema": schema}}
    names = {"kind": kind, "plural": plural(kind)}
    return {
        "metadata": {
            "name": f"{plural(kind)}.{group}",
            "annotations": {"api-approved.kubernetes.io": "unapproved, a stand-in"},
        },
        "spec": {"group": group, "scope": "Namespaced", "names": names, "versions": [version]},
    }


@pytest.fixture(scope="module")
def cluster(tmp_path_factory):
    with control_plane(tmp_path_factory.mktemp("cluster")) as cluster:
        definitions = "/apis/apiextensions.k8s.io/v1/customresourcedefinitions"
        for kind, group in CUSTOM_KINDS.items():
            cluster.call("POST", definitions, definition(kind, group))
        paths = [f"/apis/{group}/v1/{plural(kind)}" for kind, group in CUSTOM_KINDS.items()]
        eventually(lambda: all(map(cluster.answers, paths)))
        runtime = {"metadata": {"name": "nvidia"}, "handler": "nvidia"}
        cluster.call("POST", "/apis/node.k8s.io/v1/runtimeclasses", runtime)
        yield cluster


class Namespace:
    """A new one, which admits only pods that meet the strictest Pod Security Standard."""

    def __init__(self, cluster):
        self.cluster, self.name = cluster, next(NAMESPACES)
        labels = {"pod-security.kubernetes.io/enforce": "restricted"}
        metadata = {"name": self.name, "labels": labels}
        cluster.call("POST", "/api/v1/namespaces", {"metadata": metadata})

    def helm(self, verb, release, settings, *options, chart=CHART):
        """Returns the notes that Helm prints."""
        options = (*options, "--namespace", self.name, *REQUIRED, "-f", "-")
        return self.cluster.helm(verb, release, chart, *options, input=json.dumps(settings))

    def path(self, version, kind):
        return f"/api{'s' * ('/' in version)}/{version}/namespaces/{self.name}/{plural(kind)}"

    def get(self, version, kind, name=""):
        return self.cluster.call("GET", f"{self.path(version, kind)}/{name}")

    def objects(self, release):
        """The release's objects, as the API server holds them."""
        manifest = self.cluster.helm("get", "manifest", release, "--namespace", self.name)
        return by_kind(
            self.get(item["apiVersion"], item["kind"], item["metadata"]["name"])
            for item in yaml.safe_load_all(manifest)
            if item
        )

    def pods(self, at_least=1):
        eventually(lambda: len(self.get("v1", "Pod")["items"]) >= at_least)
        return self.get("v1", "Pod")["items"]


@pytest.fixture
def namespace(cluster):
    return Namespace(cluster)


def test_every_part_is_accepted_and_reaches_the_pods(namespace):
    settings = values("everything")
    assert "WARNING" not in namespace.helm("install", "qwen3.5", settings)
    objects, pod = namespace.objects("qwen3.5"), namespace.pods()[0]
    (container,) = pod["spec"]["containers"]
    assert pod["metadata"]["labels"].items() >= settings["podLabels"].items()
    assert pod["metadata"]["annotations"] == settings["podAnnotations"]
    assert pod["spec"]["affinity"] == settings["affinity"]
    assert pod["spec"]["volumes"][-1:] == settings["extraVolumes"]
    assert container["volumeMounts"][-1:] == settings["extraVolumeMounts"]
    assert container["resources"]["limits"] == {"nvidia.com/mig-3g.40gb": "1"}
    assert pod["spec"]["serviceAccountName"] == objects["ServiceAccount"]["metadata"]["name"]

    for kind, group in [
        ("ServiceAccount", "serviceAccount"),
        ("Service", "service"),
        ("Ingress", "ingress"),
        ("HTTPRoute", "httpRoute"),
        ("ServiceMonitor", "serviceMonitor"),
        ("PrometheusRule", "prometheusRule"),
    ]:
        field = "labels" if "labels" in settings[group] else "annotations"
        assert objects[kind]["metadata"][field].items() >= settings[group][field].items()
    for kind, service_type in [("Service", "LoadBalancer"), ("Headless", "ClusterIP")]:
        assert objects[kind]["spec"]["type"] == service_type
        assert objects[kind]["spec"]["ipFamilies"] == ["IPv6", "IPv4"]
    assert objects["Ingress"]["spec"]["ingressClassName"] == "haproxy"
    assert objects["Ingress"]["spec"]["tls"] == settings["ingress"]["tls"]
    for field in ("parentRefs", "hostnames"):
        (given,), (held,) = settings["httpRoute"][field], objects["HTTPRoute"]["spec"][field]
        assert held == given or held.items() >= given.items()

    # Every part can be turned off again.
    namespace.helm("upgrade", "qwen3.5", {})
    assert namespace.objects("qwen3.5")["Service"]["spec"]["type"] == "ClusterIP"
    assert namespace.get("networking.k8s.io/v1", "Ingress")["items"] == []


def test_releases_of_any_name_live_side_by_side(namespace):
    long_names = ["a" * 53, "a." * 26 + "b", "8" * 52 + "a", "8" * 52 + "b"]
    releases = ["chat", "qwen3.5", "8b", "123", *long_names]
    for release in releases:
        namespace.helm("install", release, {"replicas": 1})
    pods = namespace.pods(at_least=len(releases))
    owners = [pod["metadata"]["labels"]["app.kubernetes.io/instance"] for pod in pods]
    assert sorted(owners) == sorted(releases)
    assert len(namespace.get("v1", "Service")["items"]) == 2 * len(releases)


def test_the_notes_warn_of_an_open_service_and_of_a_missing_metric(namespace):
    settings = {"gpu": False, "service": {"type": "NodePort"}, "autoscaling": {"enabled": True}}
    notes = namespace.helm("install", "chat", settings | {"fullnameOverride": "llm"})
    assert re.search("WARNING.*secrets.apiKeys", notes)
    assert re.search("WARNING.*nibble:requests:in_flight", notes)
    service = namespace.get("v1", "Service", "llm")["spec"]
    assert all("nodePort" in port for port in service["ports"])
    assert service["ipFamilies"] == ["IPv6"]


@pytest.mark.parametrize("reuse", [False, True], ids=["values-again", "reuse-values"])
@pytest.mark.parametrize("settings", [{}, values("released")], ids=["defaults", "every-value"])
def test_an_upgrade_from_the_released_chart_replaces_nothing(namespace, tmp_path, settings, reuse):
    namespace.helm("install", "chat", settings, chart=unpack_released_chart(tmp_path))
    namespace.pods(at_least=3 if settings else 2)
    before = namespace.objects("chat")
    namespace.helm("upgrade", "chat", {} if reuse else settings, f"--reuse-values={reuse}")
    after = namespace.objects("chat")
    if settings:
        added = after["HorizontalPodAutoscaler"]["spec"]["metrics"].pop(0)
        assert added["pods"]["metric"]["name"] == "nibble:requests:in_flight"
    assert after.keys() == before.keys()
    for kind, item in after.items():
        assert item["metadata"]["uid"] == before[kind]["metadata"]["uid"]
        assert item["spec"] == before[kind]["spec"]


def test_new_values_can_be_added_to_reused_ones(namespace, tmp_path):
    namespace.helm("install", "chat", {}, chart=unpack_released_chart(tmp_path))
    namespace.helm("upgrade", "chat", values("everything"), "--reuse-values")
    objects = namespace.objects("chat")
    assert objects.keys() >= {"Ingress", "HTTPRoute", "PrometheusRule", "ServiceAccount"}
    assert pod_of(objects)["spec"]["serviceAccountName"] == "chat-nibble"
    assert container_of(objects)["resources"]["limits"] == {"nvidia.com/mig-3g.40gb": "1"}


@pytest.fixture(scope="module")
def totals(cluster):
    with custom_metrics(cluster) as totals:
        yield totals


@pytest.mark.parametrize(
    ("in_flight", "waiting", "replicas", "reasons"),
    [
        pytest.param(120, 0, 4, CONTENT, id="busy-without-a-queue"),
        pytest.param(192, 0, 6, CONTENT, id="grows-before-a-queue-forms"),
        pytest.param(60, 24, 6, CONTENT, id="grows-with-the-queue"),
        pytest.param(10, 0, 4, {"ScaleDownStabilized"}, id="idle-shrinks-after-its-window"),
        pytest.param(None, 24, 6, CONTENT, id="grows-without-the-recorded-series"),
        pytest.param(None, 0, 4, {"FailedGetPodsMetric"}, id="stays-without-the-recorded-series"),
    ],
)
def test_the_autoscaler_of_four_replicas(namespace, totals, in_flight, waiting, replicas, reasons):
    def run_pods():
        """Does a node's part, since the autoscaler leaves out a pod that is pending."""
        pods = namespace.pods(at_least=4)
        for pod in pods:
            if pod["status"]["phase"] != "Running":
                status = f"{namespace.path('v1', 'Pod')}/{pod['metadata']['name']}/status"
                namespace.cluster.call("PATCH", status, {"status": {"phase": "Running"}})
        return len(pods)

    def has_settled():
        status = namespace.get("autoscaling/v2", autoscaler["kind"], "test-nibble")["status"]
        found = {condition["reason"] for condition in status.get("conditions", [])}
        return run_pods() == status.get("currentReplicas") == replicas and found >= reasons

    namespace.helm("install", "test", {"replicas": 4})
    run_pods()
    totals[namespace.name] = {
        "nibble:requests:in_flight": in_flight,
        "nibble_requests_waiting": waiting,
    }
    autoscaler = render({"autoscaling": {"enabled": True}})["HorizontalPodAutoscaler"]
    namespace.cluster.call("POST", namespace.path("autoscaling/v2", autoscaler["kind"]), autoscaler)
    eventually(has_settled)
