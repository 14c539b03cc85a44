"""Has a CPU run the steps of a GPU: through the graphs' padded buffers, and one ahead."""

from dataclasses import replace
from functools import partial

from shoal.kernels.reference.recorded import ReferenceRecordedAttention
from shoal.services.engine.hardware.device import open_device
from shoal.services.workers.common import opening
from support import ranks, services


def device_with_graphs(*choices, **named):
    device = open_device(*choices, **named)
    kernels = replace(device.kernels, plan_recorded=ReferenceRecordedAttention)
    return replace(device, kernels=kernels)


def use_graphs(monkeypatch):
    """Makes every rank of the services that a test starts record graphs."""
    monkeypatch.setattr(opening, "open_device", device_with_graphs)
    monkeypatch.setattr(
        services, "launch", lambda rank, serve: ranks.launch(rank, partial(_follow, serve))
    )


def _follow(serve, host):
    opening.open_device = device_with_graphs
    return serve(host)
