"""Measures how fast a worker computes prompts: by a trial at its start, then by real steps."""

import time
from collections.abc import Collection

import torch

from shoal.kernels.interface import SequenceSlice
from shoal.services.engine.model import Model
from shoal.services.engine.state import RecurrentState, StatefulScan
from shoal.services.kv_cache.blocks import blocks_for
from shoal.services.scheduler.core.costs import PrefillSpeed

_TRIAL_LAYERS = 2
_FEWEST_ROWS = 32  # a smaller step is mostly overhead, so it can only show that we are quicker
_MOST_CHANGE = 4
_STEP_SHARE = 0.2  # of each step, in the pace


class Speedometer:
    """Scales the trial's speed by a moving average of how long steps take against it."""

    @torch.inference_mode()
    def __init__(self, model: Model, chunk_tokens: int, context: int) -> None:
        """Runs the trial, which overwrites the first blocks of the model's cache."""
        rows = max(min(chunk_tokens, context // 2), 1)
        far = min(3 * max(rows, 512), context - rows)
        attending = model.spec.attending(range(len(model.layers)))
        layers = range(min(max(_TRIAL_LAYERS, attending[0] + 1), len(model.layers)))
        blocks = range(blocks_for(far + rows, model.cache.block_size))
        model.cache.layers[: len(layers), : len(blocks)].zero_()

        def layer_s(start: int) -> float:
            batch = model.plan([SequenceSlice(range(start, start + rows), blocks)])
            started_s = time.perf_counter()
            scan = StatefulScan([(RecurrentState(), range(rows))])
            model.run(model.embed([0] * rows), batch, layers, scan=scan)
            model.device.synchronize()
            return (time.perf_counter() - started_s) / len(layers)

        near_s, far_s = (min(layer_s(start) for _ in range(3)) / rows for start in (0, far))
        pair_s = max(far_s - near_s, 0) / far
        self.measured = PrefillSpeed(max(near_s - pair_s * rows / 2, near_s / 4), pair_s)
        self._pace = 1.0

    @property
    def speed(self) -> PrefillSpeed:
        return self.measured.scaled(self._pace)

    def note(self, spans: Collection[range], layers: int, duration_s: float) -> None:
        """Records how long these rows took through so many layers."""
        if rows := sum(map(len, spans)):
            expected_s = layers * sum(self.measured.span_s(span.start, span.stop) for span in spans)
            pace = duration_s / expected_s
            limit = self._pace * (_MOST_CHANGE if rows >= _FEWEST_ROWS else 1)
            pace = min(max(pace, self._pace / _MOST_CHANGE), limit)
            self._pace += _STEP_SHARE * (pace - self._pace)
