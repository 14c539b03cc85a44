"""Tests which rows the probe chooses, given what each head attended to."""

from types import SimpleNamespace

import torch

from shoal.services.engine.model import LayerView
from shoal.services.recipes.repair import Probe, best_runs
from support.models import load_engine

TOKENS = 1024


def chosen(model, peaks, count):
    batch = SimpleNamespace(peaks=lambda *_: peaks.clone())
    probe, nothing = Probe(model, batch, range(TOKENS, TOKENS + 1)), torch.empty(1)
    for layer in range(model.spec.layers):
        probe.watch(LayerView(layer, nothing, nothing, nothing))
    runs = best_runs(probe.run_scores(range(TOKENS)), count, range(TOKENS))
    return {row for run in runs for row in run}


def test_a_sink_takes_one_run_and_leaves_the_rest_to_a_fainter_fact(tiny):
    model = load_engine(tiny)[1].model
    peaks = torch.zeros(model.spec.heads, TOKENS + 1, device=model.device.place)
    peaks[:, [100, 300]] = 0.4
    peaks[0, 700] = 0.6
    assert chosen(model, peaks, 72) == {*range(96, 104), *range(296, 304), *range(696, 752)}
