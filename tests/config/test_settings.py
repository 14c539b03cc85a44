import pytest
import torch

from shoal.services.config.hardware import Node
from shoal.services.config.loading import load_settings
from shoal.services.config.plan import plan_service
from shoal.services.config.settings import Settings
from shoal.services.config.tenancy import plan_access
from shoal.services.engine.hardware.memory import GIB, require_memory
from shoal.services.infra.errors import ShoalError
from shoal.services.recipes.profile import Profile, Quality
from shoal.services.recipes.recipe import EXACT, Recipe
from support.models import SHALLOW

CLEAN = "version: 1\nmodel: modèle\nprefill: 3\ngrpc_port: 7000\n"
HASH = b"aB" * 32
TENANT = b"model: m\ntenants: {a: {key_sha256: %s, tier: x}}\n" % HASH


@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig", "utf-16", "utf-32"])
@pytest.mark.parametrize("line_end", ["\n", "\r\n", "\r"])
def test_a_file_reads_the_same_however_it_was_saved(tmp_path, encoding, line_end):
    path = tmp_path / "shoal.yaml"
    path.write_bytes(CLEAN.replace("\n", line_end).encode(encoding))
    assert load_settings(path, {}) == Settings(model="modèle", prefill=3, grpc_port=7000)


@pytest.mark.parametrize(
    ("name", "text", "amount"),
    [
        ("cache_gib", "8GiB", 8),
        ("cache_gib", "512 Mi", 0.5),
        ("cache_gib", "2gb", 2e9 / 2**30),
        ("cache_gib", "1.5", 1.5),
        ("ttft_target_s", "500ms", 0.5),
        ("request_timeout_s", "1h 30min", 5400),
        ("scale_window_s", "1m30s", 90),
        ("max_link_mb_s", "1.5GB/s", 1500),
        ("max_link_mb_s", "10Gbit/s", 1250),
        ("max_link_mb_s", "10 Gb/s", 1250),
        ("max_link_mb_s", "80Mbps", 10),
    ],
)
def test_amounts_are_read_as_people_write_them(name, text, amount):
    assert getattr(load_settings(None, {"model": "m", name: text}), name) == pytest.approx(amount)


def test_variables_win_over_the_file_and_a_misspelt_one_is_named(tmp_path):
    path = tmp_path / "shoal.yaml"
    path.write_text(CLEAN)
    ours = {"PREFILL": "2", "DECODE": "5", "RECIPES": "exact, fast", "BLOCK_SIZE": "32", "RAY": ""}
    others = {"CACHE": "a", "API_KEY": "b", "ADMIN_KEY": "c", "GRPC_PORT": "tcp://10.0.0.1:80"}
    variables = {f"SHOAL_{name}": text for name, text in (ours | others).items()}
    read = {"prefill": 2, "recipes": ["exact", "fast"], "block_size": 32, "grpc_port": 7000}
    assert load_settings(path, {"decode": 4}, variables) == Settings(
        model="modèle", decode=4, **read
    )
    with pytest.raises(ShoalError, match="SHOAL_PREFIL; did you mean SHOAL_PREFILL"):
        load_settings(path, {}, {"SHOAL_PREFIL": "2"})
    with pytest.raises(ShoalError, match=r"^SHOAL_PREFILL: prefill: input should be"):
        load_settings(path, {}, {"SHOAL_PREFILL": "two"})


def test_flags_win_over_the_file(tmp_path):
    path = tmp_path / "shoal.yaml"
    path.write_text(CLEAN)
    settings = load_settings(path, {"prefill": "0", "grpc_port": None})
    assert (settings.prefill, settings.grpc_port) == (0, 7000)


@pytest.mark.parametrize(
    ("content", "cause"),
    [
        (b"model: m\nprefil: 2", "line 2: unknown setting 'prefil'; did you mean prefill?"),
        (b"model: m\ntenant:", "line 2: unknown setting 'tenant'; did you mean tenants?"),
        (
            b"model: m\ntenants:\n  a:\n    key_sha265: x",
            "line 4: unknown setting 'tenants.a.key_sha265'; did you mean key_sha256?",
        ),
        (b"model: m\n\ncache-gib: 8 GiBs", "line 3: cache_gib: '8 GiBs' is not a size such as"),
        (b"model: m\nrecovery_s: 5GB", "recovery_s: '5GB' is not a duration such as"),
        (b"model: m\nstep_timeout_s: 500ms", "step_timeout_s: input should be greater than"),
        (b"model: m\ntls_key: k", "tls_cert and tls_key must be given together"),
        (b"model: m\ntls_client_ca: c", "tls_client_ca needs tls_cert"),
        (b"model: m\notlp_endpoint: collector:4317", "otlp_endpoint: give a URL such as"),
        (b"model: m\nadmin_key_sha256: hunter2", "admin_key_sha256: give the key's SHA-256"),
        (b"model: m\nprefill: 2\nprefill: 3", "prefill is set twice"),
        (b"model: m\nprefill: yes", "line 2: prefill: this is not a yes-or-no setting"),
        (b"model: m\ndecode: 0", "decode: input should be greater than or equal to 1"),
        (b"model: m\nversion: 2", "has version 2; this Shoal reads 1"),
        (b"model: m\n\tprefill: 2", "line 2"),
        (b"model: m\n# caf\xe9", "line 2: not Unicode text"),
        (b"- model", "should hold lines of the form"),
        (b"", "model: field required"),
        (b"model: m\nrecipes: [exact]\nrecipe: fast", "recipe: 'fast' is not among recipes"),
        (b"model: m\ngrpc_port: 8000", "grpc_port and http_port are both 8000"),
        (b"model: m\ntenants: {a: {key_sha256: hunter2}}", "tenants.a.key_sha256: give the key's"),
        (b"model: m\ntenants: {a: }", "tenants.a.key_sha256: field required"),
        (b"model: m\ntenants: {a: {key_sha256: %s, tier: x}}" % HASH, "there is no tier 'x'"),
        (b"model: m\ntenants: {a: &k {key_sha256: %s}, b: *k}" % HASH, "a and b have the same key"),
        (b"model: m\ntenants:\n a: {}\n a: {}", "tenants.a is set twice"),
        (b"model: m\ntiers: {x: {}}", "lists no tenants"),
        (b"model: m\ntenants:", "lists no tenants"),
        (TENANT + b"tiers: {x: {priority: yes}}", "tiers.x.priority: this is not a yes-or-no"),
        (TENANT + b"tiers: {x: {speed: 3}}", "line 3: unknown setting 'tiers.x.speed'"),
    ],
)
def test_a_bad_file_is_refused_with_the_cause(tmp_path, content, cause):
    path = tmp_path / "shoal.yaml"
    path.write_bytes(content)
    with pytest.raises(ShoalError) as caught:
        load_settings(path, {})
    assert cause in str(caught.value)


@pytest.mark.parametrize(
    ("nodes", "workers", "expected"),
    [
        ([Node(2, 0)], (1, 1), ("cpu", 1, 1, 0)),
        ([Node(2, 0)], (2, 1), ("cpu", 1, 0.6666, 0)),
        ([Node(0, 0), Node(16, 0), Node(8, 0)], (2, 1), ("cpu", 4, 4, 0)),
        ([Node(16, 1)], (2, 1), ("cuda", 4, 4, 0.3333)),
        ([Node(4, 0), Node(16, 8)], (6, 2), ("cuda", 2, 2, 1)),
    ],
)
def test_cores_and_gpus_are_shared_out(tiny, nodes, workers, expected):
    settings = Settings(model=tiny.name, prefill=workers[0], decode=workers[1])
    plan = plan_service(settings, tiny, Profile({"exact": EXACT}), nodes)
    worker = plan.worker
    assert (worker.device, worker.threads, plan.worker_cores, worker.gpu_share) == expected


@pytest.mark.parametrize(
    ("changes", "granted", "borrowed"),
    [
        ({}, 8, 4),
        ({"prefill": 3}, 8, 2),
        ({"prefill": 0}, 8, 0),
        ({"threads": 4}, 8, 0),
        ({"ray": "127.0.0.1:6379"}, 8, 0),
        ({}, 4, 0),
    ],
)
def test_local_workers_borrow_only_cores_that_are_theirs_to_use(
    tiny, monkeypatch, changes, granted, borrowed
):
    monkeypatch.setattr("os.sched_getaffinity", lambda pid: set(range(8)))
    settings, nodes = Settings(model=tiny.name, **changes), [Node(granted, 0)]
    plan = plan_service(settings, tiny, Profile({"exact": EXACT}), nodes)
    assert plan.worker.borrowed_threads == borrowed


def test_workers_that_share_a_gpu_must_each_fit_their_share(monkeypatch):
    monkeypatch.setattr("torch.cuda.init", lambda: None)
    monkeypatch.setattr(torch.cuda, "mem_get_info", lambda: (47 * GIB, 48 * GIB))
    require_memory("a worker", 38 * GIB, "cuda", "use less")
    with pytest.raises(ShoalError, match=r"would need 38\.0 GiB, and 24\.0 GiB is free"):
        require_memory("a worker", 38 * GIB, "cuda", "use less", gpu_share=0.5)


@pytest.mark.parametrize(
    ("tier", "cause"),
    [
        (b"{recipes: [quick]}", "tiers.x.recipes: unknown recipe 'quick'"),
        (b"{recipes: exact, recipe: fast}", "tiers.x.recipe: 'fast' is not auto or one of exact"),
    ],
)
def test_a_tier_may_name_only_recipes_on_offer(tmp_path, tier, cause):
    path = tmp_path / "shoal.yaml"
    path.write_bytes(TENANT + b"tiers: {x: %s}" % tier)
    with pytest.raises(ShoalError, match=cause):
        plan_access(load_settings(path, {}), SHALLOW)


def test_auto_tries_recipes_in_order_of_their_measured_loss():
    recipes = {"rough": Recipe(20), "fine": Recipe(10), "exact": EXACT}
    quality = {"rough": Quality(0.9, 0, 0, 0, 0), "fine": Quality(0.1, 0, 0, 0, 0)}
    access = plan_access(Settings(model="m", recipe="auto"), Profile(recipes, {}, quality))
    assert access.tenant(None).tier.recipes == ("exact", "fine", "rough")


def test_a_gpu_workers_cache_takes_what_was_free_when_it_started(tiny, monkeypatch):
    monkeypatch.setattr("torch.cuda.init", lambda: None)

    def worker(free_gib):
        monkeypatch.setattr(torch.cuda, "mem_get_info", lambda: (free_gib * GIB, 80 * GIB))
        settings = Settings(model=tiny.name)
        return plan_service(settings, tiny, Profile({"exact": EXACT}), [Node(8, 2)]).worker

    crowded = worker(20)
    assert crowded.memory_bytes("decode") == pytest.approx(0.85 * 20 * GIB, rel=1e-3)
    blocks = crowded.cache_blocks("decode")
    assert worker(60).memory_bytes("decode") == pytest.approx(0.85 * 60 * GIB, rel=1e-3)
    assert crowded.cache_blocks("decode") == blocks


def test_one_recipe_needs_no_brackets(tmp_path):
    (path := tmp_path / "shoal.yaml").write_text("recipes: exact")
    settings = load_settings(path, {"model": "m"})
    assert (settings.recipes, settings.recipe) == (["exact"], "exact")
