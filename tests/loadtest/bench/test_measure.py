"""scripts/measure, the intervals of goodput, and the plot of the first token."""

import json
import random
import runpy
from pathlib import Path

import pytest
from matplotlib.figure import Figure

from shoal.cli.main import parse_arguments
from shoal.loadtest.bench.basics import MedianInterval
from shoal.loadtest.bench.speed.goodput import GoodputSearch, poisson_gaps, summarise_searches
from shoal.services.config.loading import load_settings

SCRIPTS = Path(__file__).parents[3] / "scripts"


@pytest.fixture
def script():
    return runpy.run_path(str(SCRIPTS / "measure"))


def test_shoal_takes_every_command_that_the_script_runs(script):
    arguments = script["parse_arguments"](["a b", "--text=t", "--peers=p", "--prompts", "x", "y z"])
    parsed = {}
    for part in script["PARTS"]:
        program, *words = script["command_of"](part, arguments)
        if program == "shoal":
            parsed[part] = parse_arguments(words)
        elif program == "bench_peers.py":  # which passes on all but its folder and --peer
            kept = [word for word in words[1:] if word not in ("--peer", "vllm")]
            parsed[part] = parse_arguments(["bench", *kept])
    assert parsed["soak"].json == Path("a b/SmolLM2-135M-Instruct/soak.json")
    assert parsed["flips-public"].prompts == [Path("x"), Path("y z")]
    assert parsed["goodput"].goodput_searches == 6


def test_a_run_is_recorded_and_resumed_but_not_at_another_commit(script, tmp_path, capsys):
    script["PARTS"]["simulation"] += " --seeds 1"
    script["PARTS"]["scheduler"] += " --rounds 0"
    flags = [str(tmp_path), "--model=m", "--only=simulation"]
    assert script["main"]([*flags, "--only=scheduler"]) == 1
    record = json.loads((tmp_path / "run.json").read_text())
    statuses = {name: entry["exit_status"] for name, entry in record["parts"].items()}
    assert statuses == {"m/scheduler": 2, "m/simulation": 0}
    assert list(json.loads((tmp_path / "m/simulation.json").read_text())["parts"]) == ["simulation"]
    settings = load_settings(tmp_path / "m/ablations.yaml", {"model": "m"})
    assert settings.custom_recipes.keys() == script["ABLATIONS"].keys()

    assert script["main"](flags) == 0
    assert "m/simulation: done already" in capsys.readouterr().out
    record["origin"]["commit"] = "abc"
    (tmp_path / "run.json").write_text(json.dumps(record))
    with pytest.raises(SystemExit, match=r"has commit abc, and this is [0-9a-f]{40}"):
        script["main"](flags)


def test_a_part_brings_its_calibration_and_names_the_input_that_it_lacks(script, capsys):
    script["main"](["out", "--only=soak", "--list"])
    listed = [line.partition(":")[0] for line in capsys.readouterr().out.splitlines()]
    assert listed == ["calibration", "soak"]
    with pytest.raises(SystemExit, match="goodput needs --peers"):
        script["main"](["out", "--only=goodput"])


@pytest.mark.parametrize(("rounds", "trimmed"), [(2, 0), (6, 0), (9, 1), (20, 5)])
def test_an_interval_holds_the_median_as_often_as_it_says(rounds, trimmed):
    interval = MedianInterval.of(range(rounds), range(rounds))
    assert (interval.low, interval.high) == (trimmed, rounds - 1 - trimmed)
    rng = random.Random(0)
    samples = ([rng.lognormvariate(0, 2) for _ in range(rounds)] for _ in range(2000))
    intervals = (MedianInterval.of(sample, sample) for sample in samples)
    held = sum(drawn.low <= 1 <= drawn.high for drawn in intervals)
    assert held / 2000 == pytest.approx(interval.confidence, abs=0.025)


def test_goodput_has_an_interval_only_from_several_searches():
    ours = [GoodputSearch(rate, rate + 1, 1) for rate in (4, 6, 5)]
    peer = [GoodputSearch(2, 2.5, 1)] * 3
    row = summarise_searches({"ours": ours, "peer": peer}, "ours", ["peer"])
    assert (row["goodput"], row["interval"]) == (5, MedianInterval(4, 7, 0.75))
    assert (row["against the best peer"], row["against their upper bound"]) == (2.5, 2)
    assert row["interval of that"] == MedianInterval(2, 3, 0.75)

    row = summarise_searches({"ours": ours[:1], "peer": [GoodputSearch(1, 2)]}, "ours", ["peer"])
    assert (row["goodput"], row["interval"], row["against the best peer"]) == (4, None, None)


def test_each_search_has_the_same_gaps_in_another_order():
    assert poisson_gaps(20, 0) != pytest.approx(poisson_gaps(20, 1))
    assert sorted(poisson_gaps(20, 0)) == pytest.approx(sorted(poisson_gaps(20, 1)))


def test_the_first_token_is_plotted_against_the_length_with_no_decode_part(tmp_path):
    plotting = runpy.run_path(str(SCRIPTS / "plot_bench.py"))
    rows = {
        f"{server} at {tokens}": {"seconds": {"median": tokens / rate, "low": 0.1, "high": 9}}
        for tokens in (1000, 4000)
        for server, rate in (("exact", 1000), ("vllm", 500))
    }
    result = {"setup": {"model": "m", "peers": ["vllm"]}, "parts": {"lengths": {"rows": rows}}}
    plotting["plot"]([result], tmp_path / "plot.svg")
    assert all(name in (tmp_path / "plot.svg").read_text() for name in ("Shoal exact", "vllm"))

    axes = Figure().add_subplot()
    plotting["draw_first_token"](axes, rows, {"exact": {}, "vllm": {}})
    lines = [drawn.lines[0].get_xydata().tolist() for drawn in axes.containers]
    assert lines == [[[1000, 1], [4000, 4]], [[1000, 2], [4000, 8]]]
