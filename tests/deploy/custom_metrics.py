"""A stand-in for prometheus-adapter: a custom metrics API whose values a test sets."""

import json
import ssl
import threading
from contextlib import contextmanager
from datetime import UTC, datetime
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from urllib.parse import unquote, urlsplit

from api import eventually

GROUP, VERSION = "custom.metrics.k8s.io", "v1beta2"
PREFIX = f"/apis/{GROUP}/{VERSION}"


def answer(cluster, totals, url):
    if url.path == PREFIX:
        resource = {"name": "pods/any", "kind": "MetricValueList", "verbs": ["get"]}
        resources = [resource | {"namespaced": True}]
        listing = {"groupVersion": f"{GROUP}/{VERSION}", "resources": resources}
        return {"apiVersion": "v1", "kind": "APIResourceList"} | listing
    namespace, _, metric = unquote(url.path).removeprefix(PREFIX).partition("/pods/*/")
    total = totals.get(namespace.removeprefix("/namespaces/"), {}).get(metric)
    if total is None:
        return None
    pods = cluster.call("GET", f"/api/v1{namespace}/pods?{url.query}")["items"]
    items = [
        {
            "describedObject": {"kind": "Pod", "name": pod["metadata"]["name"]},
            "metric": {"name": metric},
            "timestamp": datetime.now(UTC).isoformat(),
            "value": f"{1000 * total // len(pods)}m",
        }
        for pod in pods
    ]
    return {"apiVersion": f"{GROUP}/{VERSION}", "kind": "MetricValueList", "items": items}


@contextmanager
def custom_metrics(cluster):
    """Yields {namespace: {metric: total}} to fill in. A namespace's pods share each total."""
    totals = {}

    class Handler(BaseHTTPRequestHandler):
        def do_GET(self):
            body = answer(cluster, totals, urlsplit(self.path))
            self.send_response(200 if body else 404)
            self.send_header("Content-Type", "application/json")
            self.end_headers()
            self.wfile.write(json.dumps(body or {}).encode())

        def log_message(self, *_):
            pass

    tls = ssl.SSLContext(ssl.PROTOCOL_TLS_SERVER)
    tls.load_cert_chain(cluster.certificate, cluster.key)
    with ThreadingHTTPServer(("127.0.0.1", 0), Handler) as server:
        server.socket = tls.wrap_socket(server.socket, server_side=True)
        threading.Thread(target=server.serve_forever, daemon=True).start()
        service = {"type": "ExternalName", "externalName": "127.0.0.1"}
        body = {"metadata": {"name": "metrics"}, "spec": service}
        cluster.call("POST", "/api/v1/namespaces/kube-system/services", body)
        spec = {
            "group": GROUP,
            "version": VERSION,
            "service": {"namespace": "kube-system", "name": "metrics", "port": server.server_port},
            "insecureSkipTLSVerify": True,
            "groupPriorityMinimum": 100,
            "versionPriority": 100,
        }
        services, name = "/apis/apiregistration.k8s.io/v1/apiservices", f"{VERSION}.{GROUP}"
        cluster.call("POST", services, {"metadata": {"name": name}, "spec": spec})
        try:
            eventually(lambda: cluster.answers(PREFIX))
            yield totals
        finally:
            cluster.call("DELETE", f"{services}/{name}")
            server.shutdown()
