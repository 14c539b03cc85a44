"""The parts of `shoal bench` that measure speed, on services in this process."""

import json
import os
import runpy
import subprocess
from collections import Counter
from contextlib import contextmanager
from pathlib import Path

import psutil
import pytest

from shoal.cli.main import main
from shoal.loadtest.bench.basics import RatioSpread
from shoal.loadtest.bench.speed import contenders, growth, lengths, overhead
from shoal.loadtest.bench.speed.contenders import Contender, paused
from shoal.loadtest.bench.speed.decoding import rate_while_all_run
from shoal.loadtest.bench.speed.goodput import GoodputSearch, poisson_gaps
from shoal.loadtest.bench.speed.sizes import Batch
from shoal.loadtest.bench.speed.timing import Stream, against_best
from shoal.loadtest.generator.callers import CallOptions
from shoal.loadtest.generator.outcomes import Outcome
from shoal.loadtest.service import ChildService
from shoal.services.recipes.profile import save_profile
from support.models import SHALLOW
from support.services import LocalService, wait_until

SCRIPTS = Path(__file__).parents[3] / "scripts"


@contextmanager
def idle_process():
    """With a child of its own. It stands in for a server that is to be paused."""
    with subprocess.Popen(["sh", "-c", "cat; true"], stdin=subprocess.PIPE) as child:
        process = psutil.Process(child.pid)
        wait_until(process.children)
        yield process


def are_stopped(root):
    return {one.status() == psutil.STATUS_STOPPED for one in (root, *root.children())}


@pytest.fixture(scope="module")
def peer(tiny):
    with LocalService(tiny, prefill=0) as service:
        yield service.url


@pytest.fixture
def bench(tiny, tmp_path, monkeypatch):
    """Gives the exit status and the parts. The services that it starts need no Ray."""

    @contextmanager
    def running_service(settings):
        options = settings.model_dump(include={"prefill", "short_prompt_tokens", "transport"})
        with LocalService(tiny, SHALLOW, **options) as local, idle_process() as process:
            yield ChildService(process, f"127.0.0.1:{local.grpc_port}", local.url, start_s=0)

    for module in (contenders, growth, overhead):
        monkeypatch.setattr(module, "running_service", running_service)
    monkeypatch.setattr(contenders, "_WAKE_S", 0)
    monkeypatch.setattr("shoal.loadtest.bench.speed.decoding.DECODE_TOKENS", 40)
    save_profile(SHALLOW, tmp_path, tiny)

    def run(*flags):
        out = tmp_path / "out.json"
        given = f"--profile={tmp_path}", "--recipe=fast", "--rounds=1", "--transport=grpc"
        status = main(["bench", tiny.name, *given, f"--json={out}", *flags])
        return status, json.loads(out.read_text())["parts"] if out.exists() else None

    return run


def test_every_recipe_takes_turns_with_a_peer_and_the_results_can_be_drawn(bench, peer, tmp_path):
    parts = "--only=lengths", "--only=decode", "--only=goodput"
    sizes = "--lengths=300,400", "--batches=2x20", "--goodput-in=300", "--goodput-out=4"
    search = "--goodput-requests=3", "--goodput-steps=1"
    with idle_process() as process:
        flags = f"--against=other={peer}/v1", f"--pause=other={process.pid}"
        second = f"--against=second={peer}", "--only-in=second=decode"
        status, measured = bench(*parts, *sizes, *search, *flags, *second)
        wait_until(lambda: are_stopped(process) == {False})
    assert status == 0
    rows = measured["lengths"]["rows"]
    assert list(rows) == [f"{n} at {t}" for t in (300, 400) for n in ("exact", "fast", "other")]
    ours, theirs = (rows[f"{name} at 400"] for name in ("fast", "other"))
    assert ours["against the fastest peer"]["median"] == pytest.approx(
        theirs["seconds"]["median"] / ours["seconds"]["median"]
    )
    assert list(measured["decode"]["rows"]) == ["exact at 2x20", "other at 2x20", "second at 2x20"]
    assert list(measured["goodput"]["rows"]) == ["fast", "other"]

    script = runpy.run_path(str(SCRIPTS / "plot_bench.py"))
    script["plot"]([json.loads((tmp_path / "out.json").read_text())], tmp_path / "plot.svg")
    assert "Shoal fast" in (tmp_path / "plot.svg").read_text()


def test_each_server_is_warmed_up_alike_and_untimed(bench, peer, monkeypatch):
    sent, real = Counter(), lengths.prefill_s

    def counted(rig, contender, prompt):
        sent[contender.name] += len(prompt)
        return real(rig, contender, prompt)

    monkeypatch.setattr(lengths, "prefill_s", counted)
    status, _ = bench("--only=lengths", "--lengths=300", "--warm-up=601", f"--against=other={peer}")
    assert status == 0
    assert sent == {"exact": 900 + 300, "other": 900 + 300, "fast": 300 + 300}


def test_a_cache_hit_fails_its_part_and_the_other_parts_are_kept(bench, peer, capsys):
    twice = f"--against=one={peer}", f"--against=two={peer}"
    status, measured = bench("--prefill=0", "--lengths=100", "--batches=1x20", *twice)
    assert status == 1
    assert "two found 96 tokens of a new prompt cached" in capsys.readouterr().err
    assert (len(measured["lengths"]["rows"]), len(measured["decode"]["rows"])) == (0, 3)


def test_overhead_growth_and_bandwidth(bench, monkeypatch):
    monkeypatch.setattr(overhead, "_REQUESTS_EACH_ROUND", 1)
    monkeypatch.setattr(overhead, "_WARM_UPS", 0)
    monkeypatch.setattr(growth, "GROWTH_BATCH", Batch(1, 8))
    monkeypatch.setattr(growth, "DECODE_TOKENS", 2)
    parts = "--only=overhead", "--only=growth", "--only=bandwidth"
    status, measured = bench(*parts, "--lengths=405", "--tokens=1024")
    assert status == 0
    rows = measured["overhead"]["rows"]
    assert [row["of which handoff"] > 0 for row in rows.values()] == [False, True] * 2
    rows = measured["growth"]["rows"]
    assert list(rows) == ["prompt of 40", "prompt of 400", "step of 1x8", "step of 10x8"]
    assert rows["prompt of 400"]["arithmetic grew"] > rows["prompt of 400"]["cache grew"] == 10
    assert measured["bandwidth"]["rows"]["grpc"]["MiB"] == 0.5


@pytest.mark.parametrize(
    ("flags", "message"),
    [
        ("--only=goodput", "needs one"),
        ("--against=a=ftp://127.0.0.1", "--against: give one such as"),
        ("--against=a={peer} --against=a={peer}", "given twice"),
        ("--against=a={peer}/nothing", "a lists no model"),
        ("--against=fast={peer} --lengths=300 --batches=1x9", "fast is the name of a recipe"),
        ("--against=a={peer} --only-in=a=soak", "--only-in: soak is not one of"),
        ("--against=a={peer} --pause=b=12", "no --against is named b"),
        ("--against=a={peer} --pause=a={pid}", "would pause this command too"),
        ("--against=a={peer}", "--lengths: lengths needs 7681 tokens, and the context is 2048"),
    ],
)
def test_flags_that_cannot_work_are_refused_before_any_start(bench, peer, capsys, flags, message):
    assert bench(*flags.format(peer=peer, pid=os.getpid()).split()) == (1, None)
    assert message in capsys.readouterr().err


def test_a_server_runs_only_in_its_turn_and_is_woken_after_a_failure():
    def fail_between_turns(process):
        with paused([process]):
            wait_until(lambda: are_stopped(process) == {True})
            with Contender("peer", "", CallOptions(), [process]).turn():
                wait_until(lambda: are_stopped(process) == {False})
            wait_until(lambda: are_stopped(process) == {True})
            raise LookupError

    with idle_process() as process:
        with pytest.raises(LookupError):
            fail_between_turns(process)
        wait_until(lambda: are_stopped(process) == {False})


def test_decoding_counts_only_while_every_stream_runs():
    def stream(times_s, tokens_each=1):
        tokens = 1 + tokens_each * (len(times_s) - 1)
        return Stream(0, times_s, Outcome(0, 0, output_tokens=tokens))

    quick_while_alone = [index / 10 for index in range(100)] + list(range(10, 21))
    assert rate_while_all_run([stream(quick_while_alone), stream(range(10, 40))]) == 2
    assert rate_while_all_run([stream(range(20), tokens_each=3)]) == 3
    assert rate_while_all_run([stream(range(20)), stream(range(18, 40))]) is None


def test_ratios_are_to_the_best_peer_of_each_round():
    rates = {"ours": [4, 4, 4], "a": [1, 4, 1], "b": [2, 1, 1]}
    peers = [Contender(name, "", CallOptions()) for name in "ab"]
    assert against_best(rates, "ours", peers) == RatioSpread(2, 1, 4)
    assert against_best(rates, "ours", []) is None


@pytest.mark.parametrize("limit", [0.5, 1.7, 6])
def test_the_search_for_goodput_closes_in_on_the_highest_rate_met(limit):
    search = GoodputSearch(1, 10)
    for _ in range(4):
        search.note(18 if search.rate <= limit else 17, 20)
    assert search.high > limit
    assert search.goodput == 0 if limit < 1 else 0.75 * limit < search.goodput <= 0.9 * limit
    assert sum(poisson_gaps(20)) == pytest.approx(20)


def test_each_kernel_is_set_against_the_peak_in_its_own_unit(bench, monkeypatch):
    monkeypatch.setattr("shoal.loadtest.bench.speed.kernels._TRIAL_S", 0.001)
    monkeypatch.setattr("shoal.loadtest.bench.speed.kernels._UNCACHED_BYTES", 2**20)
    status, parts = bench("--only=kernels", "--tokens=600", "--threads=1", "--device=cpu")
    rows = parts["kernels"]["rows"]
    assert status == 0
    assert {"prefill attention", "the same in int8", "decode attention, 1 stream"} < rows.keys()
    for row in rows.values():
        share = row["rate"] / rows[f"peak {row['unit']}"]["rate"]
        assert row["of the peak"]["median"] == pytest.approx(share)
