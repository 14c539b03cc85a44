"""Gives confidence intervals for rare events, such as flips, that come in clusters.

A bootstrap of a sample with no flip would claim that there can be none. This is Wilson's interval
instead, on a sample that is shrunk by as much as a document's answers are seen to flip together.
"""

import math
from collections.abc import Sequence
from dataclasses import dataclass

from shoal.loadtest.quality.results import Estimate

FEWEST_DOCUMENTS = 3  # for an interval
_Z = 1.96


@dataclass(frozen=True)
class Cluster:
    """Holds one document's counts."""

    answers: int
    trials: int  # its answers, or their sure tokens
    events: int


def percentage(clusters: Sequence[Cluster]) -> Estimate | None:
    """Returns the events in 100 trials, with a 95% interval, or None if there is no trial."""
    clusters = [cluster for cluster in clusters if cluster.trials]
    if not clusters:
        return None
    trials = sum(cluster.trials for cluster in clusters)
    share = sum(cluster.events for cluster in clusters) / trials
    if len(clusters) < FEWEST_DOCUMENTS:
        return Estimate(100 * share)
    size = trials / _design_effect(clusters)
    centre = share + _Z**2 / (2 * size)
    spread = _Z * math.sqrt(share * (1 - share) / size + (_Z / (2 * size)) ** 2)
    low, high = (end / (1 + _Z**2 / size) for end in (centre - spread, centre + spread))
    return Estimate(100 * share, 100 * min(max(low, 0), share), 100 * max(min(high, 1), share))


def _design_effect(clusters: Sequence[Cluster]) -> float:
    """Returns how many times the variance is that of independent trials.

    A few events cannot show whether they cluster. So two more documents like the largest are
    supposed: one with no event, and one with an event in every answer.
    """
    largest = max(clusters, key=lambda cluster: (cluster.answers, cluster.trials))
    supposed = (0, min(largest.answers, largest.trials))
    counts = [(cluster.trials, cluster.events) for cluster in clusters]
    counts += [(largest.trials, events) for events in supposed]
    all_trials, all_events = map(sum, zip(*counts, strict=True))
    share = all_events / all_trials
    variance = sum((events - share * trials) ** 2 for trials, events in counts)
    return float(max(variance / (all_events * (1 - share)), 1))
