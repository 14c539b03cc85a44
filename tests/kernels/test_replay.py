from functools import partial

import pytest
import torch

from shoal.kernels.cpu.attention import plan_attention
from shoal.kernels.cpu.matmul import NativeLinear
from shoal.kernels.cpu.replay import ReplayedStep
from shoal.kernels.interface import Projection, SequenceSlice


class Layer:
    """Counts its runs. `between` is applied to the queries, keys and values."""

    def __init__(self, library, between=lambda x: x):
        torch.manual_seed(0)
        self.pages = torch.randn(12, 16, 2, 1, 16)
        self.runs = 0
        self._qkv = NativeLinear(Projection(torch.randn(64, 32) / 6), library=library)
        self._between = between

    def __call__(self, hidden, batch):
        self.runs += 1
        heads = self._between(self._qkv(hidden)).unflatten(1, (4, 16))
        batch.write(heads[:, 2:].unflatten(1, (2, 1)), self.pages)
        return batch.attend(heads[:, :2], self.pages), heads


def compare(library, between=lambda x: x):
    """Steps of one and two rows, whose sequences and lengths change. Returns the layer's runs."""
    plain, recorded = Layer(library, between), Layer(library, between)
    replayed = ReplayedStep(recorded, library=library)
    plan = partial(plan_attention, block_size=16, frequencies=torch.rand(8), library=library)
    for step in range(20):
        rows = [SequenceSlice([step * 5], range(8)), SequenceSlice([60 - step], [11, 9, 8, 10])]
        rows = rows if step % 3 == 0 else [rows[step % 2]]
        hidden = torch.randn(len(rows), 32)
        assert all(map(torch.equal, replayed(hidden, plan(rows)), plain(hidden, plan(rows))))
    assert torch.equal(recorded.pages, plain.pages)
    return recorded.runs


def test_a_replay_gives_the_same_bits_without_running_the_function(library):
    assert compare(library) == 4


def test_a_function_that_also_computes_with_torch_is_not_replayed(library):
    assert compare(library, torch.tanh) == 22


def test_a_replay_refuses_a_block_outside_the_pool(library):
    replayed = ReplayedStep(Layer(library), library=library)
    plan = partial(plan_attention, block_size=16, frequencies=torch.rand(8), library=library)
    replayed(torch.ones(1, 32), plan([SequenceSlice([0], [11])]))
    with pytest.raises(ValueError, match="block 12"):
        replayed(torch.ones(1, 32), plan([SequenceSlice([0], [12])]))
