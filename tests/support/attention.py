"""The contract of paged attention: cases on which any back end must match the plain torch twin.

A back end is a pair of its `PlanAttention` and its device. This file needs only torch, so that
`scripts/check-gpu` can run the same cases.
"""

import random
from functools import partial

import torch

from shoal.kernels.interface import SPARSE_BLOCK, SequenceSlice, query_blocks_of
from shoal.kernels.reference.attention import ReferenceAttention

BATCHES = {
    "first chunk": [range(70)],
    "later chunk of several tiles": [range(37, 330)],
    "chosen rows": [[0, 1, 2, 3, 40, 41, 97, 160, 161, 162, 199]],
    "rows far apart": [range(3, 900, 13)],
    "decode": [[0], [15], [16], [1100]],
    "a mixed batch": [[33], range(5, 90), [200], [7, 130]],
    "a last tile of one row": [range(257)],
}
TOLERANCES = {torch.float32: 2e-5, torch.float16: 4e-3, torch.bfloat16: 3e-2}


class Scene:
    """Sequences whose earlier tokens are cached, in pages that otherwise hold NaN."""

    def __init__(
        self, backend, positions, *, heads=(6, 2), dim=64, block=16, dtype=torch.float32,
        shuffle=True,
    ):  # fmt: skip
        plan, device = backend
        torch.manual_seed(0)
        needs = [own[-1] // block + 1 for own in positions]
        free = list(range(sum(needs) + 1))
        if shuffle:
            random.Random(0).shuffle(free)
        self.batch = [
            SequenceSlice(own, [free.pop(1) for _ in range(need)])
            for own, need in zip(positions, needs, strict=True)
        ]
        self.randn = partial(torch.randn, dtype=dtype, device=device)
        self.pages = self.randn(sum(needs) + 1, block, 2, heads[1], dim).fill_(torch.nan)
        frequencies = 0.8 ** torch.arange(dim // 2, device=device)
        history = [SequenceSlice(range(rows.positions[-1] + 1), rows.blocks) for rows in self.batch]
        earlier = self.randn(sum(len(rows.positions) for rows in history), 2, heads[1], dim)
        ReferenceAttention(history, block, frequencies).write(earlier, self.pages)
        # As a layer's projection gives them: slices of one wider tensor.
        both = self.randn(sum(map(len, positions)), heads[0] + 2 * heads[1], dim)
        self.queries = both[:, : heads[0]].mul_(2)
        self.kv = both[:, heads[0] :].unflatten(1, (2, heads[1]))
        self.twin = ReferenceAttention(self.batch, block, frequencies)
        self.kernel = plan(self.batch, block, frequencies)

    def assert_close(self, actual, expected):
        assert expected.isfinite().all()
        tolerance = TOLERANCES[self.pages.dtype]
        torch.testing.assert_close(actual, expected, rtol=tolerance, atol=tolerance)


def assert_same_pages(pages, expected):
    """Values are copied exactly. Keys are turned, which may round differently by one place."""
    (keys, values), (twin_keys, twin_values) = pages.unbind(-3), expected.unbind(-3)
    torch.testing.assert_close(values, twin_values, rtol=0, atol=0, equal_nan=True)
    place = torch.finfo(pages.dtype).eps
    torch.testing.assert_close(keys, twin_keys, rtol=place, atol=2e-6, equal_nan=True)


def check(backend, positions, *, window=None, density=None, has_sinks=False, **shape):
    """`write`, then `attend`. With `density`, about that share of the sparse blocks is kept."""
    scene = Scene(backend, positions, **shape)
    pages, twin_pages = scene.pages, scene.pages.clone()
    scene.twin.write(scene.kv, twin_pages)
    scene.kernel.write(scene.kv, pages)
    assert_same_pages(pages, twin_pages)

    kept = None
    if density is not None:
        key_blocks = max(own[-1] for own in positions) // SPARSE_BLOCK + 1
        size = scene.queries.shape[1], query_blocks_of(scene.batch)[-1] + 1, key_blocks
        kept = torch.rand(size, device=pages.device) < density
    for rows in scene.batch if window else ():
        passed = (
            max(rows.positions[0] - window + 1, 0) // SPARSE_BLOCK * SPARSE_BLOCK // pages.shape[1]
        )
        pages[rows.blocks[:passed]] = torch.nan
    queries, sinks = scene.queries.clone(), None
    if has_sinks:  # from no effect to taking all the weight
        sinks = torch.tensor([-200.0, 1, 3, 5, 7, 200], device=pages.device)
    attended = scene.kernel.attend(scene.queries, pages, window, kept, sinks=sinks)
    assert torch.equal(scene.queries, queries)
    scene.assert_close(attended, scene.twin.attend(queries, twin_pages, window, kept, sinks=sinks))


def check_fill(backend, positions, **shape):
    """Fills the upper three of four layers."""
    scene = Scene(backend, positions, **shape)
    kv = scene.randn(len(scene.kv), 3, *scene.kv.shape[1:])
    layers, twin_layers = (torch.stack([scene.pages] * 4) for _ in range(2))
    scene.twin.fill(kv, twin_layers[1:])
    scene.kernel.fill(kv, layers[1:])
    assert_same_pages(layers, twin_layers)


def check_peaks(backend, positions, window=None, **shape):
    scene = Scene(backend, [positions], **shape)
    peaks = scene.kernel.peaks(scene.queries, scene.pages, window)
    scene.assert_close(peaks, scene.twin.peaks(scene.queries, scene.pages, window))
    assert window is None or peaks[:, : positions[0] - window + 1].max() < 1e-20


def check_key_weights(backend, positions, **shape):
    scene = Scene(backend, positions, **shape)
    size = len(scene.queries), max(own[-1] for own in positions) + 1
    sums, twin_sums = (torch.full(size, 0.5, device=scene.pages.device) for _ in range(2))
    scene.kernel.add_key_weights(scene.queries, scene.pages, sums)
    scene.twin.add_key_weights(scene.queries, scene.pages, twin_sums)
    assert (twin_sums.amax(1) > 0.5).all()
    scene.assert_close(sums, twin_sums)


_MIXED = BATCHES["a mixed batch"]
_LONG_MIXED = [[700], range(250, 400), [3, 70, 71, 300, 450]]
CASES = {
    **{name: partial(check, positions=positions) for name, positions in BATCHES.items()},
    "one query head for each key head": partial(check, positions=_MIXED, heads=(4, 4)),
    "one wide key head": partial(check, positions=_MIXED, heads=(8, 1), dim=128),
    "heads of 256 channels": partial(check, positions=[[70], range(30, 40)], heads=(2, 1), dim=256),
    "heads of an odd width": partial(check, positions=_MIXED, dim=24),
    "large blocks": partial(check, positions=_MIXED, block=128),
    "consecutive blocks": partial(check, positions=_MIXED, shuffle=False),
    "float16": partial(check, positions=_MIXED, dtype=torch.float16),
    "a window shorter than a tile": partial(check, positions=_MIXED, window=5),
    "a window of several tiles": partial(check, positions=_LONG_MIXED, window=210),
    "some blocks kept": partial(check, positions=_LONG_MIXED, density=0.4),
    "no block kept": partial(check, positions=_MIXED, density=0),
    "blocks kept within a window": partial(check, positions=_LONG_MIXED, density=0.5, window=150),
    "fill": partial(check_fill, positions=[range(5, 40), [70]]),
    "fill, at an odd width": partial(check_fill, positions=[[3, 17]], dim=24, heads=(3, 3)),
    "peaks": partial(check_peaks, positions=range(300, 332)),
    "peaks within a window": partial(check_peaks, positions=range(300, 332), window=70),
    "peaks of one row": partial(check_peaks, positions=[70], dim=24),
    "peaks of many rows": partial(check_peaks, positions=range(3, 300, 2), heads=(2, 1)),
    "key weights": partial(check_key_weights, positions=[[0], range(254, 259), [40]]),
    "key weights, in a group of five": partial(check_key_weights, positions=[[70]], heads=(5, 1)),
    "sinks": partial(check, positions=_MIXED, has_sinks=True),
    "sinks, a window and sparse blocks": partial(
        check, positions=_MIXED, has_sinks=True, window=90, density=0.5
    ),
}
"""Each takes a back end, and optionally `dtype`."""
