"""The chart, installed into a real kube-apiserver on loopback. No node or controller runs."""

import contextlib
import json
import shutil
import subprocess

import pytest
import trustme

from tests.serving.test_chart import EVERYTHING, OPERATORS, helm, manifests, render
from tests.support.hosts import free_address
from tests.support.waiting import eventually

pytestmark = pytest.mark.skipif(not shutil.which("kube-apiserver"), reason="needs kube-apiserver")

# npm's kubernetes-models generates these validators from the projects' own definitions.
VALIDATE = """
const document = JSON.parse(process.argv[1]), {apiVersion, kind} = document;
const library = kind == "HTTPRoute" ? "gateway-api" : "gke";
new (require(`@kubernetes-models/${library}/${apiVersion}/${kind}`)[kind])(document).validate();
"""


def kubectl(*words, document=None):
    given = document and json.dumps(document)
    return subprocess.run(["kubectl", *words], input=given, capture_output=True, text=True)


def assert_succeeds(result):
    assert result.returncode == 0, result.stderr


@pytest.fixture(scope="module", autouse=True)
def _cluster(tmp_path_factory):
    folder = tmp_path_factory.mktemp("cluster")
    store, peer, server = (free_address() for _ in range(3))
    authority = trustme.CA()
    authority.cert_pem.write_to_path(folder / "ca")
    authority.issue_cert("127.0.0.1").private_key_and_cert_chain_pem.write_to_path(folder / "pem")
    (folder / "tokens").write_text("token,admin,1,system:masters\n")
    etcd = ["etcd", f"--listen-client-urls=http://{store}", f"--listen-peer-urls=http://{peer}"]
    etcd += [f"--advertise-client-urls=http://{store}"]
    api = ["kube-apiserver", f"--etcd-servers=http://{store}", "--token-auth-file=tokens"]
    api += ["--bind-address=127.0.0.1", "--advertise-address=127.0.0.1"]
    api += [f"--secure-port={server.rpartition(':')[2]}", "--endpoint-reconciler-type=none"]
    api += ["--tls-cert-file=pem", "--tls-private-key-file=pem", "--service-account-issuer=test"]
    api += ["--service-account-key-file=pem", "--service-account-signing-key-file=pem"]
    with contextlib.ExitStack() as stack, pytest.MonkeyPatch.context() as patch:
        for command in (etcd, api):
            process = stack.enter_context(subprocess.Popen(command, cwd=folder))
            stack.callback(process.kill)
        patch.setenv("KUBECONFIG", str(folder / "kubeconfig"))
        patch.setenv("KUBECACHEDIR", str(folder))
        trust = f"--certificate-authority={folder / 'ca'}"
        kubectl("config", "set-cluster", "own", f"--server=https://{server}", trust)
        kubectl("config", "set-credentials", "own", "--token=token")
        kubectl("config", "set-context", "own", "--cluster=own", "--user=own")
        assert_succeeds(kubectl("config", "use-context", "own"))
        eventually(lambda: kubectl("get", "--raw=/readyz").returncode == 0)
        yield


def define(document):
    """A definition that takes any spec, which `render` has checked."""
    (group, _, version), kind = document["apiVersion"].rpartition("/"), document["kind"]
    if group in ("", "apps", "autoscaling"):
        return
    plural = f"{kind.lower()}s"
    schema = {"openAPIV3Schema": {"type": "object", "x-kubernetes-preserve-unknown-fields": True}}
    approval = {"api-approved.kubernetes.io": "unapproved"}
    definition = {
        "apiVersion": "apiextensions.k8s.io/v1",
        "kind": "CustomResourceDefinition",
        "metadata": {"name": f"{plural}.{group}", "annotations": approval},
        "spec": {
            "group": group,
            "scope": "Namespaced",
            "names": {"kind": kind, "plural": plural},
            "versions": [{"name": version, "served": True, "storage": True, "schema": schema}],
        },
    }
    assert_succeeds(kubectl("apply", "--filename=-", document=definition))


@pytest.mark.parametrize("name", ["v6e-8", "v5p-32", "h100-2"])
def test_it_installs_and_upgrades_and_its_pods_are_admitted(name):
    for values in (EVERYTHING, OPERATORS):
        documents, pods = render(slice=name, **values)
        for document in documents.values():
            define(document)
        assert_succeeds(kubectl("wait", "--for=condition=Established", "crd", "--all"))
        assert_succeeds(helm("upgrade", "--install", "llm", slice=name, **values))
        for pod in pods:
            metadata = {"name": "pod", **pod["metadata"]}
            whole = {"apiVersion": "v1", "kind": "Pod", **pod, "metadata": metadata}
            assert_succeeds(kubectl("create", "--dry-run=server", "--filename=-", document=whole))
    subprocess.run(["helm", "uninstall", "llm"], check=True)


@pytest.mark.parametrize("kind", ["HTTPRoute", "HealthCheckPolicy", "GCPBackendPolicy"])
def test_the_gateways_resources_pass_their_published_schemas(kind):
    def validate(document):
        command = ["node", "--eval", VALIDATE, json.dumps(document)]
        return subprocess.run(command, capture_output=True, text=True)

    documents = manifests(slice="v6e-8", **EVERYTHING) + manifests(slice="v6e-8", **OPERATORS)
    own = [each for each in documents if each["kind"] == kind]
    for document in own:
        assert_succeeds(validate(document))
    assert "/spec" in validate(own[0] | {"spec": {"default": 1, "rules": 1}}).stderr
