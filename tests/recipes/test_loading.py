import pytest
import torch

from shoal.loadtest.bench.gpu.models import TINY
from shoal.services.recipes.loading import layer_bytes


@pytest.mark.parametrize(
    ("device", "capability", "precision", "bytes_each"),
    [
        ("cuda", (9, 0), "fp8", 1),
        ("cuda", (8, 9), "fp8", 1),
        ("cuda", (8, 0), "fp8", 2),  # simulated, as are the next two
        ("cpu", (9, 0), "fp8", 2),
        ("cuda", (9, 0), "fp4", 2),
        ("cuda", (8, 0), "int8", 1),
        ("cpu", (9, 0), "int8", 1),
        ("cuda", (9, 0), "full", 2),
    ],
)
def test_weights_are_counted_at_the_size_that_the_device_holds_them_in(
    monkeypatch, device, capability, precision, bytes_each
):
    pytest.importorskip("triton")
    monkeypatch.setattr(torch.cuda, "is_available", lambda: True)
    monkeypatch.setattr(torch.cuda, "get_device_capability", lambda place: capability)
    counted = layer_bytes(TINY, {precision: TINY.layers}, 2, device)
    assert counted == TINY.layer_parameters * bytes_each
