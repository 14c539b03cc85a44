"""Fits fill maps, on the user's text or on text that the model writes."""

from collections.abc import Collection, Iterator, Sequence

import torch

from shoal.services.calibration import ridge
from shoal.services.engine.decoder import Decoder
from shoal.services.engine.tokenizer import Tokenizer
from shoal.services.engine.weights.loader import ModelLoader
from shoal.services.infra.stages import Stage
from shoal.services.recipes.fill import FillMap, MapKey

_HOLD_OUT_EVERY = 8


def fit_maps(
    loader: ModelLoader,
    decoder: Decoder,
    tokenizer: Tokenizer,
    documents: Sequence[str],
    wanted: Collection[MapKey],
    threads: int,
    stage: Stage,
) -> dict[MapKey, FillMap]:
    """Fits each wanted map, choosing its ridge penalty on held-out documents."""
    held_out = documents[::_HOLD_OUT_EVERY]
    training = [document for index, document in enumerate(documents) if index % _HOLD_OUT_EVERY]
    with stage("Fitting fill maps", len(documents) + len(wanted)) as advance:

        def tokenised(texts: Sequence[str]) -> Iterator[list[int]]:
            for index, text in enumerate(texts):
                yield tokenizer.encode(text) if index % 2 else tokenizer.encode_request(text)
                advance(1)

        torch.set_num_threads(threads)  # for the regression
        train_moments = ridge.collect(decoder, tokenised(training), wanted)
        held_out_moments = ridge.collect(decoder, tokenised(held_out), wanted)
        maps = {}
        for key in sorted(wanted):
            maps[key] = ridge.fit(loader, key, train_moments.pop(key), held_out_moments.pop(key))
            advance(1)
        loader.device.kernels.use_threads(threads, 0)
    return maps
