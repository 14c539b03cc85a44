"""Chooses the largest batch and chunk that suit a GPU's memory, where the user has set neither."""

from shoal.services.engine.spec import ModelSpec
from shoal.services.scheduler.core.chunking import CHUNK_TOKENS, MAX_BATCH
from shoal.services.scheduler.core.messages import Role

_FEWEST_REQUESTS, _FEWEST_TOKENS = 16, 1024
_SHORT_REQUEST_TOKENS = 512  # a batch has room for as many as the cache would hold of these
# A decode worker's streams wait for each of its chunks, so those are shorter.
_MOST_TOKENS: dict[Role, int] = {
    "prefill": 2 * CHUNK_TOKENS["cuda"],
    "decode": CHUNK_TOKENS["cuda"],
}
_CHUNK_SHARE = 1 / 4  # of the spare memory; the rest is for graphs, logits and transfers


def batch_for(cache_bytes: int, token_bytes: int, state_bytes: int) -> int:
    """Returns a decode batch for so much memory beside the weights. A request has two states."""
    requests = cache_bytes // (_SHORT_REQUEST_TOKENS * token_bytes + 2 * state_bytes)
    return _power_of_2(requests, _FEWEST_REQUESTS, MAX_BATCH["cuda"])


def chunk_for(spare_bytes: int, spec: ModelSpec, number_bytes: int, role: Role) -> int:
    """Returns the tokens in a chunk whose activations fit the memory that the cache leaves."""
    mlp = 3 * spec.intermediate
    if experts := spec.experts:
        mlp = max(mlp, 3 * experts.chosen * (experts.intermediate + spec.hidden))
    row_bytes = number_bytes * (
        6 * spec.hidden + max(mlp, spec.token_width)
    )  # the MLP, or the fill
    return _power_of_2(
        int(_CHUNK_SHARE * spare_bytes) // row_bytes, _FEWEST_TOKENS, _MOST_TOKENS[role]
    )


def _power_of_2(fitting: int, least: int, most: int) -> int:
    return min(1 << (max(fitting, least).bit_length() - 1), most)
