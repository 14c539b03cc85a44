"""Moves pages over NIXL: by shared memory on one host, and by RDMA or TCP between hosts.

A pool on a GPU is registered where it lies, so its pages need not pass through the host.
"""

import asyncio
import ipaddress
import logging
import os
import time
import uuid
from collections.abc import Callable, Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager, suppress
from typing import Any, TypeVar

import numpy as np
import torch
from torch import Tensor

from shoal.proto import worker_pb2 as pb
from shoal.services.infra.errors import UnavailableError, first_line
from shoal.services.infra.waiting import wait_at_most

T = TypeVar("T")

_BUSY_POLL_S = 0.001
_IDLE_POLL_S = 0.25
_STUCK_AFTER_S = 10  # a transfer open for longer is taken as stuck, and polled at the idle rate


class NixlAgent:
    """Registers one pool with NIXL. That is not thread-safe, so one thread makes every call.

    NIXL's own progress thread would spin a core while idle, and its listener would accept anyone on
    any interface. Both stay off: we poll, and swap metadata over our own RPC.
    """

    def __init__(self, pool: Tensor, host: str) -> None:
        if ipaddress.ip_address(host).is_loopback:
            os.environ.setdefault("UCX_NET_DEVICES", "lo")
        if pool.is_cuda:
            os.environ.setdefault("UCX_CUDA_IPC_ENABLE_GET_ZCOPY", "on")  # reads between GPUs
            os.environ.setdefault("UCX_RCACHE_MAX_UNRELEASED", "1024")
        os.environ.setdefault("NIXL_LOG_LEVEL", "ERROR")
        self._pool = pool
        self._thread = ThreadPoolExecutor(1, "nixl")
        self._being_read = 0
        self._wake = asyncio.Event()
        with _translated():
            self.description = self._thread.submit(self._register).result()

    def _register(self) -> pb.NixlPool:
        import nixl

        if self._pool.is_cuda:  # UCX uses the CUDA context of the thread that calls it
            torch.cuda.set_device(self._pool.device)
            torch.cuda.synchronize()
        logging.getLogger("nixl").setLevel(logging.ERROR)
        config = nixl.nixl_agent_config(enable_prog_thread=False, enable_listen_thread=False)
        self._agent: Any = nixl.nixl_agent(uuid.uuid4().hex, config)
        self._agent.register_memory(self._pool)
        description = pb.NixlPool(
            agent=self._agent.get_agent_metadata(),
            base=self._pool.data_ptr(),
            memory="VRAM" if self._pool.is_cuda else "DRAM",
            device=self._pool.device.index or 0,
        )
        self._local_pages = self._prepare("NIXL_INIT_AGENT", description, len(self._pool))
        return description

    def _prepare(self, agent: str, pool: pb.NixlPool, pages: int) -> Any:
        page_bytes = self._pool.shape[1]
        descriptors = np.full((pages, 3), [pool.base, page_bytes, pool.device], dtype=np.uint64)
        descriptors[:, 0] += np.arange(pages, dtype=np.uint64) * np.uint64(page_bytes)
        return self._agent.prep_xfer_dlist(agent, descriptors, pool.memory)

    async def connect(self, remote: pb.PoolDescription) -> "NixlReader":
        name = await self._call(self._agent.add_remote_agent, remote.nixl.agent)
        source = await self._call(self._prepare, name, remote.nixl, remote.pages)
        return NixlReader(self, name, source)

    async def disconnect(self, name: str, source: Any) -> None:
        with suppress(UnavailableError):
            await self._call(source.release)
        with suppress(UnavailableError):  # NIXL drops a dead peer by itself
            await self._call(self._agent.remove_remote_agent, name)

    async def read(self, source: Any, remote: Sequence[int], local: Sequence[int]) -> None:
        """Reads pages, and waits without limit, since a transfer cannot be cancelled."""
        started_s = time.monotonic()
        handle, state = await self._call(self._begin, source, remote, local)
        while state == "PROC":
            stuck = time.monotonic() - started_s > _STUCK_AFTER_S
            await asyncio.sleep(_IDLE_POLL_S if stuck else _BUSY_POLL_S)
            state = await self._call(_advance, self._agent.check_xfer_state, handle)
        if state != "DONE":
            raise UnavailableError("NIXL could not read the prefill worker's pages")

    def _begin(self, source: Any, remote: Sequence[int], local: Sequence[int]) -> tuple[Any, str]:
        """Starts a transfer. On one host that is the whole read, with one wake-up of the thread."""
        to_ids, from_ids = (np.fromiter(ids, np.int32, len(ids)) for ids in (local, remote))
        handle = self._agent.make_prepped_xfer("READ", self._local_pages, to_ids, source, from_ids)
        return handle, _advance(self._agent.transfer, handle)

    @contextmanager
    def being_read(self) -> Iterator[None]:
        self._being_read += 1
        self._wake.set()
        try:
            yield
        finally:
            self._being_read -= 1

    async def answer_reads(self) -> None:
        """Polls for ever, since over TCP a read advances only while its source polls too.

        The idle polls let a read finish whose request was cancelled, so that the reader can use its
        pages again.
        """
        while True:
            self._wake.clear()
            with suppress(UnavailableError):  # a lost peer is that peer's concern
                await self._call(self._agent.get_new_notifs)
            await wait_at_most(self._wake, _BUSY_POLL_S if self._being_read else _IDLE_POLL_S)

    async def _call(self, function: Callable[..., T], *arguments: Any) -> T:
        with _translated():
            return await asyncio.wrap_future(self._thread.submit(function, *arguments))


class NixlReader:
    """A `PageReader` for one peer of a NIXL agent."""

    name = "nixl"

    def __init__(self, agent: NixlAgent, peer: str, source: Any) -> None:
        self._agent = agent
        self._peer = peer
        self._source = source

    async def read(self, remote: Sequence[int], local: Sequence[int]) -> None:
        await self._agent.read(self._source, remote, local)

    async def close(self) -> None:
        await self._agent.disconnect(self._peer, self._source)


def _advance(step: Callable[[Any], str], handle: Any) -> str:
    """Takes a step of a transfer and returns its state. It releases one that has ended."""
    state = "ERR"
    try:
        state = step(handle)
        return state
    finally:
        if state != "PROC":
            with suppress(UnavailableError), _translated():
                handle.release()


@contextmanager
def _translated() -> Iterator[None]:
    try:
        yield
    except Exception as error:  # NIXL's errors share no base class
        raise UnavailableError(f"NIXL failed: {first_line(error)}") from error
