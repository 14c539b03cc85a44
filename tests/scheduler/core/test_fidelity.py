"""When the audit's counts replace a default recipe, and by which."""

from dataclasses import replace
from math import comb

import pytest

from shoal.services.scheduler.core.fidelity import AuditCounts, AuditLedger, lower_bound
from shoal.services.scheduler.core.tenants import Tenant
from support.scheduling import TIER, Cluster

TIERS = {
    "quick": replace(TIER, default_recipe="fast"),
    "usual": replace(TIER, default_recipe="balanced"),
    "bare": replace(TIER, recipes=("fast",), default_recipe="fast"),
}
TENANTS = {name: Tenant(name, tier) for name, tier in TIERS.items()}
ALL_FLIPPED = AuditCounts(5, 5)


@pytest.mark.parametrize(("flipped", "answers"), [(1, 1), (2, 5), (3, 300), (40, 400), (7, 7)])
def test_at_the_lower_bound_so_many_flips_come_once_in_a_thousand_times(flipped, answers):
    share = lower_bound(flipped, answers)
    tail = range(flipped, answers + 1)
    chance = sum(comb(answers, n) * share**n * (1 - share) ** (answers - n) for n in tail)
    assert chance == pytest.approx(0.001, rel=1e-3)


@pytest.mark.parametrize(
    ("recipe", "flipped", "answers", "replacement"),
    [
        ("balanced", 1, 1, None),
        ("balanced", 0, 1000, None),
        ("balanced", 15, 1000, None),
        ("balanced", 25, 1000, "exact"),
        ("fast", 25, 1000, None),
        ("fast", 140, 1000, "balanced"),
        ("custom", 1000, 1000, None),
    ],
)
def test_a_recipe_is_replaced_only_when_surely_over_its_budget(
    recipe, flipped, answers, replacement
):
    fidelity = AuditLedger(["balanced", "fast", "custom"])
    fidelity.hear("d1", {recipe: AuditCounts(answers, flipped)})
    assert fidelity.replacement(recipe, fidelity.records) == replacement


def test_workers_add_up_and_a_repeated_report_adds_nothing():
    fidelity = AuditLedger(["fast"])
    for worker, answers in [("d1", 3), ("d2", 4), ("d1", 3), ("d1", 5)]:
        fidelity.hear(worker, {"fast": AuditCounts(answers, 1, 10 * answers, 2)})
    assert fidelity.records["fast"].total == AuditCounts(9, 2, 90, 4)


def test_a_good_past_does_not_hide_a_bad_present_and_a_breach_lasts():
    fidelity = AuditLedger(["balanced"])
    for thousands in range(1, 101):
        fidelity.hear("d1", {"balanced": AuditCounts(1000 * thousands)})
    fidelity.hear("d2", {"balanced": AuditCounts(1000, 50)})
    fidelity.hear("d3", {"balanced": AuditCounts(5000)})
    assert fidelity.records["balanced"].lower_bound == 0
    assert "balanced changed 50 of 2000 answers" in fidelity.explain("balanced", "exact")


def test_only_a_first_attempt_at_a_tiers_default_is_moved_and_only_to_an_allowed_recipe():
    cluster = Cluster(tenants=TENANTS)

    def served(tenant, recipe, **fields):
        name = cluster.submit(1000, tenant, (recipe,), **fields)
        cluster.end(name)
        return cluster.decided[name].recipe, bool(cluster.decided[name].note)

    cluster.core.fidelity.hear("d1", {"fast": ALL_FLIPPED})
    assert served("quick", "fast") == ("balanced", True)
    assert served("bare", "fast") == ("exact", True)
    assert served("usual", "fast") == served("quick", "fast", retry=True) == ("fast", False)
    assert served("usual", "balanced") == ("balanced", False)
    cluster.core.fidelity.hear("d2", {"balanced": ALL_FLIPPED})
    assert served("quick", "fast") == served("usual", "balanced") == ("exact", True)
    assert list(cluster.core.replaced_defaults()) == ["fast", "balanced"]


@pytest.mark.parametrize(("offered", "recipe"), [(["fast"], "fast"), (["fast", "exact"], "exact")])
def test_a_prompt_with_images_moves_only_to_a_recipe_that_a_prefill_worker_has(offered, recipe):
    cluster = Cluster(tenants=TENANTS)
    cluster.join("p1", offered)
    cluster.core.fidelity.hear("d1", {"fast": ALL_FLIPPED})
    placement = cluster.place(1000, "quick", ("fast",), has_images=True)
    assert (placement.recipe, placement.prefill) == (recipe, "p1")
