"""The CPU compose file, run from the Dockerfile's installs, and scraped by a real Prometheus."""

import json
import re
import signal

import pytest

from tests.deploy.files import DEPLOY, kustomize, read_yaml
from tests.support.server import Client, wait_for

SERVICES = {"gateway", "prefill", "decode"}


def dashboard_queries():
    dashboard = json.loads((DEPLOY / "grafana/dashboards/tasuki.json").read_text())
    (model,) = dashboard["templating"]["list"]
    metric, label = re.fullmatch(r"label_values\((\w+), (\w+)\)", model["query"]).groups()
    yield f"count by ({label}) ({metric})", ""
    for panel in dashboard["panels"]:
        for target in panel.get("targets", ()):
            query = target["expr"].replace("$model", model["allValue"])
            yield query.replace("$__rate_interval", "1m"), target["legendFormat"]


def alert_queries():
    (group,) = read_yaml(DEPLOY / "prometheus/alerts.yaml")["groups"]
    return [rule["expr"] for rule in group["rules"]]


def scaler_queries():
    scalers = kustomize(DEPLOY / "kubernetes/autoscaled")["ScaledObject"].values()
    return [x["metadata"]["query"] for scaler in scalers for x in scaler["spec"]["triggers"]]


@pytest.fixture(scope="module")
def scraped(stack):
    """Once Prometheus has seen a handoff, and has the two samples that a rate needs."""
    stack.client.text("0123456789" * 8, max_tokens=8)
    counters = "tasuki_transfer_bytes_total", "tasuki_completion_tokens_total"
    signs = [f"{name} > 0" for name in counters]
    signs += [f"min(count_over_time({name}[1m])) > 1" for name in counters]
    wait_for(lambda: all(map(stack.query, signs)), 60)
    return stack


def test_it_answers_by_a_handoff_and_only_with_the_key(stack):
    answer = stack.client.complete("-" * 80 + "W")
    assert answer["choices"][0]["text"] == "XYZ"
    assert answer["timings"]["transport"] == "shm"
    assert Client(stack.client.url, key=None).call("/v1/models")[0] == 401


def test_prometheus_scrapes_every_service_and_runs_every_rule(scraped):
    up = {each["metric"]["instance"]: each["value"][1] for each in scraped.query("up")}
    assert up == {scraped.address(name, 9180): "1" for name in SERVICES}
    (group,) = scraped.prometheus("rules")["groups"]
    assert len(group["rules"]) == len(alert_queries())
    assert not [rule for rule in group["rules"] if rule.get("lastError")]


def test_every_query_names_series_and_labels_that_exist(scraped):
    for query in [*alert_queries(), *scaler_queries(), *dict(dashboard_queries())]:
        scraped.query(query)  # one that is not valid gets a 400
        if "ALERTS" in query:  # Prometheus's own, which is empty while all is well
            continue
        labels = set()
        for selector in re.findall(r"tasuki_\w+(?:\{.*?\})?", query):
            found = scraped.query(selector)
            assert found, f"nothing matches {selector}"
            labels |= found[0]["metric"].keys()
        grouped = re.findall(r"\w+", " ".join(re.findall(r"by \((.*?)\)", query)))
        assert labels >= {"job", *grouped}, query


def test_every_panel_has_data_with_the_labels_of_its_legend(scraped):
    for query, legend in dashboard_queries():
        if "ALERTS" not in query:
            found = scraped.query(query)
            assert found, query
            assert {*re.findall(r"\{\{(\w+)\}\}", legend)} <= found[0]["metric"].keys(), query


def test_each_scaler_gets_one_number(scraped):
    for query in scaler_queries():
        (only,) = scraped.query(query)
        assert float(only["value"][1]) >= 0


def test_health_checks_fail_as_services_are_stopped(stack):
    """It ends the cluster, so it comes last."""

    def stop(name):
        assert stack.healthy(name)
        process = stack.processes[name].process
        process.send_signal(signal.SIGTERM)
        assert process.wait(30) == 0 and not stack.healthy(name)

    stop("prefill")
    assert stack.client.text("W") == "XYZ" and stack.healthy("gateway")
    stop("decode")
    wait_for(lambda: not stack.healthy("gateway"))
    assert stack.processes["gateway"].process.poll() is None
    stop("redis")
