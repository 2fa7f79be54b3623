"""The manifests, as `kubectl kustomize` builds them."""

import functools
import itertools

import kubernetes_validate
import pytest
import typer.main

from tasuki.cli.commands import app
from tests.deploy.files import DEPLOY, SECRETS, kustomize

OLDEST = "1.30"  # for preStop's sleep
WORKERS = "prefill", "decode"
ROLES = "gateway", *WORKERS


@functools.cache
def built(name):
    return kustomize(DEPLOY / "kubernetes" / name)


def pod(objects, name):
    spec = objects["Deployment"][name]["spec"]["template"]["spec"]
    (container,) = spec["containers"]
    return spec, container


def variables(objects, container):
    """In order. One from a secret has the secret's key as its value."""
    found = {}
    for source in container["envFrom"]:
        found |= objects["ConfigMap"][source["configMapRef"]["name"]]["data"]
    for each in container["env"]:
        secret = each.get("valueFrom", {}).get("secretKeyRef", {})
        found[each["name"]] = each.get("value", secret.get("key"))
    return found


def selects(selector, labels):
    choices = {key: [value] for key, value in selector.get("matchLabels", {}).items()}
    for each in selector.get("matchExpressions", ()):
        assert each["operator"] == "In"
        choices[each["key"]] = each["values"]
    return all(labels.get(key) in values for key, values in choices.items())


def may_connect(objects, source, target, port):
    """`source` is one of our Deployments, or else another namespace."""
    ours = {
        x: y["spec"]["template"]["metadata"]["labels"] for x, y in objects["Deployment"].items()
    }

    def is_source(peer):
        ((kind, selector),) = peer.items()
        if source in ours:
            return kind == "podSelector" and selects(selector, ours[source])
        namespace = {"kubernetes.io/metadata.name": source}
        return kind == "namespaceSelector" and selects(selector, namespace)

    policies = [each["spec"] for each in objects["NetworkPolicy"].values()]
    applying = [each for each in policies if selects(each["podSelector"], ours[target])]
    return not applying or any(
        ("from" not in rule or any(map(is_source, rule["from"])))
        and ("ports" not in rule or {"port": port} in rule["ports"])
        for policy in applying
        for rule in policy.get("ingress", ())
    )


@pytest.mark.parametrize("name", ["autoscaled", "rdma"])  # each holds all of the base
def test_every_object_fits_the_schema_of_kubernetes(name):
    for kind, objects in built(name).items():
        for each in objects.values():
            assert kind == "Namespace" or each["metadata"]["namespace"] == "tasuki"
            if kind != "ScaledObject":  # KEDA's own
                kubernetes_validate.validate(each, OLDEST, strict=True)


@pytest.mark.parametrize("role", ROLES)
def test_a_role_is_given_only_options_that_it_has(role):
    objects = built("rdma")
    spec, container = pod(objects, role)
    name, *arguments = container["args"]
    assert name == role
    command = typer.main.get_command(app).commands[role]
    command.make_context(role, arguments)
    own = {each["name"] for each in container["env"] if each["name"].startswith("TASUKI_")}
    assert own <= {f"TASUKI_{each.name.upper()}" for each in command.params}
    assert spec["enableServiceLinks"] is False
    given = variables(objects, container)
    assert {*given.values()} >= {"TASUKI_CLUSTER_SECRET", "REDIS_PASSWORD"} <= SECRETS.keys()
    # Kubernetes expands only the variables that come earlier.
    assert [*given].index("REDIS_PASSWORD") < [*given].index("TASUKI_REDIS")


@pytest.mark.parametrize("role", ROLES)
def test_a_role_is_probed_and_has_time_to_load_and_to_drain(role):
    objects = built("base")
    spec, container = pod(objects, role)
    given = variables(objects, container)
    ports = {each["name"]: str(each["containerPort"]) for each in container["ports"]}
    for probe, path in {"startup": "/live", "liveness": "/live", "readiness": "/health"}.items():
        request = container[f"{probe}Probe"]["httpGet"]
        assert (request["path"], ports[request["port"]]) == (path, given["TASUKI_METRICS_PORT"])
    if role in WORKERS:
        startup = container["startupProbe"]
        deadline = objects["Deployment"][role]["spec"]["progressDeadlineSeconds"]
        assert 1800 <= startup["periodSeconds"] * startup["failureThreshold"] < deadline
        assert container["resources"]["limits"] == {"nvidia.com/gpu": 1}
    pause = 0 if role in WORKERS else container["lifecycle"]["preStop"]["sleep"]["seconds"]
    assert spec["terminationGracePeriodSeconds"] >= pause + int(given["TASUKI_DRAIN_TIMEOUT"]) + 5


def test_every_pod_is_confined():
    objects = built("autoscaled")
    for name in objects["Deployment"]:
        spec, container = pod(objects, name)
        assert spec["securityContext"]["runAsNonRoot"]
        assert spec["securityContext"]["seccompProfile"] == {"type": "RuntimeDefault"}
        assert container["securityContext"] == {
            "allowPrivilegeEscalation": False,
            "readOnlyRootFilesystem": True,
            "capabilities": {"drop": ["ALL"]},
        }


def test_the_network_allows_exactly_what_is_needed():
    objects, any_port = built("autoscaled"), 40000
    worker_port = int(variables(objects, pod(objects, "decode")[1])["TASUKI_PORT"])
    ours = [*objects["Deployment"]]
    sources = [*ours, "monitoring", "keda", "stranger"]
    ports = 6379, 8000, 9090, 9180, 50051, worker_port, any_port
    needed = {
        *itertools.product(sources, ["gateway"], [8000, 50051]),
        *itertools.product(ROLES, ["redis"], [6379]),
        *itertools.product(["gateway"], WORKERS, [worker_port]),
        *itertools.product(WORKERS, WORKERS, ports),
        *itertools.product(["prometheus", "monitoring"], ROLES, [9180]),
        *itertools.product(["keda", "monitoring"], ["prometheus"], [9090]),
    }
    every = itertools.product(sources, ours, ports)
    assert {each for each in every if may_connect(objects, *each)} == needed


@pytest.mark.parametrize(
    ("role", "signal"),
    [
        ("prefill", 'tasuki_queue_seconds{role="prefill"}'),
        ("decode", 'tasuki_kv_usage_ratio{role="decode"}'),
        ("gateway", "tasuki_open_requests"),
    ],
)
def test_each_role_scales_on_its_own_signal(role, signal):
    objects = built("autoscaled")
    scaler = objects["ScaledObject"][role]["spec"]
    (trigger,) = scaler["triggers"]
    assert scaler["scaleTargetRef"] == {"name": role} and signal in trigger["metadata"]["query"]
    assert scaler["minReplicaCount"] > 0  # with no pod there is no signal to scale up by
    assert "replicas" not in objects["Deployment"][role]["spec"]
    (port,) = objects["Service"]["prometheus"]["spec"]["ports"]
    assert trigger["metadata"]["serverAddress"] == f"http://prometheus.tasuki.svc:{port['port']}"
    config = pod(objects, "prometheus")[0]["volumes"][0]["configMap"]["name"]
    assert objects["ConfigMap"][config]["data"].keys() == {"kubernetes.yaml", "alerts.yaml"}


def test_rdma_is_for_workers_alone_and_can_be_autoscaled(deploy):
    file = deploy / "kubernetes/rdma/kustomization.yaml"
    file.write_text(file.read_text().replace("[../base]", "[../autoscaled]"))
    objects = kustomize(file.parent)
    assert objects["ScaledObject"].keys() == {*ROLES}
    assert pod(objects, "gateway") == pod(built("base"), "gateway")
    for role in WORKERS:
        _, container = pod(objects, role)
        given = variables(objects, container)
        assert given["TASUKI_TRANSPORT"] == "nixl" and "tcp" not in given["UCX_TLS"]
        kinds = {name.partition("/")[0] for name in container["resources"]["limits"]}
        assert kinds == {"nvidia.com", "rdma"}
