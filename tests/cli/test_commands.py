import json
import random
import re
from dataclasses import replace
from itertools import islice

import pytest

from shoal.loadtest.service import ChildService
from shoal.proto.inference_pb2 import GenerateRequest
from shoal.services.evaluation import filler
from shoal.services.infra.errors import ShoalError
from shoal.services.recipes.profile import Profile, load_profile, save_profile
from shoal.services.recipes.recipe import EXACT, Recipe
from support.models import SHALLOW
from support.processes import shoal, unforked_shoal
from support.services import LocalService


def test_the_demo_copies_the_buried_details_under_every_recipe(profile):
    done = shoal("demo", variables={"SHOAL_MAX_CONTEXT": "1536"})
    assert done.returncode == 0, done.stderr
    assert [line.split()[0] for line in done.stderr.splitlines()] == [
        "Loading",
        "Starting",
        "Stopping",
    ]
    details = re.search(r"^Buried .* booked for (.*)$", done.stdout, re.MULTILINE)[1]
    for recipe in ("exact", "balanced", "fast"):
        assert re.search(rf"^{recipe}: .*{re.escape(details)}", done.stdout, re.M | re.I)
        assert re.search(rf"^{recipe} +\d+\.\d\d s ", done.stdout, re.MULTILINE)


@pytest.mark.long
def test_calibrating_on_the_users_text_and_benchmarking_the_result(tiny, tmp_path):
    texts = [tmp_path / "a.txt", tmp_path / "b.txt"]
    for seed, (path, encoding) in enumerate(zip(texts, ["utf-8", "utf-16"], strict=True)):
        path.write_text("\r\n".join(islice(filler.sentences(random.Random(seed)), 100)), encoding)
    folder, results = tmp_path / "profile", tmp_path / "results.json"
    done = shoal("calibrate", tiny.name, "--text", *texts, "--out", folder, "--dtype=bfloat16")
    assert done.returncode == 0, done.stderr
    # Random weights are sure of nothing, so nothing shows that any shortcut is safe.
    assert "Nothing cheaper was shown to meet the budget of fast" in done.stdout
    assert load_profile(folder, tiny).recipes["fast"] == EXACT

    sizes = "--tokens=1500", "--rounds=2", "--questions=4", "--question-tokens=400"
    done = shoal(
        "bench", tiny.name, "--profile", folder, *sizes, "--handoff=always", "--json", results
    )
    assert done.returncode == 0, done.stderr
    measured = json.loads(results.read_text())
    assert measured["format_version"] == 1

    def over_both_rounds(contender, figure):
        spread = measured["first_token"][contender][figure]
        return spread["low"] * spread["high"]

    for contender in ("fast", "exact, no handoff"):
        assert over_both_rounds(contender, "speedup") == pytest.approx(
            over_both_rounds("exact", "seconds") / over_both_rounds(contender, "seconds")
        )
    assert measured["first_token"]["exact, no handoff"]["transport"] == "none"
    assert measured["recall"]["fast"]["missed_numbers"] == 2
    assert measured["footprint"]["memory_gib"] > 0.5


@pytest.mark.long
def test_benchmarking_the_cache_and_the_scheduler(tiny, tmp_path):
    sparse = replace(SHALLOW.recipes["fast"], sparsity="flashprefill")
    save_profile(replace(SHALLOW, recipes=SHALLOW.recipes | {"sparse": sparse}), tmp_path, tiny)
    parts = [f"--only={part}" for part in ("prefix", "capacity", "scheduler")]
    parts += "--tokens=1024", "--rounds=1", "--handoff=always"
    done = shoal(
        "bench",
        tiny.name,
        "--profile",
        tmp_path,
        "--recipe=fast",
        *parts,
        "--json",
        tmp_path / "out",
    )
    assert done.returncode == 0, done.stderr
    measured = json.loads((tmp_path / "out").read_text())["parts"]
    cached = {name: row["cached tokens"] for name, row in measured["prefix"]["rows"].items()}
    assert cached == {"exact, cold": 0} | dict.fromkeys(
        ["exact, cached", "fast, shallow", "fast, deepened"], 960
    ) | dict.fromkeys(["sparse, shallow", "sparse, deepened"], 896)
    held = {name: row["tokens per GiB"] for name, row in measured["capacity"]["rows"].items()}
    assert held["sparse"] == held["fast"] > held["exact"]
    assert re.search(r"^10000 queued +\d+ \(", done.stdout, re.MULTILINE)


def test_generate_reads_a_file_as_windows_saves_it_and_prints_in_any_locale(tiny, tmp_path):
    path = tmp_path / "prompt.txt"
    path.write_text("café\r\ncafé\r\ncafé\r\n", "utf-16", newline="")
    with LocalService(tiny, prefill=0) as service:
        expected = service.generate(prompt="café\ncafé\ncafé\n", regex="é[a-z]{20}").text
        flags = "--raw", "--regex=é[a-z]{20}", "--grpc-port", service.grpc_port
        done = unforked_shoal(
            "generate", "--file", path, *flags, variables={"PYTHONIOENCODING": "ascii"}
        )
    assert "é" in expected
    assert done.stdout == expected.replace("é", "\\xe9") + "\n"


def test_a_benchmark_refuses_an_answer_from_another_recipe(tiny):
    profile = Profile({"exact": EXACT, "fast": Recipe(precision="int8")})
    with LocalService(tiny, profile, short_prompt_tokens=256) as local:
        service = ChildService(None, f"127.0.0.1:{local.grpc_port}", local.url, start_s=0)
        with pytest.raises(ShoalError, match="fast cannot be measured"):
            service.ask(GenerateRequest(prompt="short", recipe="fast", max_tokens=1))
