"""The Helm chart, through real helm, the Kubernetes schemas and the real command line."""

import base64
import http.server
import json
import math
import re
import shutil
import subprocess
import threading
from pathlib import Path

import jsonschema
import kubernetes_validate
import pytest
import trustme
import yaml

import jax_engine
from jax_engine.serving import cli
from jax_engine.serving.cli import flags
from jax_engine.serving.core.options import ServerOptions
from jax_engine.serving.http.app import _POSTS
from jax_engine.tools.plan.targets import find_target
from jax_engine.utils.peers import SECRET_VARIABLE
from tests.support import custom_resources

pytestmark = pytest.mark.skipif(shutil.which("helm") is None, reason="needs helm")

CHART = Path(__file__).parents[2] / "serving/deploy/chart"
TPU, GPU = "google.com/tpu", "nvidia.com/gpu"
EVERYTHING = {
    "args": ["--max-model-len", 1048576, '--chat-template={{ "$(HF_TOKEN): $$" }}\n# a'],
    "hubToken": {"secretName": "hub"},
    "apiKey": {"value": "secret"},
    "groupSecret": {"secretName": "ours", "key": "hosts"},
    "tls": {"secretName": "certificate"},
    "cache": {"bucket": "models"},
    "drainSeconds": 300,
    "autoscaling": {"enabled": True},
    "gateway": {"name": "front", "hostnames": ["llm.example.com"]},
    "nodeSelector": {"cloud.google.com/gke-spot": True},
    "tolerations": [{"key": "spot", "operator": "Exists"}],
    "resources": {"requests": {"memory": "100Gi"}},
    "env": [{"name": "A", "value": "b"}],
}
OPERATORS = {
    "dataParallelSize": 2,
    "expertParallel": True,
    "serviceAccount": {"annotations": {"iam.gke.io/gcp-service-account": "a@example.com"}},
    "imagePullSecrets": [{"name": "registry"}],
    "podAnnotations": {"prometheus.io/scrape": "false", "note": "a: {{ b }}"},
    "service": {"annotations": {"networking.gke.io/load-balancer-type": "Internal"}},
    "priorityClassName": "system-cluster-critical",
    "podSecurityContext": {"runAsNonRoot": False, "runAsUser": 0, "runAsGroup": 1000650000},
    "securityContext": {"readOnlyRootFilesystem": True},
    "extraVolumes": [{"name": "templates", "configMap": {"name": "templates"}}],
    "extraVolumeMounts": [{"name": "templates", "mountPath": "/templates"}],
    "inferencePool": {"endpointPicker": "picker"},
    "gateway": {"name": "front"},
    "cache": {"bucket": "models"},
}


def helm(*words, **values):
    command = ["helm", *words, CHART, "--values", "-"]
    given = json.dumps({"model": "org/model", **values})
    return subprocess.run(command, input=given, capture_output=True, text=True)


def validate(document):
    if custom_resources.spec_schema(document):
        custom_resources.validate(document)
        document = {"apiVersion": "v1", "kind": "ConfigMap", "metadata": document["metadata"]}
    kubernetes_validate.validate(document, kubernetes_validate.utils.latest_version(), strict=True)


def manifests(**values):
    assert (linted := helm("lint", "--strict", **values)).returncode == 0, linted.stdout
    rendered = helm("template", "llm", **values)
    assert rendered.returncode == 0, rendered.stderr
    documents = [each for each in yaml.safe_load_all(rendered.stdout) if each]
    for document in documents:
        validate(document)
    return documents


def render(**values):
    """The documents by kind, and the pod templates, with the leader's first."""
    documents = {each["kind"]: each for each in manifests(**values)}
    if "Deployment" in documents:
        return documents, [documents["Deployment"]["spec"]["template"]]
    group = documents["LeaderWorkerSet"]["spec"]["leaderWorkerTemplate"]
    pods = [group["leaderTemplate"], group["workerTemplate"]]
    for pod in pods:
        validate({"apiVersion": "v1", "kind": "Pod", **pod})
    return documents, pods


def parse(pod):
    """The options, from the arguments as Kubernetes would pass them."""
    [container] = pod["spec"]["containers"]
    assert not any(re.search(r"\$\(", word.replace("$$", "")) for word in container["args"])
    arguments = cli.parse([word.replace("$$", "$") for word in container["args"]])
    assert arguments.model == "org/model"
    engine = jax_engine.EngineOptions.from_keywords(**flags.engine_options(arguments))
    return engine, flags.server_options(arguments)


def secrets_of(pod):
    variables = pod["spec"]["containers"][0]["env"]
    return {e["name"]: e["valueFrom"]["secretKeyRef"] for e in variables if "valueFrom" in e}


def selected(selector, pods):
    return [pod for pod in pods if selector.items() <= pod["metadata"]["labels"].items()]


@pytest.mark.parametrize(
    ("name", "label", "topology", "hosts", "chips", "devices"),
    [
        ("v5e-8", "tpu-v5-lite-podslice", "2x4", 1, {TPU: 8}, 8),
        ("v5e-16", "tpu-v5-lite-podslice", "4x4", 4, {TPU: 4}, 16),
        ("v5p-32", "tpu-v5p-slice", "2x2x4", 4, {TPU: 4}, 16),
        ("v6e-1", "tpu-v6e-slice", "1x1", 1, {TPU: 1}, 1),
        ("v6e-32", "tpu-v6e-slice", "4x8", 8, {TPU: 4}, 32),
        ("v7x-8", "tpu7x", "2x2x1", 1, {TPU: 4}, 8),
        ("v7x-16", "tpu7x", "2x2x2", 2, {TPU: 4}, 16),
        ("h100-2", "nvidia-h100-80gb", None, 1, {GPU: 2}, 2),
        ("cpu", "linux", None, 1, None, 1),
    ],
)
def test_a_model_and_a_slice_are_enough(monkeypatch, name, label, topology, hosts, chips, devices):
    documents, pods = render(slice=name)
    if hosts == 1:
        rollout = documents["Deployment"]["spec"]["strategy"]["rollingUpdate"]
    else:
        spec = documents["LeaderWorkerSet"]["spec"]
        rollout = spec["rolloutStrategy"]["rollingUpdateConfiguration"]
        assert spec["leaderWorkerTemplate"]["size"] == hosts
        # LeaderWorkerSet makes a Service of its own name.
        assert documents["Service"]["metadata"] != documents["LeaderWorkerSet"]["metadata"]
        monkeypatch.setenv("TPU_WORKER_HOSTNAMES", ",".join(f"h{i}.llm" for i in range(hosts)))
    assert rollout == {"maxSurge": 0, "maxUnavailable": 1}
    assert selected(documents["Service"]["spec"]["selector"], pods) == pods[:1]
    assert selected(documents["PodMonitoring"]["spec"]["selector"]["matchLabels"], pods) == pods[:1]

    for rank, pod in enumerate(pods):
        monkeypatch.setenv("TPU_WORKER_ID", str(rank))
        selector, [container] = pod["spec"]["nodeSelector"], pod["spec"]["containers"]
        assert label in selector.values()
        assert selector.get("cloud.google.com/gke-tpu-topology") == topology
        assert container["resources"].get("limits") == chips
        engine, server = parse(pod)
        assert (engine.tensor_parallel_size, *engine.peers()[1:]) == (devices, hosts, rank)
        options = ServerOptions(**server)
        for probe in ("startupProbe", "readinessProbe", "livenessProbe"):
            assert container[probe]["grpc"]["port"] == options.probe_port
    ports = {
        port["name"]: port["containerPort"] for port in pods[0]["spec"]["containers"][0]["ports"]
    }
    assert (ports["http"], ports["grpc"]) == (options.port, options.grpc_port)


@pytest.mark.parametrize("name", ["v6e-4", "v6e-16"])
def test_every_option_together(name, tmp_path):
    documents, pods = render(slice=name, **EVERYTHING)
    engine, server = parse(pods[0])
    pem = tmp_path / "pem"
    trustme.CA().issue_cert("a").private_key_and_cert_chain_pem.write_to_path(pem)
    assert (server["ssl_certfile"], server["ssl_keyfile"]) == ("/tls/tls.crt", "/tls/tls.key")
    options = ServerOptions(**server | {"ssl_certfile": str(pem), "ssl_keyfile": None})
    assert (engine.max_model_len, options.chat_template) == (2**20, '{{ "$(HF_TOKEN): $$" }}\n# a')

    spec = pods[0]["spec"]
    [container] = spec["containers"]
    linger = int(container["lifecycle"]["preStop"]["exec"]["command"][1])
    assert spec["terminationGracePeriodSeconds"] > linger + options.drain_timeout == 310
    assert container["resources"]["requests"] == {"memory": "100Gi", TPU: 4}
    group = {SECRET_VARIABLE: {"name": "ours", "key": "hosts"}} if len(pods) > 1 else {}
    assert secrets_of(pods[0]) == group | {
        "HF_TOKEN": {"name": "hub", "key": "token"},
        "JAX_ENGINE_API_KEY": {"name": "llm", "key": "apiKey"},
    }
    assert documents["Secret"]["data"] == {"apiKey": "c2VjcmV0"}
    assert spec["volumes"][0]["csi"]["volumeAttributes"]["bucketName"] == "models"

    target = documents["HorizontalPodAutoscaler"]["spec"]["scaleTargetRef"]
    assert documents[target["kind"]]["apiVersion"] == target["apiVersion"]
    assert "replicas" not in documents[target["kind"]]["spec"]
    check = documents["HealthCheckPolicy"]["spec"]["default"]["config"]["grpcHealthCheck"]
    assert check["port"] == options.probe_port
    assert documents["GCPBackendPolicy"]["spec"]["default"]["timeoutSec"] == 3600
    _, http = documents["HTTPRoute"]["spec"]["rules"]
    prefixes = tuple(match["path"]["value"] for match in http["matches"])
    # A trainer talks to each server, and not to whichever the gateway picks.
    assert [path for path in _POSTS if not path.startswith(prefixes)] == ["/reload_weights"]


def test_what_an_operator_sets():
    documents, pods = render(slice="v6e-16", **OPERATORS)
    for pod in pods:
        spec, [container], (engine, _) = pod["spec"], pod["spec"]["containers"], parse(pod)
        assert (engine.data_parallel_size, engine.tensor_parallel_size) == (2, 8)
        assert engine.enable_expert_parallel
        assert OPERATORS["podAnnotations"].items() <= pod["metadata"]["annotations"].items()
        assert OPERATORS["podSecurityContext"].items() < spec["securityContext"].items()
        assert OPERATORS["securityContext"].items() < container["securityContext"].items()
        assert all(spec[key] == OPERATORS[key] for key in ("imagePullSecrets", "priorityClassName"))
        assert OPERATORS["extraVolumes"][0] in spec["volumes"]
        assert OPERATORS["extraVolumeMounts"][0] in container["volumeMounts"]
        assert {"name": "tpu-metrics", "containerPort": 8431} in container["ports"]
        mount = spec["volumes"][0]["csi"]["volumeAttributes"]["mountOptions"]
        assert mount == "uid=0,gid=1000650000,implicit-dirs"
        assert {"name": "HF_HOME", "value": "/downloads/huggingface"} in container["env"]
    for kind, key in (("ServiceAccount", "serviceAccount"), ("Service", "service")):
        assert documents[kind]["metadata"]["annotations"] == OPERATORS[key]["annotations"]

    pool = documents["InferencePool"]
    assert selected(pool["spec"]["selector"]["matchLabels"], pods) == pods[:1]
    [backend] = documents["HTTPRoute"]["spec"]["rules"][1]["backendRefs"]
    assert (backend["kind"], backend["name"]) == ("InferencePool", pool["metadata"]["name"])
    assert documents["GCPBackendPolicy"]["spec"]["targetRef"] == backend

    same = {"tensorParallelSize": 1, "args": ["--tensor-parallel-size", 1]}
    documents, [pod] = render(slice="v6e-8", serviceAccount={"name": "ours"}, **same)
    assert (pod["spec"]["serviceAccountName"], parse(pod)[0].data_parallel_size) == ("ours", 8)
    assert "ServiceAccount" not in documents


def test_the_hosts_get_a_random_secret():
    made = []
    # The second is what `--reuse-values` gives, from a release that had no such value.
    for values in ({}, {"groupSecret": None}):
        documents, pods = render(slice="v6e-16", **values)
        source = {"name": documents["Secret"]["metadata"]["name"], "key": "secret"}
        assert [secrets_of(pod) for pod in pods] == [{SECRET_VARIABLE: source}] * 2
        made.append((base64.b64decode(documents["Secret"]["data"]["secret"]), pods))
    (first, first_pods), (second, second_pods) = made
    assert first != second
    assert len(first) == 48
    assert first_pods == second_pods  # So a new secret starts no rollout.
    assert "Secret" not in render(slice="v6e-16", groupSecret={"secretName": "ours"})[0]
    assert "Secret" not in render(slice="v6e-4")[0]


def test_an_upgrade_keeps_the_hosts_secret(tmp_path, monkeypatch):
    monkeypatch.setenv("KUBECACHEDIR", str(tmp_path))
    earlier = {"apiVersion": "v1", "kind": "Secret", "data": {"secret": "a2VwdA=="}}
    earlier["metadata"] = {
        "labels": {"app.kubernetes.io/managed-by": "Helm"},
        "annotations": {
            "meta.helm.sh/release-name": "llm",
            "meta.helm.sh/release-namespace": "ours",
        },
    }
    sets = "leaderworkerset.x-k8s.io"

    def resources(*kinds):
        listed = [{"name": f"{each.lower()}s", "kind": each, "namespaced": True} for each in kinds]
        return {"kind": "APIResourceList", "resources": listed}

    group = {"name": sets, "versions": [{"groupVersion": f"{sets}/v1", "version": "v1"}]}
    answers = {
        "/version": {"major": "1", "minor": "33", "gitVersion": "v1.33.0"},
        "/api": {"kind": "APIVersions", "versions": ["v1"]},
        "/apis": {"kind": "APIGroupList", "groups": [group]},
        f"/apis/{sets}/v1": resources("LeaderWorkerSet"),
        "/api/v1": resources("Secret", "Service", "ServiceAccount"),
        "/api/v1/namespaces/ours/secrets/llm-group": earlier,
    }

    class Cluster(http.server.BaseHTTPRequestHandler):
        def do_GET(self):
            answer = answers.get(self.path.partition("?")[0])
            self.send_response(200 if answer else 404)
            self.send_header("Content-Type", "application/json")
            self.end_headers()
            self.wfile.write(json.dumps(answer or {}).encode())

    with http.server.HTTPServer(("127.0.0.1", 0), Cluster) as cluster:
        threading.Thread(target=cluster.serve_forever, daemon=True).start()
        (settings := tmp_path / "kubeconfig").touch(0o600)
        words = ["template", "llm", "--namespace=ours", "--dry-run=server"]
        words += [f"--kubeconfig={settings}", "--disable-openapi-validation"]
        words += [f"--kube-apiserver=http://127.0.0.1:{cluster.server_port}"]
        rendered = helm(*words, slice="v6e-16", metrics={"podMonitoring": False})
        cluster.shutdown()
    assert rendered.returncode == 0, rendered.stderr
    documents = {each["kind"]: each for each in yaml.safe_load_all(rendered.stdout) if each}
    assert documents["Secret"]["data"] == earlier["data"]


def test_a_volume_for_the_cache():
    _, [pod] = render(slice="cpu", cache={"claimName": "disk"})
    assert pod["spec"]["volumes"][0]["persistentVolumeClaim"] == {"claimName": "disk"}


@pytest.mark.parametrize(
    ("values", "cause"),
    [
        ({"slice": "v5e-3"}, "slice"),
        ({"slice": "v7x-4"}, "slice"),
        ({"model": ""}, "model"),
        ({"replica": 2}, "replica"),
        ({"args": ["--grpc_port=1"]}, "the chart sets --grpc-port"),
        ({"slice": "v6e-8", "args": ["--tensor-parallel-size=4"]}, "set tensorParallelSize"),
        ({"slice": "v6e-8", "args": ["--data_parallel_size", 2]}, "set dataParallelSize"),
        ({"slice": "v6e-8", "dataParallelSize": 3}, "v6e-8 has 8 devices"),
        ({"slice": "v6e-8", "tensorParallelSize": 16}, "v6e-8 has 8 devices"),
        ({"slice": "v6e-8", "dataParallelSize": 2, "tensorParallelSize": 2}, "has 8 devices"),
        ({"extraVolumes": [{"name": "cache"}]}, "a volume named cache"),
        ({"inferencePool": {"endpointPicker": "a"}, "tls": {"secretName": "b"}}, "plain HTTP"),
        ({"cache": {"bucket": "a", "claimName": "b"}}, "not both"),
        ({"autoscaling": {"enabled": True, "minReplicas": 9}}, "minReplicas"),
    ],
)
def test_impossible_values_are_rejected(values, cause):
    result = helm("template", "llm", **{"slice": "cpu", **values})
    assert result.returncode == 1
    assert cause in result.stderr


def test_the_slices_are_those_of_the_schema_and_of_plan():
    slices = yaml.safe_load((CHART / "slices.yaml").read_text())
    schema = json.loads((CHART / "values.schema.json").read_text())
    assert list(slices) == schema["properties"]["slice"]["enum"]
    del slices["cpu"]
    for name, row in slices.items():
        assert row["devices"] == find_target(name, 1).hardware.devices
        shape = row.get("topology", str(row["devices"]))
        assert row["hosts"] * row["chips"] == math.prod(map(int, shape.split("x")))
    chart = yaml.safe_load((CHART / "Chart.yaml").read_text())
    assert chart["appVersion"] == jax_engine.__version__


def test_a_misspelt_field_of_any_custom_resource_is_noticed():
    documents = manifests(slice="v5p-32", **OPERATORS)
    custom = {each["kind"]: each for each in documents if custom_resources.spec_schema(each)}
    assert len(custom) == len(custom_resources.SPECS)
    for document in custom.values():
        with pytest.raises(jsonschema.ValidationError, match="selectors"):
            validate(document | {"spec": document["spec"] | {"selectors": {}}})
