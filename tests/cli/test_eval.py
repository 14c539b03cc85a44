"""`shoal calibrate` and `shoal eval`, on the tiny model."""

import json
import shutil
from dataclasses import replace

import pytest

from shoal.services.evaluation.sources import library_prose
from shoal.services.recipes.profile import load_profile, save_profile
from shoal.services.recipes.recipe import TEXT_PRESETS
from support.methods import METHODS
from support.models import SHALLOW
from support.processes import shoal
from support.services import LocalService

FEW = "--tokens=512", "--questions=10"


def test_presets_are_added_to_a_profile_and_each_is_measured(tiny, tmp_path):
    folder, text, out, page = (tmp_path / name for name in ("p", "t.txt", "e.json", "e.html"))
    save_profile(SHALLOW, folder, tiny)
    text.write_text(library_prose())
    more = "--add=all", "--max-context=512", "--text", text, "--out", folder
    done = shoal("calibrate", tiny.name, *more)
    assert done.returncode == 0, done.stderr
    profile = load_profile(folder, tiny)
    assert profile.recipes["fast"] == SHALLOW.recipes["fast"]
    assert set(profile.quality) >= set(TEXT_PRESETS)
    assert (profile.covered_tokens, sum(profile.importance)) == (512, pytest.approx(1, abs=1e-3))

    asked = "--recipes=presets", "--tasks=prose,single", *FEW, "--attribute"
    outputs = "--json", out, "--html", page, "--fail-above=kl=0.0001,flips=100%"
    done = shoal("eval", tiny.name, "--profile", folder, *asked, *outputs)
    assert done.returncode == 3, done.stderr
    assert "shoal: prune at 512 tokens has a kl of" in done.stderr
    assert "mixquant: fp4 is simulated" in done.stdout
    found = json.loads(out.read_text())
    assert (found["format_version"], found["kind"]) == (2, "eval")
    assert [summary["recipe"] for summary in found["summaries"]] == list(TEXT_PRESETS)
    for summary in found["summaries"]:
        assert summary["fidelity"]["answers"] == summary["floor"]["answers"] == 7
    assert "(floor)" in done.stdout
    assert "(floor)" in page.read_text()
    assert "ridgefill" in found["attribution"]
    assert page.read_text().count('src="data:image/') >= 2
    assert shoal("report", out).stdout == done.stdout


def test_no_recipe_is_chosen_on_prompts_too_short_to_show_a_loss(tiny, tmp_path):
    (tmp_path / "a.txt").write_text("Hello")
    own = "--max-kl=0.1", "--prompts", tmp_path / "a.txt"
    done = shoal("calibrate", tiny.name, *own, "--out", tmp_path / "profile")
    assert done.returncode == 1
    assert "one of at least 512 is needed" in done.stderr


def test_the_users_prompts_against_a_service_need_no_weights(tiny, tmp_path):
    model = shutil.copytree(
        tiny.folder, tmp_path / "model", ignore=shutil.ignore_patterns("*.safetensors")
    )
    prompts, out = tmp_path / "prompts.jsonl", tmp_path / "e.json"
    starts = range(0, 6000, 2000)
    records = ({"prompt": library_prose()[at : at + 2000]} for at in starts)
    prompts.write_text("\r\n".join(map(json.dumps, records)), "utf-16")
    offered = replace(SHALLOW, recipes=SHALLOW.recipes | {"speed": METHODS["speed"]})
    with LocalService(tiny, offered) as service:
        asked = "--grpc-port", service.grpc_port, "--prompts", prompts, "--recipes=fast,speed"
        done = shoal("eval", model, *asked, "--json", out, "--fail-above=1000")
    assert done.returncode == 0, done.stderr
    summary, hiding = json.loads(out.read_text())["summaries"]
    assert (hiding["recipe"], hiding["replaced"]) == ("speed", 0)
    own = summary["tasks"]["own"]
    assert (own["questions"], own["scores"]) == (3, None)
    assert (own["fidelity"]["answers"], own["floor"]) == (3, None)
    assert 0 < own["kl"]["low"] <= own["kl"]["value"] <= own["kl"]["high"]
    assert "cannot be compared with an offline" in " ".join(done.stdout.split())


@pytest.mark.parametrize(
    ("flags", "cause"),
    [
        (["--tasks=qa"], "the task qa needs --squad"),
        (["--tasks=single", "--fail-above=kl=1"], "--fail-above kl needs one of prose, own"),
        (["--prompts=a.jsonl", "--tasks=prose"], "--prompts needs own among the --tasks"),
        (["--recipes=exact"], "name one to compare with exact"),
        (["--service", "--attribute"], "--attribute cannot be used against a service"),
    ],
)
def test_what_cannot_be_evaluated(flags, cause):
    done = shoal("eval", "some/model", *flags)
    assert (done.returncode, done.stdout) == (1, "")
    assert cause in done.stderr
