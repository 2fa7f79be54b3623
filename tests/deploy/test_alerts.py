"""promtool accepts the rules, and each fires when it should and not before."""

import pytest
import yaml

from tests.deploy.files import DEPLOY, read_yaml, run

RULES = DEPLOY / "prometheus/alerts.yaml"
(GROUP,) = read_yaml(RULES)["groups"]

# Half an hour of a cluster that is well: a value each minute, as `first+step`.
WELL = {
    "open_requests": "5+0",
    'workers{role="decode"}': "2+0",
    'answers_total{finish="stop"}': "0+1000",
    'answers_total{finish="error"}': "0+1",
    'refusals_total{cause="overloaded"}': "7+0",
    'refusals_total{cause="invalid_api_key"}': "0+9",
    'first_token_seconds_bucket{le="1"}': "0+100",
    'first_token_seconds_bucket{le="60"}': "0+100",
    'first_token_seconds_bucket{le="+Inf"}': "0+100",
    'token_gap_seconds_bucket{le="0.05"}': "0+100",
    'token_gap_seconds_bucket{le="1"}': "0+100",
    'token_gap_seconds_bucket{le="+Inf"}': "0+100",
    'kv_usage_ratio{role="decode"}': "0.8+0",
    'running_requests{role="decode"}': "5+0",
    'steps_total{role="decode"}': "0+600",
    'migrations_total{cause="lost"}': "3+0",
    'migrations_total{cause="drained"}': "0+1",
    "refused_workers": "0+0",
    'links{transport="nixl"}': "2+0",
    'links{transport="down"}': "0+0",
    "transfer_bytes_total": "0+60000000000",
    "transfer_seconds_total": "0+6",
    "transfer_failures_total": "1+0",
    "redis_up": "1+0",
}
CASES = [
    (set(), {}),
    (set(), {'running_requests{role="decode"}': "0+0", 'steps_total{role="decode"}': "9+0"}),
    (set(), {"transfer_bytes_total": "0+1000", "transfer_seconds_total": "0+0.1"}),
    ({"NoGateway"}, {"open_requests": None, 'workers{role="decode"}': None}),
    ({"NoDecodeWorker"}, {'workers{role="decode"}': "0+0"}),
    ({"NoDecodeWorker"}, {'workers{role="decode"}': None}),
    ({"AnswersFailing"}, {'answers_total{finish="error"}': "0+50"}),
    ({"Overloaded"}, {'refusals_total{cause="overloaded"}': "0+1"}),
    ({"SlowFirstToken"}, {'first_token_seconds_bucket{le="1"}': "0+95"}),
    ({"SlowStreams"}, {'token_gap_seconds_bucket{le="0.05"}': "0+95"}),
    ({"KvCacheFull"}, {'kv_usage_ratio{role="decode"}': "0.95+0"}),
    ({"WorkerStalled"}, {'steps_total{role="decode"}': "9+0"}),
    ({"StreamsMoved"}, {'migrations_total{cause="lost"}': "0+1"}),
    ({"FewerWorkers"}, {'workers{role="decode"}': "3 2+0"}),
    ({"WorkerRefused"}, {"refused_workers": "1+0"}),
    ({"LinkDegraded"}, {'links{transport="grpc"}': "1+0"}),
    ({"SlowTransfers"}, {"transfer_bytes_total": "0+3000000000"}),
    ({"TransfersFailing"}, {"transfer_failures_total": "0+1"}),
    ({"RedisDown"}, {"redis_up": "0+0"}),
]


@pytest.mark.parametrize("name", ["compose", "kubernetes"])
def test_promtool_accepts_the_configuration_and_its_rules(deploy, name):
    file = deploy / f"prometheus/{name}.yaml"
    config = read_yaml(file)
    config["scrape_configs"][0].pop("kubernetes_sd_configs", None)  # Debian builds without it
    file.write_text(yaml.safe_dump(config))
    output = run("promtool", "check", "config", file)
    assert f"{len(GROUP['rules'])} rules found" in output


def test_every_alert_has_a_case_and_a_remedy():
    covered = {f"Tasuki{name}" for firing, _ in CASES for name in firing}
    assert {x["alert"] for x in GROUP["rules"] if x["annotations"]["remedy"]} == covered


@pytest.mark.parametrize(("firing", "changes"), CASES, ids=lambda each: ",".join(each))
def test_a_fault_fires_its_own_alert_and_no_other(tmp_path, firing, changes):
    series = [
        {"series": f"tasuki_{name}", "values": f"{values}x30"}
        for name, values in (WELL | changes).items()
        if values
    ]
    check = {
        "expr": 'group by (alertname) (ALERTS{alertstate="firing"})',
        "eval_time": "20m",
        "exp_samples": [{"labels": f'{{alertname="Tasuki{x}"}}', "value": 1} for x in firing],
    }
    test = {"interval": "1m", "input_series": series, "promql_expr_test": [check]}
    file = tmp_path / "test.yaml"
    file.write_text(yaml.safe_dump({"rule_files": [str(RULES)], "tests": [test]}))
    assert "SUCCESS" in run("promtool", "test", "rules", file)
