"""Checks a tuning's finalists with real load, where the hardware at hand can hold them."""

from collections.abc import Sequence
from dataclasses import replace
from itertools import islice, takewhile

from shoal.loadtest.perf_sim.costs import Costs
from shoal.loadtest.service import running_service
from shoal.loadtest.traffic.planned import Load
from shoal.loadtest.tuning.capacity import CapacityGauge
from shoal.loadtest.tuning.comparison import Confirmation, confirm, settings_for
from shoal.loadtest.tuning.results import Tuning
from shoal.services.config.hardware import Node
from shoal.services.infra.stages import Stage

_MOST_REQUESTS = 100_000
_FEWEST_REQUESTS = 10
_TOLERANCE = 0.15  # in the share of requests that meet the targets


def confirm_finalists(
    tuning: Tuning, gauge: CapacityGauge, nodes: Sequence[Node], span_s: float, stage: Stage
) -> Tuning:
    """Returns the tuning with real runs of its best split and its colocated layout added."""
    room = _workers_that_fit(tuning.costs, nodes) // gauge.conditions.settings.most_ranks
    if room < tuning.workers:
        note = f"nothing was checked with real load, as there is room here for only {room} workers"
        return replace(tuning, notes=[*tuning.notes, note])
    confirmations = []
    for finalist in (tuning.best_split, tuning.colocated):
        if finalist is None or not finalist.goodput:
            continue
        load, layout = _first_seconds(gauge, finalist.rate, span_s), finalist.layout
        as_measured = {"threads": tuning.costs.threads, "speculative_tokens": 0}
        settings = settings_for(gauge.conditions, layout).model_copy(update=as_measured)
        with (
            running_service(settings, "trial service") as real,
            stage(f"Real load on {layout}", len(load.requests)) as advance,
        ):
            confirmations.append(confirm(gauge.conditions, layout, load, real.grpc, advance))
    notes = [note for confirmation in confirmations for note in _warnings(confirmation)]
    return replace(tuning, confirmations=confirmations, notes=[*tuning.notes, *notes])


def _workers_that_fit(costs: Costs, nodes: Sequence[Node]) -> int:
    return sum(
        node.gpus if costs.device == "cuda" else node.cores // costs.threads for node in nodes
    )


def _first_seconds(gauge: CapacityGauge, rate: float, span_s: float) -> Load:
    """Returns the start of the looped load. As in the simulator, laps share no prefix."""
    arrivals = takewhile(lambda arrival: arrival[0] <= span_s, gauge.script.repeated(rate))
    requests = []
    for index, (at_s, request, _) in enumerate(islice(arrivals, _MOST_REQUESTS)):
        lap = index // len(gauge.script.requests)
        pieces = tuple(hash((lap, piece)) for piece in request.pieces)
        requests.append(replace(request, at_s=at_s, pieces=pieces))
    return Load(gauge.script.load.name, requests)


def _warnings(confirmation: Confirmation) -> list[str]:
    layout, real, simulated = confirmation.layout, confirmation.real, confirmation.simulated
    warnings = [f"on {layout}, {warning}" for warning in confirmation.warnings]
    if real.requests < _FEWEST_REQUESTS:
        warnings.append(
            f"on {layout}, too few requests ({real.requests}) were sent to confirm "
            "anything; try a longer --confirm-s"
        )
    elif abs(real.attainment - simulated.attainment) > _TOLERANCE:
        warnings.append(
            f"the real run and the simulator disagree on {layout}; try a longer --confirm-s, "
            "or --measure if the machine's speed has changed"
        )
    return warnings
