"""Chooses the tensor-parallel sizes for a number of GPUs, on estimated costs."""

from collections.abc import Collection
from dataclasses import replace
from itertools import product

from shoal.loadtest.tuning.capacity import CapacityGauge
from shoal.loadtest.tuning.memory import with_ranks, worker_fits
from shoal.loadtest.tuning.search import Budget, chunk_sizes
from shoal.loadtest.tuning.sources import Estimator
from shoal.services.config.settings import Settings
from shoal.services.infra.errors import ShoalError
from shoal.services.scheduler.core.messages import Role

_FINALISTS = 3  # pairs of sizes that are simulated


def fitting_settings(settings: Settings, estimator: Estimator, gpus: int) -> list[Settings]:
    """Returns the settings with each pair of sizes that holds a context, the smallest first.

    A size that the user gave is kept.
    """

    def sizes(role: Role) -> list[int]:
        if f"{role}_tp" in settings.model_fields_set:
            found = [settings.ranks[role]]
        else:
            fits = worker_fits(settings, estimator.spec, estimator.recipes, estimator.gpu, role)
            found = [fit.ranks for fit in fits if fit.holds_a_context]
        if not found or min(found) > gpus:
            raise ShoalError(
                f"no {role} worker of up to {gpus} {estimator.gpu}s in one node holds the model "
                "and a context; `shoal plan` says what --max-context would fit"
            )
        return [ranks for ranks in found if ranks <= gpus]

    return [with_ranks(settings, *pair) for pair in product(sizes("prefill"), sizes("decode"))]


def finalists(
    first: CapacityGauge,
    options: list[Settings],
    estimator: Estimator,
    gpus: int,
    allowed: Collection[str],
) -> list[tuple[CapacityGauge, Budget]]:
    """Returns the options that do best by the quick estimate, under `first`'s load and targets."""

    def contender(option: Settings) -> tuple[CapacityGauge, Budget]:
        settings = with_ranks(first.conditions.settings, option.prefill_tp, option.decode_tp)
        conditions = replace(first.conditions, costs=estimator.costs(option), settings=settings)
        gauge = CapacityGauge(conditions, first.script, first.attainment)
        return gauge, Budget(gpus, option.prefill_tp, option.decode_tp)

    def estimates(entry: tuple[CapacityGauge, Budget]) -> tuple[float, float]:
        """Returns the best split's rate and the colocated one."""
        gauge, budget = entry
        chunk, offered = chunk_sizes(gauge)[0], gauge.conditions.costs.recipes
        splits = [one for name in allowed if name in offered for one in budget.splits(name, chunk)]
        return max(map(gauge.estimate, splits), default=0), gauge.estimate(budget.colocated(chunk))

    rates = {entry: estimates(entry) for entry in map(contender, options)}
    by_split = sorted(rates, key=lambda entry: -rates[entry][0])[: _FINALISTS - 1]
    best_colocated = max([*by_split, *rates], key=lambda entry: rates[entry][1])
    return [*dict.fromkeys([*by_split, best_colocated])]
