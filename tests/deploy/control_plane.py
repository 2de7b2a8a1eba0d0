"""Kubernetes' own API server and controllers on loopback. There is no node, so no pod runs."""

import json
import os
import secrets
import ssl
import subprocess
from contextlib import ExitStack, closing, contextmanager
from http.client import HTTPSConnection

from programs import run, running

from api import eventually
from server_process import ROOT, free_addresses

PROGRAMS = (ROOT / ".tools/bin/kube-apiserver").resolve().parent
CONTROLLERS = "deployment,replicaset,serviceaccount,horizontalpodautoscaling"


class Cluster:
    def __init__(self, folder, address):
        self.address, self.token = address, secrets.token_hex()
        # One self-signed certificate serves for TLS, and its key for the accounts' tokens.
        self.certificate, self.key = folder / "cert.pem", folder / "key.pem"
        run(
            *("openssl", "req", "-x509", "-newkey", "rsa:2048", "-nodes", "-subj", "/CN=test"),
            *("-addext", "subjectAltName=IP:127.0.0.1"),
            *("-keyout", self.key, "-out", self.certificate),
        )
        self.tls = ssl.create_default_context(cafile=self.certificate)
        cluster = {"server": f"https://{address}", "certificate-authority": str(self.certificate)}
        config = {
            "clusters": [{"name": "test", "cluster": cluster}],
            "users": [{"name": "test", "user": {"token": self.token}}],
            "contexts": [{"name": "test", "context": {"cluster": "test", "user": "test"}}],
            "current-context": "test",
        }
        self.config = folder / "kubeconfig"
        self.config.write_text(json.dumps(config))
        self.config.chmod(0o600)
        # The caller's own variables could lead to a real cluster, or through a proxy.
        self.environment = {
            "PATH": os.environ["PATH"],
            "HOME": str(folder),
            "KUBECONFIG": str(self.config),
        }

    def request(self, method, path, body=None):
        kind = "application/merge-patch+json" if method == "PATCH" else "application/json"
        headers = {"Authorization": f"Bearer {self.token}", "Content-Type": kind}
        with closing(HTTPSConnection(self.address, context=self.tls, timeout=60)) as connection:
            connection.request(method, path, body and json.dumps(body), headers)
            response = connection.getresponse()
            return response.status, response.read()

    def call(self, method, path, body=None):
        status, answer = self.request(method, path, body)
        assert status < 300, answer
        return json.loads(answer)

    def answers(self, path):
        try:
            return self.request("GET", path)[0] == 200
        except ConnectionError:
            return False

    def helm(self, *arguments, **keywords):
        return run("helm", *arguments, env=self.environment, **keywords)


@contextmanager
def control_plane(folder):
    """The cluster has both IP families, and IPv6 is its first."""
    address, store, peer = free_addresses(3)
    cluster = Cluster(folder, address)
    (folder / "tokens").write_text(f"{cluster.token},admin,1,system:masters\n")
    with ExitStack() as stack:

        def start(program, *flags):
            log = stack.enter_context(open(folder / f"{program.name}.log", "w"))
            options = {"env": cluster.environment, "stdout": log, "stderr": subprocess.STDOUT}
            return stack.enter_context(running(program, *flags, **options))

        def is_ready():
            assert server.poll() is None, (folder / "kube-apiserver.log").read_text()
            return cluster.answers("/readyz")

        start(
            ROOT / ".tools/bin/etcd",
            f"--data-dir={folder}/etcd",
            f"--listen-client-urls=http://{store}",
            f"--advertise-client-urls=http://{store}",
            f"--listen-peer-urls=http://{peer}",
            f"--initial-advertise-peer-urls=http://{peer}",
            f"--initial-cluster=default=http://{peer}",
        )
        server = start(
            PROGRAMS / "kube-apiserver",
            f"--etcd-servers=http://{store}",
            "--bind-address=127.0.0.1",
            f"--secure-port={address.split(':')[1]}",
            "--advertise-address=::1",
            "--endpoint-reconciler-type=none",
            "--service-cluster-ip-range=fd00:10::/112,10.96.0.0/24",
            f"--tls-cert-file={cluster.certificate}",
            f"--tls-private-key-file={cluster.key}",
            f"--token-auth-file={folder}/tokens",
            "--authorization-mode=RBAC",
            "--service-account-issuer=test",
            f"--service-account-key-file={cluster.key}",
            f"--service-account-signing-key-file={cluster.key}",
        )
        eventually(is_ready, 180)
        start(
            PROGRAMS / "kube-controller-manager",
            f"--kubeconfig={cluster.config}",
            f"--controllers={CONTROLLERS}",
            "--secure-port=0",
            "--leader-elect=false",
            "--horizontal-pod-autoscaler-sync-period=1s",
        )
        yield cluster
