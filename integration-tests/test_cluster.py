"""The chart, installed and upgraded by helm against Kubernetes' own API server and controllers. No kubelet runs."""

import json
import shutil
import subprocess
from contextlib import ExitStack
from dataclasses import dataclass
from pathlib import Path

import pytest
import requests

from tests import programs
from tests.server import Server, free_port, start

pytestmark = pytest.mark.long

HERE = Path(__file__).parent
CHART = HERE.parent / "deploy/helm/shardline"
TOKEN = "administrator"
GROUP = {"nodes": 3, "secrets": {"groupSecret": "secret"}}
UPGRADES = [
    {"gpus": 0, "replicas": 2},
    GROUP | {"gpus": 0},
    {"gpus": 2, "gpuResource": "nvidia.com/mig-3g.40gb", "resources": {"requests": {"cpu": 4, "memory": "8Gi"}}},
    GROUP | {"gpus": 8, "pipelineStages": 3, "expertParallel": True, "masterPort": 29000},
    GROUP | {"nodes": 2, "port": 9000, "service": {"type": "NodePort", "port": 8000}},
    {"strategy": {"rollingUpdate": {"maxSurge": 1, "maxUnavailable": 0}}, "service": {"type": "LoadBalancer"}},
    {"strategy": {"type": "Recreate"}, "disruptionBudget": {"maxUnavailable": "50%"}},
    {"autoscaling": {"enabled": True}, "serviceMonitor": {"enabled": True}, "inferencePool": {"enabled": True}},
    {
        "image": {"repository": "example.com/shardline", "tag": 7, "pullSecrets": [{"name": "registry"}]},
        "model": {"id": "some/model", "revision": 1234567, "servedName": "chat"},
        "args": ["--payload-limit", 4_000_000],
        "env": {"MAX_TOTAL_TOKENS": 2_000_000, "HF_HUB_OFFLINE": True},
        "secrets": {"hfToken": "token", "apiKey": 1234},
        "tenantsSecret": "tenants",
        "cache": {"existingClaim": "models"},
        "state": {"existingClaim": "conversations"},
        "nodeSelector": {"pool": "gpu"},
        "tolerations": [{"key": "nvidia.com/gpu", "operator": "Exists"}],
        "podAnnotations": {"team": "search"},
        "startupSeconds": 1,
        "preStopSeconds": 0,
    },
    {"secrets": {"existingSecret": "mine"}, "disruptionBudget": {"enabled": False}},
    {},
]


@dataclass
class Cluster:
    server: Server
    http: requests.Session
    config: Path

    def call(self, path, body=None):
        method = "GET" if body is None else "POST"
        certificate = str(self.config.with_name("apiserver.crt"))
        reply = self.http.request(method, f"https://127.0.0.1:{self.server.port}{path}", json=body, verify=certificate)
        reply.raise_for_status()
        return reply

    def is_ready(self):
        try:
            return self.call("/readyz").ok
        except OSError:
            return False

    def helm(self, namespace, *arguments, values):
        command = [programs.find("helm"), "--kubeconfig", self.config, "--namespace", namespace, *arguments, "-f", "-"]
        result = subprocess.run(command, input=json.dumps(values), capture_output=True, text=True)
        assert (result.returncode, result.stderr) == (0, ""), values

    def add_namespace(self, name):
        """Kubernetes' strictest standard for pods applies in it."""
        labels = {f"pod-security.kubernetes.io/{mode}": "restricted" for mode in ("enforce", "warn")}
        self.call("/api/v1/namespaces", {"metadata": {"name": name, "labels": labels}})

    def add_kind(self, group, kind, schema):
        names = {"kind": kind, "plural": f"{kind.lower()}s"}
        version = {"name": "v1", "served": True, "storage": True, "schema": {"openAPIV3Schema": schema}}
        approval = {"api-approved.kubernetes.io": "unapproved"}
        definition = {
            "metadata": {"name": f"{names['plural']}.{group}", "annotations": approval},
            "spec": {"group": group, "names": names, "scope": "Namespaced", "versions": [version]},
        }
        self.call("/apis/apiextensions.k8s.io/v1/customresourcedefinitions", definition)

    def pods(self, namespace):
        return [pod["metadata"] for pod in self.call(f"/api/v1/namespaces/{namespace}/pods").json()["items"]]


@pytest.fixture(scope="module")
def cluster(tmp_path_factory):
    directory = tmp_path_factory.mktemp("cluster")
    etcd_port, port = free_port(), free_port()
    etcd, peers = f"http://127.0.0.1:{etcd_port}", f"http://127.0.0.1:{free_port()}"
    subprocess.run(["openssl", "genrsa", "-out", directory / "accounts.key"], check=True)
    (directory / "tokens.csv").write_text(f"{TOKEN},admin,1,system:masters\n")
    address = {"server": f"https://127.0.0.1:{port}", "certificate-authority": "apiserver.crt"}
    config = {
        "clusters": [{"name": "test", "cluster": address}],
        "users": [{"name": "test", "user": {"token": TOKEN}}],
        "contexts": [{"name": "test", "context": {"cluster": "test", "user": "test"}}],
        "current-context": "test",
    }
    (directory / "config").write_text(json.dumps(config))

    with ExitStack() as running:

        def run(program, flags, port):
            return running.enter_context(start([programs.find(program), *flags.split()], port, cwd=directory))

        http = running.enter_context(requests.Session())
        http.trust_env, http.headers["Authorization"] = False, f"Bearer {TOKEN}"
        flags = f"--listen-client-urls {etcd} --advertise-client-urls {etcd} --listen-peer-urls {peers}"
        run("etcd", f"{flags} --unsafe-no-fsync", etcd_port)
        flags = f"""--etcd-servers {etcd} --bind-address 127.0.0.1 --advertise-address 127.0.0.1 --secure-port {port}
            --endpoint-reconciler-type none --service-cluster-ip-range 10.96.0.0/24 --cert-dir .
            --token-auth-file tokens.csv --authorization-mode RBAC --service-account-issuer test
            --service-account-key-file accounts.key --service-account-signing-key-file accounts.key"""
        cluster = Cluster(run("kube-apiserver", flags, port), http, directory / "config")
        cluster.server.wait_for(cluster.is_ready)
        controllers = "deployment,replicaset,statefulset,serviceaccount,garbagecollector"
        flags = f"--kubeconfig config --leader-elect=false --secure-port 0 --controllers {controllers}"
        run("kube-controller-manager", flags, 0)
        anything = {"type": "object", "x-kubernetes-preserve-unknown-fields": True}
        cluster.add_kind("monitoring.coreos.com", "ServiceMonitor", anything)
        cluster.add_kind("inference.networking.k8s.io", "InferencePool", anything)
        yield cluster


@pytest.mark.parametrize("server_side", ["true", "false"], ids=["helm-4", "helm-3"])
def test_a_release_is_upgraded_through_every_option(cluster, request, server_side):
    """Helm 4 has the API server apply a change, and Helm 3 sends it a patch."""
    namespace = request.node.callspec.id
    cluster.add_namespace(namespace)
    for values in [{}, *UPGRADES]:
        flags = ["--install", "--reset-values", f"--server-side={server_side}"]
        cluster.helm(namespace, "upgrade", "chat", CHART, *flags, values=values)


def test_the_pods_of_a_group_are_admitted_and_have_their_ranks(cluster):
    cluster.add_namespace("group")
    cluster.helm("group", "install", "chat", CHART, values=GROUP)
    cluster.server.wait_for(lambda: len(cluster.pods("group")) == 3, timeout=60)
    ranks = [pod["labels"].get("apps.kubernetes.io/pod-index", "0") for pod in cluster.pods("group")]
    assert sorted(ranks) == ["0", "1", "2"]


def test_the_chart_works_with_the_values_of_an_earlier_release(cluster, tmp_path):
    """They are all that `helm upgrade --reuse-values` gives it."""
    chart = shutil.copytree(CHART, tmp_path / "chart")
    shutil.copy(HERE.parent / "tests/release/chart_values.yaml", chart / "values.yaml")
    cluster.add_namespace("reused")
    cluster.helm("reused", "install", "chat", chart, values=GROUP)
