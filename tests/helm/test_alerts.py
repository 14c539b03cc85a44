"""The alert rules and the dashboard's queries, under Prometheus's own tool."""

import json

import pytest

from support.charts import EXAMPLES, render, run

SCOPE = 'namespace="models",service="shoal-gateway"'
HEALTHY = {
    'workers{role="decode"}': "2",
    'workers_wanted{role="decode"}': "2",
    "index_up{}": "1",
    'audit_default_replaced{recipe="balanced"}': "0",
    'request_success_total{finished_reason="stop"}': "0+100",
    'request_failure_total{reason="invalid"}': "0+100",
    'request_failure_total{reason="deadline"}': "0+1",
    'request_failure_total{reason="overloaded"}': "0+1",
    "num_preemptions_total{}": "0+1",
    "handoff_failures_total{}": "3",
    'time_to_first_token_seconds_bucket{le="1"}': "0+95",
    'time_to_first_token_seconds_bucket{le="6"}': "0+100",
    'time_to_first_token_seconds_bucket{le="+Inf"}': "0+100",
    'request_time_per_output_token_seconds_bucket{le="0.035"}': "0+95",
    'request_time_per_output_token_seconds_bucket{le="0.2"}': "0+100",
    'request_time_per_output_token_seconds_bucket{le="+Inf"}': "0+100",
}
TROUBLES = {
    None: {},
    "ShoalDown": dict.fromkeys(HEALTHY),  # no gateway is scraped
    "ShoalRequestsFailing": {'request_failure_total{reason="deadline"}': "0+3"},
    "ShoalWorkersMissing": {'workers{role="decode"}': "1"},
    "ShoalOverloaded": {'request_failure_total{reason="overloaded"}': "0+6"},
    "ShoalSlowFirstToken": {'time_to_first_token_seconds_bucket{le="1"}': "0+50"},
    "ShoalSlowTokens": {'request_time_per_output_token_seconds_bucket{le="0.035"}': "0+50"},
    "ShoalPreempting": {"num_preemptions_total{}": "0+3"},
    "ShoalHandoffsFailing": {"handoff_failures_total{}": "0+1"},
    "ShoalIndexDown": {"index_up{}": "0"},
    "ShoalDefaultReplaced": {'audit_default_replaced{recipe="balanced"}': "1"},
}


@pytest.mark.parametrize("autoscale", [True, False])
def test_each_alert_fires_alone_on_its_own_trouble_and_is_in_the_manual(autoscale, tmp_path):
    values = {"settings": {"autoscale": autoscale, "min_decode": 1}, "decode": {"replicas": 2}}
    rules = render("--values", EXAMPLES["rdma"], values=values).one("PrometheusRule")["spec"]
    # Without autoscaling, the number that is wanted falls with the pods.
    healthy = HEALTHY | ({} if autoscale else {'workers_wanted{role="decode"}': "1"})
    assert [None, *(rule["alert"] for rule in rules["groups"][0]["rules"])] == list(TROUBLES)
    cases = [
        {
            "interval": "1m",
            "input_series": [
                {"series": "shoal_" + series.replace("{", f"{{{SCOPE},"), "values": f"{values}x40"}
                for series, values in (healthy | changes).items()
                if values
            ],
            "promql_expr_test": [
                {
                    "expr": 'count by (alertname) (ALERTS{alertstate="firing"})',
                    "eval_time": "30m",
                    "exp_samples": [{"labels": f'{{alertname="{name}"}}', "value": 1}] * bool(name),
                }
            ],
        }
        for name, changes in TROUBLES.items()
    ]
    (tmp_path / "rules").write_text(json.dumps(rules))
    (tmp_path / "cases").write_text(json.dumps({"rule_files": ["rules"], "tests": cases}))
    run("promtool", "check", "rules", tmp_path / "rules")
    run("promtool", "test", "rules", tmp_path / "cases")
    manual = (EXAMPLES["rdma"].parents[3] / "docs" / "deploy.md").read_text()
    assert [name for name in TROUBLES if name and f"`{name}`" not in manual] == []


def test_the_dashboards_queries_parse(tmp_path):
    manifests = render("--values", EXAMPLES["rdma"])
    [board] = manifests.one("ConfigMap", "-dashboard")["data"].values()
    targets = [target for panel in json.loads(board)["panels"] for target in panel["targets"]]
    rules = [{"record": f"q{n}", "expr": target["expr"]} for n, target in enumerate(targets)]
    (tmp_path / "rules").write_text(json.dumps({"groups": [{"name": "all", "rules": rules}]}))
    checked = run("promtool", "check", "rules", tmp_path / "rules")
    assert rules
    assert f"{len(rules)} rules found" in checked.stdout
