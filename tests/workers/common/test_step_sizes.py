"""The batch and the chunk that a worker chooses for its GPU."""

from dataclasses import replace

import pytest
import torch

from shoal.loadtest.bench.gpu.models import LLAMA_8B
from shoal.services.config.hardware import Node
from shoal.services.config.plan import plan_service
from shoal.services.config.settings import Settings
from shoal.services.engine.decoder import Decoder
from shoal.services.infra.errors import ShoalError
from shoal.services.workers.common.setup import GPU_USE
from shoal.services.workers.decode import server
from support.faults import gate_before
from support.methods import profile_of
from support.services import LocalService, tokens_of, wait_until


@pytest.mark.parametrize(
    ("gib", "given", "sizes"),
    [
        (79, {}, (256, 4096, 8192)),
        (44, {}, (256, 4096, 8192)),
        (22, {}, (32, 4096, 4096)),
        (22, {"cache_dtype": "fp8"}, (64, 4096, 4096)),
        (79, {"cache_gib": 8}, (128, 4096, 8192)),
        (8, {}, (16, 1024, 1024)),
        (22, {"max_batch": 300, "chunk_tokens": 100}, (300, 100, 100)),
    ],
)
def test_sizes_follow_from_the_memory_unless_they_are_set(tiny, gib, given, sizes):
    settings = Settings(model=tiny.name, recipe="exact", **given)
    setup = plan_service(settings, tiny, profile_of(tiny.spec, {}), [Node(8, 2)]).worker
    setup, usable = replace(setup, spec=LLAMA_8B), int(gib * 2**30 * GPU_USE)
    decode, prefill = setup.within(usable, "decode"), setup.within(usable, "prefill")
    assert (decode.max_batch, decode.chunk_tokens, prefill.chunk_tokens) == sizes


def test_a_worker_tells_the_scheduler_its_batch_and_explains_a_full_gpu(tiny, monkeypatch):
    def run_out(*_):
        raise torch.OutOfMemoryError("CUDA out of memory. Tried to allocate 2.00 GiB. And so on")

    with LocalService(tiny, prefill=0) as service:
        service.stop("decode")
        service.add("decode", max_batch=1)
        service.wait_for_workers(0, 1)
        stepping = gate_before(monkeypatch, Decoder, "forward")
        stepping.shut()
        streams = [service.stream(token_ids=[5], max_tokens=1) for _ in range(2)]
        wait_until(lambda: service.status()["scheduler"]["waiting_for"].get("decode"))
        stepping.open()
        assert all(map(tokens_of, streams))
        monkeypatch.setattr(server, "load_leader", run_out)
        with pytest.raises(ShoalError, match=r"^too little memory: the GPU ran out; .*--max-batch"):
            service.add("decode")
