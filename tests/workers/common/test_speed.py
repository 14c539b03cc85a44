"""A speedometer, given steps that take just the time that a test says."""

import pytest

from shoal.services.scheduler.core.chunking import paced_budget
from shoal.services.scheduler.core.costs import PrefillSpeed
from shoal.services.workers.common import speed as speeds
from support.models import load_engine

STREAMS_S, OVERHEAD_S, ROW_S = 0.2, 0.1, 0.005


@pytest.mark.parametrize("believed_row_s", [ROW_S / 2, 20 * ROW_S])
def test_paced_chunks_settle_where_a_step_takes_its_share_of_the_target(tiny, believed_row_s):
    meter = speeds.Speedometer(load_engine(tiny)[1].model, 64, 128)
    meter.measured = PrefillSpeed(believed_row_s, 0)
    for _ in range(60):
        rows = paced_budget(512, 1, STREAMS_S, meter.speed.span_s(0, 1))
        meter.note([range(rows)], 1, OVERHEAD_S + rows * ROW_S)
    assert rows == pytest.approx(100, abs=1)
