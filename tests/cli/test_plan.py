"""`shoal plan`, and `shoal tune --gpus`, on the configurations of large models."""

import json
import re

import pytest
import yaml

from shoal.loadtest.tuning.estimating import usual_recipes
from shoal.loadtest.tuning.memory import checkpoint_bytes, sized_values, worker_fit
from shoal.services.config.settings import Settings
from shoal.services.engine.weights.checkpoint import read_spec
from support.charts import render
from support.processes import shoal
from support.shapes import save_shape


@pytest.mark.parametrize(
    ("name", "published_gb"),
    [("Qwen3-32B", 65.5), ("Llama-3.3-70B", 141.1), ("gpt-oss-120b", 65.3), ("Qwen3-235B", 470.2)],
)
def test_the_weights_are_counted_within_a_tenth_of_their_files(tmp_path, name, published_gb):
    spec = read_spec(str(save_shape(name, tmp_path)))
    assert checkpoint_bytes(spec) / 1e9 == pytest.approx(published_gb, rel=0.1)


def test_a_plan_needs_only_the_configuration(tmp_path):
    done = shoal("plan", str(save_shape("Llama-3.3-70B", tmp_path)), "--gpu", "h100")
    assert done.returncode == 0, done.stderr
    assert "141.1 GB of 16-bit weights, and 320 KiB of cache for a token" in done.stdout
    assert re.search(r"^decode +2 .* no$", done.stdout, re.MULTILINE)
    assert re.search(r"^decode +4 .* yes$", done.stdout, re.MULTILINE)
    assert "with --prefill-tp 2 --decode-tp 4" in done.stdout
    assert "GPUs for calibration, once: 8" in done.stdout


def test_a_plan_says_why_a_model_is_unsupported(tmp_path):
    config = {"model_type": "llama", "quantization_config": {"quant_method": "hqq"}}
    (tmp_path / "config.json").write_text(json.dumps(config))
    done = shoal("plan", str(tmp_path), "--gpu", "h100")
    assert done.returncode
    assert "unsupported quantisation 'hqq'" in done.stderr


@pytest.mark.parametrize(
    ("ranks", "offered", "copies"), [(1, ["balanced", "fast"], 0.5), (2, None, 1.5)]
)
def test_a_prefill_worker_holds_each_layer_once_where_twice_would_not_fit(
    tmp_path, ranks, offered, copies
):
    spec = read_spec(str(save_shape("Qwen3-32B", tmp_path)))
    settings, recipes = Settings(model="m", prefill_tp=ranks), usual_recipes(spec)
    fit = worker_fit(settings, spec, recipes, "H100", "prefill")
    assert fit.holds_a_context
    assert list(fit.setup.profile.recipes) == (offered or list(recipes))
    assert ranks * fit.weight_bytes == pytest.approx(copies * 2 * spec.layer_parameters, rel=0.1)


def test_tuned_values_do_not_shrink_the_volume_of_a_release(tmp_path):
    spec = read_spec(str(save_shape("Qwen3-32B", tmp_path)))
    values = {"model": "m", "prefill": {}, "decode": {}}
    tuned = sized_values(values, Settings(model="m"), spec, usual_recipes(spec), "H100")
    before, after = (render(values=one).one("PersistentVolumeClaim") for one in (values, tuned))
    assert after == before


@pytest.mark.long
def test_tuning_for_a_number_of_gpus_writes_values_that_fit(tmp_path):
    folder, path = save_shape("Llama-3.3-70B", tmp_path), tmp_path / "values.yaml"
    options = "--hardware=h100 --gpus=8 --max-context=32768 --recipes=balanced --chunk-tokens=4096"
    load = "--workload=retrieval", "--output-scale=0.02", "--requests=20"
    done = shoal("tune", str(folder), *options.split(), *load, f"--values={path}")
    assert done.returncode == 0, done.stderr
    values = yaml.safe_load(path.read_text())
    pools = [values[role] for role in ("prefill", "decode")]
    assert sum(pool["replicas"] * pool.get("tensorParallel", 1) for pool in pools) == 8
    assert int(values["storage"]["size"].removesuffix("Gi")) * 2**30 > 141e9
    [job] = render(values=values).pods()["calibration"]["spec"]["containers"]
    assert int(job["resources"]["limits"]["nvidia.com/gpu"]) == 4
