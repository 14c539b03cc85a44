"""Latent attention, against ordinary attention over one wide key head."""

import torch

from shoal.kernels.interface import SequenceSlice
from shoal.kernels.reference import latent
from shoal.kernels.reference.attention import ReferenceAttention

RANK, ROPE_DIM, HEADS = 20, 4, 3


def test_tiles_of_scattered_rows_give_what_ordinary_attention_does(monkeypatch):
    monkeypatch.setattr(latent, "_MOST_SCORES", 2 * HEADS * 40)
    torch.manual_seed(0)
    cached = torch.randn(6, 16, RANK + ROPE_DIM)
    pages, wide = cached.view(6, 16, 2, 1, -1), torch.stack([cached, cached], 2)[:, :, :, None]
    batch = [SequenceSlice([3, 17, 18, 30, 39], [4, 0, 2]), SequenceSlice([20], [5, 1])]
    queries = torch.randn(6, HEADS, RANK + ROPE_DIM)

    def plans(batch):  # with no rotation, since the two lay RoPE's channels out differently
        own = latent.LatentAttention(batch, 16, torch.zeros(ROPE_DIM // 2))
        return own, ReferenceAttention(batch, 16, torch.zeros(cached.shape[2] // 2))

    (own, twin), sums = plans(batch), torch.zeros(2, 6, 40)
    torch.testing.assert_close(own.attend(queries, pages), twin.attend(queries, wide)[..., :RANK])
    own.add_key_weights(queries, pages, sums[0])
    twin.add_key_weights(queries, wide, sums[1])
    torch.testing.assert_close(sums[0], sums[1])
    own, twin = plans(batch[:1])
    torch.testing.assert_close(own.peaks(queries[:5], pages), twin.peaks(queries[:5], wide))
