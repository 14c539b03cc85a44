"""Computes a batch's log-probabilities on the device, and downloads the few that are wanted."""

from dataclasses import dataclass

from torch import Tensor

from shoal.kernels.upload import download


@dataclass(frozen=True)
class RowLogprobs:
    """The log-probability and rank of one row's token, and the likeliest tokens with theirs."""

    token: int
    logprob: float
    rank: int
    top_tokens: list[int]
    top_logprobs: list[float]


class BatchLogprobs:
    """Queues the work for some rows of logits, without a host sync."""

    def __init__(self, logits: Tensor, tokens: Tensor, top: int) -> None:
        logprobs = logits.float().log_softmax(1)
        chosen, best = logprobs.gather(1, tokens[:, None]), logprobs.topk(top)
        parts = tokens, chosen[:, 0], 1 + (logprobs > chosen).sum(1), best.indices, best.values
        self._parts = [download(part) for part in parts]

    def read(self) -> list[RowLogprobs]:
        """Returns each row's numbers, once a `Fence` made after this object has passed."""
        columns = [part.tolist() for part in self._parts]
        return [RowLogprobs(*row) for row in zip(*columns, strict=True)]
