"""The files in deploy/, against the real helm, Prometheus and promtool."""

import base64
import json
import math
import os
import re
import subprocess
import sys
import urllib.parse
import urllib.request
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack, contextmanager
from pathlib import Path
from urllib.error import HTTPError

import jsonschema
import kubernetes_validate
import pytest
import yaml

from tests import programs
from tests.checkpoints import tiny_checkpoint
from tests.server import free_port, start

pytestmark = pytest.mark.long

HERE = Path(__file__).parent
DEPLOY = HERE.parent / "deploy"
ALERTS = DEPLOY / "monitoring/alerts.yaml"
KUBERNETES_VERSION = "1.34"
EVERYTHING = {
    "gpus": 4,
    "model": {"revision": "v2", "servedName": "chat"},
    "inferencePool": {"enabled": True},
    "args": ["--payload-limit", 4_000_000],
    "secrets": {"hfToken": "token", "apiKey": "key"},
    "tenantsSecret": "tenants",
    "cache": {"existingClaim": "models"},
    "state": {"existingClaim": "conversations"},
    "serviceMonitor": {"enabled": True, "labels": {"release": "monitoring"}},
    "autoscaling": {"enabled": True},
    "resources": {"limits": {"memory": "64Gi"}},
    "nodeSelector": {"pool": "gpu"},
    "tolerations": [{"key": "nvidia.com/gpu", "operator": "Exists"}],
    "image": {"pullSecrets": [{"name": "registry"}]},
}
GROUP = {"gpus": 8, "nodes": 3, "secrets": {"groupSecret": "secret"}}


def helm(values):
    command = [programs.find("helm"), "template", "chat", DEPLOY / "helm/shardline", "--values", "-"]
    return subprocess.run(command, input=json.dumps(values), capture_output=True, text=True)


def render(values):
    result = helm(values)
    assert result.returncode == 0, result.stderr
    return [document for document in yaml.safe_load_all(result.stdout) if document]


def only(documents, kind):
    (document,) = [document for document in documents if document["kind"] == kind]
    return document


def container_of(workload):
    return workload["spec"]["template"]["spec"]["containers"][0]


def variables_of(workload):
    return {entry["name"]: entry.get("value") for entry in container_of(workload)["env"]}


@pytest.mark.parametrize("values", [{}, {"gpus": 0}, EVERYTHING, GROUP], ids=["default", "cpu", "everything", "group"])
def test_the_chart_is_valid_kubernetes(values):
    documents = render(values)
    workloads = [document for document in documents if document["kind"] in ("Deployment", "StatefulSet")]
    for document in documents:
        if document["kind"] not in ("ServiceMonitor", "InferencePool"):  # Kubernetes has no schema for these.
            kubernetes_validate.validate(document, KUBERNETES_VERSION, strict=True)
        if document["kind"] == "Service":
            selector = document["spec"]["selector"].items()
            assert sum(selector <= each["spec"]["template"]["metadata"]["labels"].items() for each in workloads) == 1


def test_the_values_reach_the_pod():
    documents = render(EVERYTHING)
    server, service = only(documents, "Deployment"), only(documents, "Service")
    container, monitor = container_of(server), only(documents, "ServiceMonitor")["spec"]

    assert container["resources"]["limits"] == {"memory": "64Gi", "nvidia.com/gpu": "4"}
    assert variables_of(server)["NUM_SHARD"] == "4"
    assert variables_of(server)["SERVED_MODEL_NAME"] == "chat"
    assert variables_of(server)["HOSTNAME"] == "0.0.0.0"
    (mount,) = (each for each in container["volumeMounts"] if each["name"] == "tenants")
    assert variables_of(server)["API_KEYS_FILE"] == mount["mountPath"] + "/keys.toml"
    assert {"name": "tenants", "secret": {"secretName": "tenants"}} in server["spec"]["template"]["spec"]["volumes"]
    assert container["args"] == ["--payload-limit", "4000000"]
    drain = int(variables_of(server)["GRACEFUL_TERMINATION_TIMEOUT"])
    assert server["spec"]["template"]["spec"]["terminationGracePeriodSeconds"] > drain + 5
    assert "replicas" not in server["spec"], "an upgrade would undo the autoscaler's work"
    assert monitor["selector"]["matchLabels"].items() <= service["metadata"]["labels"].items()
    assert monitor["endpoints"][0]["port"] == service["spec"]["ports"][0]["name"]

    workers = only(render(GROUP), "StatefulSet")
    assert (workers["spec"]["replicas"], variables_of(workers)["NUM_SHARD"]) == (2, "24")


def test_every_pod_of_a_group_has_its_stages_and_expert_parallelism():
    documents = render(GROUP | {"pipelineStages": 3, "expertParallel": True})
    for kind in ("Deployment", "StatefulSet"):
        variables = variables_of(only(documents, kind))
        assert (variables["PIPELINE_PARALLEL_SIZE"], variables["ENABLE_EXPERT_PARALLEL"]) == ("3", "true")
    assert "pipelineStages must divide" in helm(GROUP | {"pipelineStages": 5}).stderr


@pytest.mark.parametrize("values", [EVERYTHING, GROUP | {"inferencePool": {"enabled": True}}], ids=["one", "group"])
def test_the_inference_pool_fits_its_definition_and_selects_the_routers(values):
    documents = render(values)
    pool, server = only(documents, "InferencePool"), only(documents, "Deployment")

    jsonschema.validate(pool, json.loads((HERE / "inferencepool.schema.json").read_text()))
    selector = pool["spec"]["selector"]["matchLabels"].items()
    pods = [each for each in documents if each["kind"] in ("Deployment", "StatefulSet")]
    assert [each for each in pods if selector <= each["spec"]["template"]["metadata"]["labels"].items()] == [server]
    assert pool["spec"]["targetPorts"] == [{"number": int(variables_of(server)["PORT"])}]


def test_every_pod_of_a_group_has_the_state_volume_as_its_state_dir():
    documents = render(GROUP | {"state": {"existingClaim": "conversations"}})
    volume = {"name": "state", "persistentVolumeClaim": {"claimName": "conversations"}}
    for workload in (only(documents, "Deployment"), only(documents, "StatefulSet")):
        assert volume in workload["spec"]["template"]["spec"]["volumes"]
        mount = {"name": "state", "mountPath": variables_of(workload)["STATE_DIR"]}
        assert mount in container_of(workload)["volumeMounts"]
    assert "STATE_DIR" not in variables_of(only(render({}), "Deployment"))


def test_an_upgrade_needs_no_spare_gpu_unless_the_values_offer_one():
    def rolling(values):
        return only(render(values), "Deployment")["spec"].get("strategy", {}).get("rollingUpdate")

    surge = {"maxSurge": 1, "maxUnavailable": 0}
    assert rolling({}) == {"maxSurge": 0, "maxUnavailable": 1}
    assert rolling({"gpus": 0}) == {"maxSurge": "25%", "maxUnavailable": "25%"}
    assert rolling({"strategy": {"rollingUpdate": surge}}) == surge


def test_actionlint_accepts_the_workflows():
    workflows = list((DEPLOY.parent / ".github/workflows").glob("*.yaml"))
    result = subprocess.run([programs.find("actionlint"), *workflows], capture_output=True, text=True)
    assert workflows and result.returncode == 0, result.stdout + result.stderr


@pytest.mark.parametrize(
    ("values", "message"),
    [
        ({"nodes": 2}, "groupSecret"),
        (GROUP | {"replicas": 2}, "one replica"),
        ({"secrets": {"existingSecret": "mine", "apiKey": "key"}}, "existingSecret"),
    ],
)
def test_the_chart_refuses_values_that_cannot_work(values, message):
    assert message in helm(values).stderr


@contextmanager
def run_pod(documents, kind, port):
    """Do what a kubelet would with the first pod of a workload, short of the image and the volumes."""
    workload, secret = only(documents, kind), only(documents, "Secret")
    container, environment = container_of(workload), variables_of(workload)
    assert container["envFrom"] == [{"secretRef": {"name": secret["metadata"]["name"]}}]
    environment |= {name: base64.b64decode(value).decode() for name, value in secret["data"].items()}
    if kind == "StatefulSet":
        environment["NODE_RANK"] = str(workload["spec"]["ordinals"]["start"])
    headless = {each["metadata"]["name"] for each in documents if each.get("spec", {}).get("publishNotReadyAddresses")}
    assert environment["MASTER_ADDR"] in headless
    environment |= {
        "MASTER_ADDR": "127.0.0.1",
        "HOSTNAME": "127.0.0.1",
        "PATH": os.pathsep.join([str(Path(sys.executable).parent), os.environ["PATH"]]),
    }
    with start(container["command"] + container.get("args", []), port, environment) as server:
        yield server


@pytest.fixture(scope="module")
def deployed(tmp_path_factory):
    """A group of two pods, with a cache so small that requests are preempted."""
    directory, port = tmp_path_factory.mktemp("deployed"), free_port()
    values = {
        "model": {"id": str(tiny_checkpoint("llama", directory / "model"))},
        "gpus": 0,
        "nodes": 2,
        "port": port,
        "masterPort": free_port(),
        "args": ["--max-batch-total-tokens", 256],
        "env": {"HF_HOME": str(directory)},
        "secrets": {"groupSecret": "secret", "apiKey": "key"},
    }
    documents = render(values)
    with run_pod(documents, "Deployment", port) as server, run_pod(documents, "StatefulSet", port) as worker:
        server.wait_until_ready()
        yield server, container_of(only(documents, "Deployment"))
        # The pod that was deleted ends well. The other fails, so that Kubernetes starts it again.
        worker.process.terminate()
        assert (server.process.wait(30), worker.process.wait(30)) == (1, 0), server.logs


def test_the_rendered_pods_serve_and_pass_their_own_probes(deployed):
    server, container = deployed
    ports = {port["name"]: port["containerPort"] for port in container["ports"]}
    for name in ("startupProbe", "readinessProbe", "livenessProbe"):
        probe = container[name]["httpGet"]
        assert ports[probe["port"]] == server.port
        assert server.open(probe["path"]).status == 200
    with pytest.raises(HTTPError, match="401"):
        server.generate("No key")
    assert server.get("/info")["num_shard"] == 2


def test_promtool_accepts_the_alert_rules():
    result = subprocess.run([programs.find("promtool"), "check", "rules", ALERTS], capture_output=True, text=True)
    assert result.returncode == 0, result.stdout + result.stderr


def all_queries():
    dashboard = json.loads((DEPLOY / "monitoring/dashboard.json").read_text())
    panels = [target["expr"] for panel in dashboard["panels"] for target in panel.get("targets", [])]
    for query in panels:
        yield query.replace("$__rate_interval", "1m").replace("$job", "shardline").replace("$instance", ".+")
    for rule in yaml.safe_load(ALERTS.read_text())["groups"][0]["rules"]:
        # With its threshold, a rule returns nothing while all is well.
        yield re.fullmatch(r"(.*) (?:>|==) [\d.]+", rule["expr"])[1]
    yield yaml.safe_load((DEPLOY / "helm/shardline/values.yaml").read_text())["autoscaling"]["metric"]


@contextmanager
def prometheus(directory, target):
    config = {
        "global": {"scrape_interval": "250ms"},
        "rule_files": [str(ALERTS)],
        "scrape_configs": [{"job_name": "shardline", "static_configs": [{"targets": [target]}]}],
    }
    (directory / "config.yaml").write_text(json.dumps(config))
    port = free_port()
    flags = ["--config.file=config.yaml", "--storage.tsdb.path=data", f"--web.listen-address=127.0.0.1:{port}"]
    with start([programs.find("prometheus"), *flags], port, cwd=directory) as process:
        yield process


def has_data(monitor, query):
    try:
        series = monitor.get("/api/v1/query?" + urllib.parse.urlencode({"query": query}))["data"]["result"]
    except OSError:
        return False
    return any(math.isfinite(float(each["value"][1])) for each in series)


def test_every_query_of_the_dashboard_and_the_rules_returns_data(deployed, tmp_path):
    server, _ = deployed
    # Forced repetition, so that drafts are proposed and accepted.
    parameters = {"max_new_tokens": 64, "grammar": {"type": "regex", "value": "(ab){40}"}}
    body = json.dumps({"inputs": "ab" * 24, "parameters": parameters}).encode()
    request = urllib.request.Request(f"{server.url}/generate", body, {"Authorization": "Bearer key"})
    empty = list(all_queries())
    assert len(empty) > 30

    with ExitStack() as stack:
        monitor = stack.enter_context(prometheus(tmp_path, f"127.0.0.1:{server.port}"))
        pool = stack.enter_context(ThreadPoolExecutor(6))

        def load_and_query():
            list(pool.map(lambda _: urllib.request.urlopen(request).read(), range(6)))
            empty[:] = [query for query in empty if not has_data(monitor, query)]
            return not empty

        try:
            monitor.wait_for(load_and_query, timeout=60)
        except TimeoutError:
            pytest.fail(f"no data for {empty}")
