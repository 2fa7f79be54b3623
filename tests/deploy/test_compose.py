"""The compose files, as `docker-compose config` resolves them."""

import json
from pathlib import Path

import pytest

from tests.deploy.files import SECRETS, compose, read_yaml
from tests.deploy.images import stages

FILES = "compose.yaml", "compose.cpu.yaml"


def everything(deploy, file):
    return compose(deploy, file, **SECRETS, COMPOSE_PROFILES="8-gpus,monitoring")


def workers(services):
    return [each for name, each in services.items() if name.startswith(("prefill", "decode"))]


@pytest.mark.parametrize("secret", SECRETS)
def test_no_secret_has_a_default(deploy, secret):
    others = {name: value for name, value in SECRETS.items() if name != secret}
    with pytest.raises(RuntimeError, match=f"{secret} is missing a value"):
        compose(deploy, "compose.yaml", **others)


@pytest.mark.parametrize("file", FILES)
def test_only_the_gateway_can_be_reached_from_outside(deploy, file):
    services = everything(deploy, file)
    ports = [(name, port) for name, each in services.items() for port in each.get("ports", ())]
    assert {(name, port["host_ip"], port["target"]) for name, port in ports} == {
        ("gateway", "0.0.0.0", 8000),
        ("gateway", "0.0.0.0", 50051),
        ("grafana", "127.0.0.1", 3000),
    }
    assert not any("network_mode" in each for each in services.values())


@pytest.mark.parametrize("file", FILES)
def test_services_restart_drain_and_keep_their_secrets(deploy, file):
    services = everything(deploy, file)
    for name, each in services.items():
        assert (each["restart"], each["cap_drop"]) == ("unless-stopped", ["ALL"])
        assert not any(secret in str(each.get("command")) for secret in SECRETS.values())
        assert ("TASUKI_API_KEY" in each.get("environment", {})) == (name == "gateway")
    for each in services["gateway"], *workers(services):
        drain = float(each["environment"]["TASUKI_DRAIN_TIMEOUT"])
        assert float(each["stop_grace_period"].removesuffix("s")) >= drain + 5
        build = each["build"]
        assert Path(build["context"], build["dockerfile"]) == deploy / "Dockerfile"
        assert build["target"] in stages() and each["healthcheck"]["test"]
    for each in workers(services):
        assert each["pid"] == "host"
        assert [(x["type"], x["target"]) for x in each["volumes"]] == [("volume", "/cache")]


@pytest.mark.parametrize(
    ("profile", "gpus", "prefill"), [("", 2, 1), ("4-gpus", 4, 1), ("8-gpus", 8, 2)]
)
def test_each_gpu_has_one_worker_which_sees_the_others(deploy, profile, gpus, prefill):
    found = workers(compose(deploy, "compose.yaml", **SECRETS, COMPOSE_PROFILES=profile))
    roles, _, devices = zip(*(each["command"] for each in found), strict=True)
    assert sorted(devices) == [f"cuda:{number}" for number in range(gpus)]
    assert (roles.count("prefill"), roles.count("decode")) == (prefill, gpus - prefill)
    for each in found:
        (reserved,) = each["deploy"]["resources"]["reservations"]["devices"]
        assert reserved == {"driver": "nvidia", "count": -1, "capabilities": ["gpu"]}
        assert (each["ipc"], each["ulimits"]) == ("host", {"memlock": -1})
        assert each["build"]["target"] == "cuda"


def test_grafana_is_given_the_dashboard_and_its_source(deploy):
    services = everything(deploy, "compose.yaml")
    (mount,) = (each for each in services["grafana"]["volumes"] if each["type"] == "bind")

    def outside(path):
        return Path(mount["source"], Path(path).relative_to(mount["target"]))

    home = outside(services["grafana"]["environment"]["GF_DASHBOARDS_DEFAULT_HOME_DASHBOARD_PATH"])
    (provider,) = read_yaml(home.with_name("provider.yaml"))["providers"]
    assert outside(provider["options"]["path"]) == home.parent
    (source,) = read_yaml(Path(mount["source"], "datasources/prometheus.yaml"))["datasources"]
    host, port = source["url"].removeprefix("http://").split(":")
    assert f"--web.listen-address=0.0.0.0:{port}" in services[host]["command"]
    panels = [each for each in json.loads(home.read_text())["panels"] if each["type"] != "row"]
    assert {each["datasource"]["uid"] for each in panels} == {source["uid"]}
