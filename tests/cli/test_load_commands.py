import json
import signal
import subprocess

import pytest
import yaml

from shoal.cli.main import main
from shoal.loadtest.records import write_record
from shoal.services.recipes.profile import save_profile
from support.charts import render
from support.costs import COSTS
from support.models import SHALLOW
from support.processes import SHOAL, shoal
from support.services import LocalService, wait_until

SMALL = "--length-scale=0.1", "--output-scale=0.03", "--requests=12"
LOOSE = "--ttft-target-s=100", "--tbt-target-s=100"


@pytest.fixture(scope="module")
def service(tiny):
    with LocalService(tiny, SHALLOW) as service:
        service.ports = f"--grpc-port={service.grpc_port}", f"--http-port={service.http_port}"
        yield service


def test_load_over_both_apis_then_a_gate_and_a_comparison(service, tmp_path):
    over_grpc, over_http, trace = tmp_path / "a.json", tmp_path / "b.json", tmp_path / "t.csv"
    trace.write_text("time;prompt_tokens;output_tokens\n10;90000;5\n0;300;3\n20;40;1\n")
    agents = "--workload=agents", "--rate=20", "--recipe=fast", "--min-attainment=1"
    first = shoal("loadtest", *service.ports, *agents, *SMALL, *LOOSE, "--json", over_grpc)
    replay = "--trace", trace, "--time-scale=0.01", "--min-goodput=1e6", "--json", over_http
    second = shoal("loadtest", "--url", service.url + "/v1", "--chat", *replay)
    compared = shoal("report", over_grpc, over_http, "--html", tmp_path / "both.html")

    assert (first.returncode, second.returncode, compared.returncode) == (0, 3, 0)
    one, two = (json.loads(path.read_text()) for path in (over_grpc, over_http))
    assert (one["summary"]["good"], one["summary"]["recipes"]) == (12, {"fast": 12})
    assert one["summary"]["hit_rate"] > 0.1
    assert one["pools"]["prefill_busy"] > 0
    assert [(r["at_s"], r["output_tokens"]) for r in two["requests"]] == [
        (0, 3),
        (0.1, 2),
        (0.2, 1),
    ]
    assert "1 of 3 requests were longer than 1,984 tokens" in second.stdout
    assert "3 times the" in second.stdout
    assert "under --min-goodput" in second.stderr
    page = (tmp_path / "both.html").read_text()
    assert page.count("<img") == 5
    assert all("targets differ" in text for text in (page, compared.stdout))


def test_ctrl_c_keeps_the_results_and_ends_a_watch(service, tmp_path):
    def start(*arguments):
        return subprocess.Popen([*SHOAL, *arguments], stdout=subprocess.PIPE, text=True)

    path, seen = tmp_path / "run.json", service.status()["usage"]["elapsed_s"]
    endless = "--concurrency=1", "--duration-s=500", "--requests=9999", *SMALL[:2], *LOOSE
    with (
        start("loadtest", *service.ports, *endless, f"--json={path}") as load,
        start("status", "--watch", "--json", "--interval-s=0.1", service.ports[1]) as watch,
    ):
        try:
            looks = [json.loads(watch.stdout.readline()) for _ in range(2)]
            before = service.status()["recent"]["requests"]
            wait_until(lambda: service.status()["recent"]["requests"] > before + 5, 120)
        finally:
            load.send_signal(signal.SIGINT)
            watch.send_signal(signal.SIGINT)
        assert "interrupted" in load.communicate()[0]
        watch.communicate()
    assert (load.returncode, watch.returncode) == (130, 0)
    assert seen < looks[0]["usage"]["elapsed_s"] < looks[1]["usage"]["elapsed_s"]
    assert json.loads(path.read_text())["summary"]["ok"] >= 3


@pytest.mark.long
def test_tuning_measures_real_workers_and_confirms_with_real_load(tiny, tmp_path):
    save_profile(SHALLOW, tmp_path / "profile", tiny)
    paths = {name: tmp_path / name for name in ("json", "html", "values", "costs")}
    outputs = [f"--{name}={path}" for name, path in paths.items()]
    (config := tmp_path / "shoal.yaml").write_text(
        "version: 1\nhandoff: always\ncustom_recipes: {mine: {base: fast, tail: 48}}"
    )
    given = f"--profile={tmp_path / 'profile'}", "--max-context=1024", f"--config={config}"
    traffic = "--workload=retrieval", "--length-scale=0.15", "--requests=100", "--chunk-tokens=256"
    done = shoal("tune", tiny.name, "--workers=2", "--confirm-s=2", *given, *traffic, *outputs)
    assert done.returncode == 0, done.stderr

    assert done.stderr.count("trial service: ") > 0
    assert all("trial service: " in one for one in done.stderr.splitlines() if "scaling:" in one)
    result = json.loads(paths["json"].read_text())
    assert (result["best_split"]["prefill"], result["best_split"]["decode"]) == (1, 1)
    assert (result["colocated"]["prefill"], result["colocated"]["decode"]) == (0, 2)
    assert {"mixed", "restore full/1"} <= result["costs"]["steps"].keys()
    assert result["costs"]["recipes"]["mine"]["tail"] == 48
    checked = [(one["layout"]["prefill"], one["real"]["ok"] > 0) for one in result["confirmations"]]
    assert checked == [(1, True), (0, True)]
    assert shoal("report", paths["json"]).stdout == done.stdout

    manifests = render("--values", paths["values"])
    winner = result["best_split" if result["split"] else "colocated"]
    groups = manifests.one("RayCluster")["spec"]["workerGroupSpecs"]
    assert [group["replicas"] for group in groups] == [winner["prefill"], winner["decode"]]
    deployed = json.loads(manifests.settings_text())
    assert (deployed["max_context"], deployed["recipe"]) == (1024, winner["recipe"])


@pytest.mark.parametrize(
    ("asked", "recipe"), [("--workers=2", "exact"), ("--workers=2 --recipes=exact,fast", "fast")]
)
def test_a_lossier_recipe_is_written_to_the_values_only_if_asked_for(tmp_path, asked, recipe):
    costs, trace, values = (tmp_path / name for name in ("costs.json", "t.csv", "values.yaml"))
    write_record(costs, COSTS)
    trace.write_text("prompt_tokens,output_tokens\n" + "5000,2\n" * 100)
    given = f"--costs={costs}", f"--trace={trace}", "--chunk-tokens=512", "--confirm-s=0"
    targets = "--ttft-target-s=30", "--tbt-target-s=10"
    done = shoal("tune", "m", *asked.split(), *given, *targets, "--values", values)
    assert yaml.safe_load(values.read_text())["settings"]["recipe"] == recipe
    said = " ".join(done.stdout.split())
    assert ("Do not split" in said) == ("list it in --recipes" in said) == (recipe == "exact")
    assert "Running 3 searches: 100%" in done.stderr


def test_a_sweep_saves_each_step_and_fails_if_none_passes(service, tmp_path):
    path, hopeless = tmp_path / "a.json", ("--ttft-target-s=1e-9", "--tbt-target-s=100")
    brief = *SMALL[:2], "--requests=3", "--rate=320"
    done = shoal("loadtest", *service.ports, "--sweep", *brief, *hopeless, "--json", path)
    assert done.returncode == 3, done.stderr
    found = json.loads(path.read_text())
    assert [step["rate"] for step in found["sweep"]["steps"]] == [320, 160, 80, 40, 20]
    assert (found["offered_rate"], found["sweep"]["highest_rate"]) == (pytest.approx(20), None)
    assert done.stdout.count("targets missed") == 5


def test_an_estimate_needs_only_the_models_shape(tiny, tmp_path):
    (tmp_path / "config.json").write_bytes((tiny.folder / "config.json").read_bytes())
    arguments = (
        "--hardware=l40s",
        "--rate=50",
        "--recipes=exact",
        "--requests=100",
        "--chunk-tokens=512",
    )
    done = shoal("tune", tmp_path, *arguments, "--output-scale=0.05", "--html", tmp_path / "t.html")
    assert "AN ESTIMATE from the data sheet" in done.stdout
    assert "The fewest workers for 50 requests a second: 1. Do not split" in done.stdout
    assert "AN ESTIMATE" in (tmp_path / "t.html").read_text()


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ("loadtest --trace {costs} --json {costs}", "is also another of this command's files"),
        ("loadtest --json {folder}", "is not a plain file"),
        ("loadtest --requests 2000000", "the limit is 1,000,000 requests"),
        ("loadtest --url ftp://127.0.0.1", "--url: give one such as"),
        ("loadtest --concurrency 2 --arrivals ramp", "takes no --arrivals"),
        ("loadtest --concurrency 2 --sweep", "--sweep sets the rate"),
        ("tune m --workers 5000", "the limit is 1024"),
        ("tune other --workers 2 --costs {costs}", "is for 'm', not 'other'"),
        ("tune m --workers 2 --costs {costs} --recipes slow", "no costs for 'slow'"),
        ("tune m --workers 2 --costs {future}", "has format version 2; this Shoal reads 1"),
        ("report {costs}", "is not from `shoal loadtest`"),
        ("scale", "give --prefill N, --decode M, or both"),
        ("serve m --autoscale --max-workers 4", "autoscale needs ttft_target_s and tbt_target_s"),
        ("serve m --decode 4 --max-workers 4", "and 4 in all"),
    ],
)
def test_bad_input_is_refused_by_name(arguments, message, tmp_path, capsys, monkeypatch):
    monkeypatch.setattr(signal, "signal", lambda *_: None)
    files = {"folder": tmp_path, "costs": tmp_path / "costs.json", "future": tmp_path / "2.json"}
    write_record(files["costs"], COSTS)
    files["future"].write_text('{"format_version": 2}')
    assert main(arguments.format(**files).split()) == 1
    assert message in capsys.readouterr().err
