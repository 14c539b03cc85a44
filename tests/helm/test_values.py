"""What the chart makes of its values, by `helm template`."""

import json
import runpy

import pytest
import yaml

from shoal import __version__
from shoal.services.config.loading import load_settings
from shoal.services.config.settings import SET_BY_THE_CHART, Settings
from shoal.services.recipes.recipe import PRESET_NAMES
from support.charts import CHART, EXAMPLES, IMAGE, render, run, template

MODEL = "--set=model=some/model"
AUTOSCALE = {"autoscale": True, "max_workers": 4, "ttft_target_s": 1, "tbt_target_s": 0.1}


def settings_of(manifests, folder):
    """Tenants' keys are in the Secret, so any hash stands in for them."""
    (folder / "settings.yaml").write_text(manifests.settings_text())
    tenants = json.loads(manifests.settings_text()).get("tenants", {})
    keyed = {
        name: {"key_sha256": f"{n:064}"} | own for n, (name, own) in enumerate(tenants.items())
    }
    return load_settings(folder / "settings.yaml", {"tenants": keyed})


def test_the_schema_and_the_versions_are_those_of_the_code():
    schema = json.loads((CHART / "values.schema.json").read_text())
    assert schema == runpy.run_path(CHART.parent / "schema.py")["values"](), "run helm/schema.py"
    settings = schema["properties"]["settings"]["properties"]
    assert {*settings, *SET_BY_THE_CHART} == set(Settings.model_fields)
    chart = yaml.safe_load((CHART / "Chart.yaml").read_text())
    assert (chart["version"], chart["appVersion"]) == (__version__, __version__)


@pytest.mark.parametrize("example", EXAMPLES)
def test_the_service_takes_each_example_and_has_the_same_bounds(example, tmp_path):
    run("helm", "lint", "--strict", CHART, IMAGE, "--values", EXAMPLES[example])
    manifests = render("--values", EXAMPLES[example])
    settings = settings_of(manifests, tmp_path)
    for group in manifests.one("RayCluster")["spec"]["workerGroupSpecs"]:
        role, [container] = group["groupName"], group["template"]["spec"]["containers"]
        bounds = settings.bounds.least[role], settings.bounds.most[role]
        assert (group["minReplicas"], group["maxReplicas"]) == bounds
        limits = container["resources"].get("limits", {})
        assert int(limits.get("nvidia.com/gpu", 0)) == (example != "cpu")
        assert ("rdma/rdma_shared_device_a" in limits) == (example == "rdma")
    if example == "rdma":
        assert settings.tiers["batch"].prompt_tokens_per_minute == 20_000_000


@pytest.mark.parametrize(
    ("values", "named"),
    [
        ({"model": ""}, "model: give"),
        ({"version": 2}, "/version"),
        ({"prefil": {"replicas": 2}}, "prefil"),
        ({"decode": {"replica": 2}}, "replica"),
        ({"decode": {"replicas": 0}}, "/decode/replicas"),
        ({"decode": {"tensorParallel": 0}}, "/decode/tensorParallel"),
        ({"decode": {"tensorParallel": 2}, "settings": {"decode_model": "m"}}, "cannot be split"),
        ({"head": {"resources": {"requests": {"memory": "8GB"}}}}, "/memory"),
        ({"head": {"resources": {"requests": {"memroy": "8Gi"}}}}, "memroy"),
        ({"head": {"resources": {"limits": {"memory": "8G"}}}}, "8G is less than the request, 8Gi"),
        ({"prefill": {"resources": {"limits": {"cpu": "3999m"}}}}, "prefill.resources.limits.cpu"),
        ({"existingSecret": "shoal-secrets"}, "generated Secret"),
        ({"storage": {"existingClaim": "shoal-data"}}, "generated claim"),
        ({"redis": {"url": "redis://:secret@host"}}, "/redis/url"),
        ({"ingress": {"enabled": True}}, "needs ingress.host"),
        ({"tls": {"secret": "a", "clientCaSecret": "b"}}, "need each other"),
        ({"settings": {"recovery_s": "5 days"}}, "/settings/recovery_s"),
        ({"settings": {"chunk_token": 8}}, "chunk_token"),
        ({"settings": {"block_size": 17}}, "/settings/block_size"),
        ({"settings": {"ray": "elsewhere:1"}}, "'ray'"),
        ({"settings": {"recipe": "fastest"}}, '"fastest" is not'),
        ({"settings": {"recipe": "fast", "recipes": ["exact"]}}, '"fast" is not'),
        ({"settings": {"tiers": {"a": {"recipes": ["slow"]}}}}, "tiers.a.recipes"),
        ({"settings": {"tenants": {"a": {"tier": "gold"}}}}, 'no tier "gold"'),
        ({"settings": {"tenants": {"a": {"key_sha256": ["the key"]}}}}, "key_sha256"),
        ({"settings": {"tenants": {"a": {}}}, "requireApiKey": False}, "only with keys"),
        ({"settings": {"autoscale": True}}, "needs settings.max_workers"),
        ({"settings": AUTOSCALE | {"min_decode": 2}}, "decode.replicas: 1"),
        ({"settings": AUTOSCALE, "decode": {"replicas": 4}}, "more than settings.max_workers"),
    ],
)
def test_a_misspelt_or_impossible_value_is_refused_by_name(values, named):
    refusal = template(values={"model": "some/model"} | values, check=False)
    assert refusal.returncode
    assert named in refusal.stderr


def test_a_fraction_can_be_given_with_set(tmp_path):
    assert settings_of(render(MODEL, "--set=settings.cache_gib=0.5"), tmp_path).cache_gib == 0.5


def test_replicas_and_tenants_restart_nothing_and_a_setting_restarts_the_head():
    def pods(*flags):
        return render(MODEL, *flags).pods()

    before, changed = pods(), pods("--set=settings.max_batch=8")
    assert pods("--set=prefill.replicas=5,decode.replicas=9") == before
    assert pods(f"--set=settings.tenants.new.key_sha256={'a' * 64}") == before
    assert [name for name in before if changed[name] != before[name]] == ["head"]


def test_only_the_model_and_the_calibration_values_ask_for_another_profile(tmp_path):
    def profile(*flags):
        manifests = render(MODEL, *flags)
        return settings_of(manifests, tmp_path).profile, len(manifests.of("Job"))

    usual = profile()
    assert profile("--set=image.tag=2,settings.recipe=fast,decode.replicas=2") == usual
    assert profile("--set=calibration.priorityClassName=high") == usual
    others = profile("--set=model=another/model"), profile("--set=calibration.revision=2")
    assert len({usual, *others}) == 3
    assert profile("--set=prefill.replicas=0") == (None, 0)
    assert profile("--set=settings.recipes={exact}") == (None, 0)


def test_the_controller_waits_for_a_recheck_only_if_there_is_a_job_to_do_it():
    def waits(*flags):
        [head] = render(MODEL, *flags).pods()["head"]["spec"]["containers"]
        return "--calibration-job" in head["args"][0]

    assert waits()
    assert not waits("--set=settings.profile=/profiles/mine")


def test_the_chart_reads_amounts_as_the_service_does(tmp_path):
    given = {"drain_timeout_s": "1m30s", "ttft_target_s": "1500ms", "tbt_target_s": 0.05}
    values = {"settings": given | {"cache_gib": "512MiB"}, "monitoring": {"alerts": True}}
    manifests = render(MODEL, values=values)
    settings = settings_of(manifests, tmp_path)
    assert (settings.drain_timeout_s, settings.cache_gib) == (90, 0.5)
    assert manifests.pods()["decode"]["spec"]["terminationGracePeriodSeconds"] == 110
    rules = manifests.one("PrometheusRule")["spec"]["groups"][0]["rules"]
    assert {"1.5", "0.05"} <= {rule["expr"].rpartition("> ")[2] for rule in rules}


def test_text_stays_text(tmp_path):
    text = '/it\'s: "$(HF_TOKEN)" #`x`\n{{ .Values }} é'
    numbers = {"image": {"tag": 20260101}, "decode": {"resources": {"requests": {"cpu": 2.5}}}}
    manifests = render(values={"model": text, "env": {"A": text, "B": 2_000_000}} | numbers)
    [job] = manifests.pods()["calibration"]["spec"]["containers"]
    variables = {one["name"]: one.get("value") for one in job["env"]}
    assert settings_of(manifests, tmp_path).model == text
    assert job["command"][-1] == variables["A"] == text.replace("$", "$$")
    assert (variables["B"], variables["OMP_NUM_THREADS"]) == ("2000000", "2")
    assert (job["image"], job["resources"]["requests"]["cpu"]) == (
        "example.com/shoal:20260101",
        "2.5",
    )


def test_secrets_of_the_users_own_replace_the_generated_one():
    redis = {"url": "rediss://user@cache:6379/2", "passwordSecret": "cache"}
    values = {"existingSecret": "mine", "hubToken": {"existingSecret": "hub"}, "redis": redis}
    manifests = render(MODEL, values=values)
    sources = {
        variable["valueFrom"]["secretKeyRef"]["name"]
        for pod in manifests.pods().values()
        for variable in pod["spec"]["containers"][0]["env"]
        if "secretKeyRef" in variable.get("valueFrom", ())
    }
    assert sources == {"mine", "hub", "cache"}
    assert not manifests.of("Secret")
    assert "redis" not in manifests.pods()


def test_the_network_policies_let_in_only_those_who_must_call():
    manifests = render(MODEL, "--set=loadTest.enabled=true")
    labels = {name: pod["metadata"]["labels"] for name, pod in manifests.pods().items()}
    labels["another release"] = render(MODEL, release="other").pods()["head"]["metadata"]["labels"]

    def selected(peer):
        selector = peer["podSelector"]
        return {
            name
            for name, own in labels.items()
            if selector["matchLabels"].items() <= own.items()
            and all(own[rule["key"]] in rule["values"] for rule in selector["matchExpressions"])
        }

    def callers(component, port):
        specs = [policy["spec"] for policy in manifests.of("NetworkPolicy")]
        [spec] = [spec for spec in specs if component in selected(spec)]
        rules = [r for r in spec["ingress"] if {"port": port} in r.get("ports", [{"port": port}])]
        peers = [selected(peer) for rule in rules for peer in rule.get("from", ())]
        return set(labels) if any("from" not in rule for rule in rules) else set().union(*peers)

    inside = {"head", "prefill", "decode", "gateway"}
    assert callers("head", 6379) == callers("prefill", 40000) == callers("decode", 8076) == inside
    assert callers("head", 8001) == {*inside, "calibration"}
    assert callers("redis", 6380) == {"head"}
    assert callers("gateway", 50051) == callers("gateway", 8000) == set(labels)


def test_calibration_covers_the_served_context_and_what_the_settings_name(tmp_path):
    def flags(**values):
        manifests = render(MODEL, values=values)
        settings_of(manifests, tmp_path)
        [job] = manifests.pods()["calibration"]["spec"]["containers"]
        ours = "--max-context", "--add", "--split", "--thorough"
        return [flag for flag in job["command"] if flag.startswith(ours)]

    assert flags() == ["--max-context=model"]
    assert flags(settings={"max_context": 4096}) == ["--max-context=4096"]
    calibration = {"maxContext": 1024, "thorough": True}
    custom = {"custom_recipes": {"mine": {"base": "prune", "split": 7}}, "recipe": "mine"}
    assert flags(settings=custom, calibration=calibration) == [
        "--max-context=1024", "--add=prune", "--split=7", "--thorough",
    ]  # fmt: skip
    every = flags(settings={"recipes": ["balanced", *PRESET_NAMES]})
    assert every[1:] == [f"--add={name}" for name in PRESET_NAMES]


@pytest.mark.parametrize("on_cpu", [False, True])
def test_a_split_worker_gets_its_gpus_and_calibration_those_of_the_larger(tmp_path, on_cpu):
    sizes = {"prefill": {"tensorParallel": 4}, "decode": {"tensorParallel": 2}}
    manifests = render(MODEL, values=sizes | {"calibration": {"onCpu": on_cpu}})
    assert settings_of(manifests, tmp_path).ranks == {"prefill": 4, "decode": 2}
    pods = {name: pod["spec"]["containers"][0] for name, pod in manifests.pods().items()}
    limits = (pods[name]["resources"].get("limits", {}) for name in (*sizes, "calibration"))
    assert [int(own.get("nvidia.com/gpu", 0)) for own in limits] == [4, 2, 0 if on_cpu else 4]
    assert ("--device=cpu" in pods["calibration"]["command"]) == on_cpu


def test_the_pods_take_what_a_platform_asks_for(tmp_path):
    volume, mount = (
        {"name": "nvme", "hostPath": {"path": "/m"}},
        {"name": "nvme", "mountPath": "/m"},
    )
    labels = {"team": "search", "app.kubernetes.io/component": "other"}
    own = {"podLabels": labels, "priorityClassName": "high", "serviceAccountName": "reader"}
    values = dict.fromkeys(("head", "prefill", "gateway", "redis"), own) | {
        "decode": own | {"tensorParallel": 4},
        "rdma": {"enabled": True, "perRank": True},
        "revision": "abc123",
        "extraVolumes": [volume],
        "extraVolumeMounts": [mount],
    }
    manifests = render(MODEL, values=values)
    pods = manifests.pods()
    for name in ("head", "prefill", "decode", "calibration", "gateway", "redis"):
        found, spec = pods[name]["metadata"]["labels"], pods[name]["spec"]
        assert (found["team"], found["app.kubernetes.io/component"]) == ("search", name)
        assert (spec["priorityClassName"], spec["serviceAccountName"]) == ("high", "reader")
        opens_the_model = name not in ("gateway", "redis")
        assert (volume in spec.get("volumes", [])) == opens_the_model
        assert (mount in spec["containers"][0].get("volumeMounts", [])) == opens_the_model
    limits = pods["decode"]["spec"]["containers"][0]["resources"]["limits"]
    assert int(limits["rdma/rdma_shared_device_a"]) == 4
    model = settings_of(manifests, tmp_path).model
    assert model.endswith("@abc123")
    assert pods["calibration"]["spec"]["containers"][0]["command"][-1] == model


def test_a_disk_cache_is_mounted_where_the_workers_are_told_to_keep_it(tmp_path):
    claim = {"persistentVolumeClaim": {"claimName": "prefixes"}}
    manifests = render(MODEL, values={"diskCache": {"volume": claim}})
    mount = {"name": "disk-cache", "mountPath": str(settings_of(manifests, tmp_path).disk_cache)}
    for role in ("prefill", "decode"):
        spec = manifests.pods()[role]["spec"]
        assert {"name": "disk-cache", **claim} in spec["volumes"]
        assert mount in spec["containers"][0]["volumeMounts"]
