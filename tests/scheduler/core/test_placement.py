import pytest

from shoal.services.kv_cache.keys import disk_form
from shoal.services.recipes.recipe import EXACT
from shoal.services.scheduler.core.costs import HandoffRule, Link, PrefillSpeed
from shoal.services.scheduler.core.messages import TOO_SLOW
from support.scheduling import RECIPES, Cluster

FAST = RECIPES["fast"].form


@pytest.fixture
def cluster():
    return Cluster(("p1", "p2"), ("d1", "d2"))


def test_work_goes_to_the_least_loaded(cluster):
    first = cluster.submit(4000)
    long, short, third = cluster.decided[first], cluster.place(300), cluster.place(300)
    assert (long.prefill, long.decode) == ("p1", "d1")
    assert (short.prefill, short.decode) == (third.prefill, third.decode) == ("p2", "d2")
    cluster.core.answered(first, 1, cluster.now_s)
    assert cluster.place(300).prefill == "p1"


def test_short_prompts_and_unoffered_recipes_are_prefilled_by_the_decode_worker(cluster):
    cluster.join("p2", ["exact"])
    assert cluster.place(256).prefill is None
    assert cluster.place(257, recipes=["fast"]).prefill == "p1"
    cluster.core.fleet.leave("p1", cluster.now_s)
    local = cluster.place(257, recipes=["fast"])
    assert (local.prefill, local.recipe) == (None, "exact")


def test_a_cached_prefix_is_worth_a_wait_but_not_a_long_one(cluster):
    overlap = {("p2", EXACT.form): 3000, ("d2", EXACT.form): 3000}
    placed = [cluster.place(4000, overlap=overlap) for _ in range(11)]
    assert [placement.prefill for placement in placed] == 9 * ["p2"] + ["p1", "p2"]
    assert placed[0].decode == "d2"


@pytest.mark.parametrize("recipe", ["exact", "fast"])
def test_a_prefix_on_disk_draws_a_prompt_but_less_than_one_in_memory(recipe):
    form = RECIPES[recipe].form

    def workers(overlap):
        cluster = Cluster(("p1", "p2", "p3"), ("d1", "d2", "d3"))
        placement = cluster.place(4000, recipes=[recipe], overlap=dict.fromkeys(overlap, 3900))
        return placement.prefill, placement.decode

    on_disk = [("p2", disk_form(form)), ("d2", disk_form(EXACT.form))]
    assert workers(on_disk) == ("p2", "d2")
    assert workers([*on_disk, ("p3", form)]) == ("p3", "d2")


def test_a_prefix_of_another_form_or_on_a_dead_worker_is_no_hit(cluster):
    assert (
        cluster.place(4000, overlap={("p2", FAST): 3000, ("p0", EXACT.form): 3000}).prefill == "p1"
    )


def test_a_common_opening_does_not_draw_every_prompt_to_one_cache(cluster):
    used = []
    for text in range(1, 5):
        name = cluster.submit(4000, opening=64, text=text)
        used.append(cluster.decided[name].prefill)
        cluster.end(name)
    assert used == ["p1", "p2", "p1", "p2"]


def test_a_prefix_that_is_being_computed_counts_as_cached(cluster):
    assert [cluster.place(4000, text=text).prefill for text in (1, 1, 2, 1)] == [
        "p1",
        "p1",
        "p2",
        "p1",
    ]


def test_a_burst_with_one_cold_prefix_shares_a_worker_up_to_a_point(cluster):
    placed = [cluster.place(1000, recipes=["fast"], text=1).prefill for _ in range(18)]
    assert placed == 16 * ["p1"] + 2 * ["p2"]


@pytest.mark.parametrize(
    ("recipe", "form", "held", "insist", "ran", "prefill"),
    [
        ("exact", EXACT.form, 3900, False, "exact", None),
        ("exact", EXACT.form, 3500, False, "exact", "p1"),
        ("fast", EXACT.form, 3900, False, "exact", None),
        ("fast", EXACT.form, 3900, True, "fast", "p1"),
        ("fast", RECIPES["fast"].warm_form, 3900, False, "fast", None),
        ("fast", RECIPES["fast"].warm_form, 3900, True, "fast", "p1"),
        ("fast", RECIPES["fast"].warm_form, 3500, False, "fast", None),  # sooner than a handoff
        ("fast", RECIPES["fast"].warm_form, 2000, False, "fast", "p1"),
    ],
)
def test_a_decode_worker_finishes_a_prompt_that_it_nearly_has(
    cluster, recipe, form, held, insist, ran, prefill
):
    placement = cluster.place(4000, recipes=[recipe], overlap={("d2", form): held}, insist=insist)
    assert (placement.recipe, placement.prefill) == (ran, prefill)
    assert insist or placement.decode == "d2"


def test_a_handoff_uses_only_a_link_that_is_worth_it(cluster):
    cluster.beat("d1", links={"p1": None, "p2": TOO_SLOW})
    cluster.beat("d2", links={"p1": TOO_SLOW, "p2": 2000})
    long = cluster.place(2000)
    assert (long.prefill, long.decode) == ("p2", "d2")
    assert cluster.place(1999).prefill is None
    assert cluster.place(1999, recipes=["fast"], insist=True).recipe == "fast"
    assert cluster.place(2000, retry=True, avoid=frozenset(["d2"])).decode == "d2"


def test_a_prompt_is_not_short_by_what_a_full_decode_worker_has():
    cluster = Cluster(decodes=("d1", "d2"), max_batch=1)
    assert cluster.place(10).decode == "d1"
    placement = cluster.place(8000, overlap={("d1", EXACT.form): 7900})
    assert (placement.prefill, placement.decode) == ("p1", "d2")


@pytest.mark.parametrize(("bytes_per_s", "shortest"), [(1e9, 257), (1e6, 4001), (0.2e6, None)])
def test_a_handoff_must_cost_well_under_prefilling(bytes_per_s, shortest):
    """At a megabyte a second a token moves in 1 ms. In a prompt of 4,000, it computes in 2."""
    rule = HandoffRule(1000, layers=1, short_prompt_tokens=256, context=8192)
    assert rule.shortest(Link(bytes_per_s, latency_s=1e-4), PrefillSpeed(1e-3, 5e-7)) == shortest


def test_past_a_window_a_handoff_books_only_what_is_in_sight():
    cluster = Cluster(capacity=4500, window=1000)
    placed = [cluster.place(4000) for _ in range(2)]
    assert [one.decode_share.tokens for one in placed] == [4000 - 2944 + 10] * 2


def test_past_a_window_a_decode_workers_hit_does_not_make_a_prompt_short():
    overlap = {("d1", EXACT.form): 3984}
    assert Cluster(window=4000).place(4000, overlap=overlap).prefill is None
    assert Cluster(window=1000).place(4000, overlap=overlap).prefill == "p1"
