"""Simulated workers, on the real pool and handoff state. Only the arithmetic is missing."""

import asyncio
from collections.abc import AsyncIterator, Iterator, Mapping, Sequence
from contextlib import asynccontextmanager, contextmanager
from dataclasses import dataclass
from itertools import takewhile

from shoal.loadtest.fault_sim.model import (
    BLOCK_SIZE,
    CHUNK_TOKENS,
    CONTEXT,
    LAYERS,
    RECIPES,
    SPEED,
    Label,
    Prompt,
)
from shoal.loadtest.fault_sim.world import TIMEOUT_S, Call, Process, World, calling, require
from shoal.services.infra.errors import LostError, PreemptedError
from shoal.services.kv_cache.allocation import Allocation, AllocationRequest
from shoal.services.kv_cache.block_manager import BlockManager
from shoal.services.kv_cache.blocks import blocks_for
from shoal.services.kv_cache.catalog import KeyCatalog
from shoal.services.kv_cache.handoff_state import PRIVATE, HandoffState, need_for
from shoal.services.kv_cache.keys import chain, reusable_chain
from shoal.services.scheduler.core.attempts import GROWTH_TOKENS
from shoal.services.scheduler.core.messages import Placement, Role, WorkerLoad
from shoal.services.workers.common.pool import BlockPool, pinned_until_done

_STRIDE_TOKENS = 128  # of an answer, made in one event
_STRIDE_S = 1.5


@dataclass(frozen=True)
class Work:
    prompt: Prompt
    placement: Placement
    answer: Sequence[int]
    answer_tokens: int
    deep_tokens: int | None


class Worker(Process):
    def __init__(self, world: World, name: str, role: Role, blocks: int) -> None:
        super().__init__(world, name)
        self.role = role
        self.catalog = KeyCatalog()
        self.pool = BlockPool(BlockManager(blocks, 1, self.catalog.notice))
        self.memory: list[Label] = [(None, None)] * blocks
        self.allocations: list[Allocation] = []
        self.shares: list[WorkerLoad] = []
        self.changed = asyncio.Event()

    @contextmanager
    def serving(self, share: WorkerLoad | None) -> Iterator[None]:
        assert share is not None
        self.shares.append(share)
        try:
            yield
        finally:
            self.shares.remove(share)
            self.changed.set()

    @asynccontextmanager
    async def allocate(self, need: AllocationRequest) -> AsyncIterator[Allocation]:
        async with self.pool.allocate(need) as allocation:
            self.allocations.append(allocation)
            yield allocation

    async def compute(self, prompt: Prompt, start: int, end: int) -> None:
        if prompt.poison and end == len(prompt.tokens):
            self.world.note(f"request {prompt.number} poisons {self.name}")
            self.kill()
        await self.sleep(LAYERS * SPEED.span_s(start, end))


class Prefill(Worker):
    def __init__(self, world: World, name: str) -> None:
        super().__init__(world, name, "prefill", CONTEXT // BLOCK_SIZE)
        self.store = BlockManager(world.random.choice([0, 8, 40]), 1, self.catalog.notice)
        self._stored: dict[int, Label] = {}

    async def handoff(self, call: Call) -> None:
        work: Work = await call.up.receive()
        prompt, name = work.prompt, work.placement.recipe
        recipe, length = RECIPES[name], len(prompt.tokens)
        digests = reusable_chain(prompt.root, prompt.tokens, BLOCK_SIZE)
        with self.serving(work.placement.prefill_share):
            async with self.allocate(
                AllocationRequest(blocks_for(length, BLOCK_SIZE))
            ) as allocation:
                keys = [(recipe.form, digest) for digest in digests]
                hits = [self.store.entries[k] for k in takewhile(self.store.entries.get, keys)]
                deepened = self.world.random.randint(0, len(hits)) * BLOCK_SIZE
                deep = 0 if name == "exact" else work.deep_tokens
                deep = deepened if deep is None else deep
                labels = prompt.labels(name, deep)
                for index, entry in enumerate(hits):
                    labels[index] = self._stored[entry.slots[0]][0], labels[index][1]
                for start in range(0, length, CHUNK_TOKENS):
                    end = min(start + CHUNK_TOKENS, length)
                    await self.compute(prompt, min(max(start, len(hits) * BLOCK_SIZE), end), end)
                    extents = []
                    for index in range(start // BLOCK_SIZE, blocks_for(end, BLOCK_SIZE)):
                        self.memory[allocation.blocks[index]] = labels[index]
                        form = recipe.deep_form if index * BLOCK_SIZE < deep else recipe.form
                        extents.append((index, allocation.blocks[index], form, 0))
                    await self._lend(call, (extents, None))
                for key, label in zip(keys, labels, strict=False):
                    self._keep(key, label, prompt)
                again = prompt.rewritten(name, deep)
                for index in again:
                    self.memory[allocation.blocks[index]] = labels[index][0], prompt.number
                await self._lend(
                    call, ([(i, allocation.blocks[i], PRIVATE, 1) for i in again], deep)
                )
        call.down.send("confirmed")

    async def _lend(self, call: Call, announcement: object) -> None:
        call.down.send(announcement)
        try:
            async with asyncio.timeout(TIMEOUT_S):
                await call.up.receive()
        except TimeoutError as error:
            call.break_after(0)
            raise LostError("the lease ran out") from error

    def _keep(self, key: tuple[str, bytes], label: Label, prompt: Prompt) -> None:
        store = self.store
        if key not in store.entries and store.make_allowance(prompt.owner, 1) and store.available:
            slots, _ = store.take(1)
            self._stored[slots[0]] = label
            store.put(key, slots, prompt.owner)
            store.unpin([key])


class Decode(Worker):
    def __init__(self, world: World, name: str, prefills: Mapping[str, Worker]) -> None:
        super().__init__(world, name, "decode", world.random.choice([1, 2]) * CONTEXT // BLOCK_SIZE)
        self._prefills = prefills
        self._growing: dict[Allocation, asyncio.Event] = {}  # in order of age; set when preempted

    async def generate(self, call: Call) -> None:
        work: Work = await call.up.receive()
        prompt, placement = work.prompt, work.placement
        name, length = placement.recipe, len(prompt.tokens)
        digests = reusable_chain(prompt.root, prompt.tokens, BLOCK_SIZE)
        blocks = blocks_for(length + work.answer_tokens, BLOCK_SIZE)
        with self.serving(placement.decode_share):
            async with self.allocate(need_for(blocks, RECIPES[name], digests)) as allocation:
                try:
                    if placement.prefill is None:
                        await self.compute(prompt, allocation.hits * BLOCK_SIZE, length)
                        self._write(allocation, prompt.labels(name, 0), allocation.hits)
                        await self._answer(call, work, allocation, 0)
                    else:
                        handoff = HandoffState(allocation, digests)
                        deep = await self._pull(self._prefills[placement.prefill], work, handoff)
                        handoff.confirmed(prompt.owner)
                        self.pool.notify()
                        await self._answer(call, work, allocation, deep)
                except LostError:
                    call.down.send(placement.prefill)
                except PreemptedError:
                    call.down.send("")
                finally:
                    self._growing.pop(allocation, None)

    async def _pull(self, source: Worker, work: Work, handoff: HandoffState) -> int:
        assert isinstance(source, Prefill)
        with calling(self, source, source.handoff) as call:
            call.up.send(work)
            deep: int | None = None
            while deep is None:
                extents, deep = await call.down.receive()
                moves = [
                    (block, handoff.allocation.blocks[index], first)
                    for index, block, form, first_layer in extents
                    if (first := handoff.announced(index, form, first_layer)) is not None
                ]
                await pinned_until_done(handoff.allocation, self.spawn(self._read(source, moves)))
                call.up.send("read")
            await call.down.receive()
        return deep

    async def _read(self, source: Worker, moves: Sequence[tuple[int, int, int]]) -> None:
        """Like NIXL's, it cannot be cancelled, and it writes whenever a frozen source wakes."""
        await asyncio.sleep(TIMEOUT_S + 2 if self.world.chance(0.02) else self.world.delay_s())
        await source.running.wait()
        if not source.alive:
            raise LostError("the source died")
        for theirs, ours, first_layer in moves:
            lower, upper = source.memory[theirs]
            self.memory[ours] = self.memory[ours][0] if first_layer else lower, upper

    async def _answer(self, call: Call, work: Work, allocation: Allocation, deep: int) -> None:
        prompt, name, answer = work.prompt, work.placement.recipe, list(work.answer)
        whole = len(prompt.tokens) // BLOCK_SIZE
        expected = prompt.final_labels(name, deep)[:whole]
        preempted = asyncio.Event()
        if work.answer_tokens < prompt.max_tokens:
            self._growing[allocation] = preempted
        while len(answer) < prompt.max_tokens:
            room = len(allocation.blocks) * BLOCK_SIZE - len(prompt.tokens)
            if len(answer) == room:
                length = len(prompt.tokens) + min(room + GROWTH_TOKENS, prompt.max_tokens)
                more = blocks_for(length, BLOCK_SIZE) - len(allocation.blocks)
                await self.pool.grow(allocation, more, lambda: self._preempt(allocation))
                continue
            await self.sleep(_STRIDE_S)
            if preempted.is_set():
                raise PreemptedError
            found = [self.memory[block] for block in allocation.blocks[: len(expected)]]
            require(found == expected, "an answer comes only from its own prompt's cache")
            end = min(len(answer) + _STRIDE_TOKENS, room, prompt.max_tokens)
            tokens = [prompt.token(position, name, deep) for position in range(len(answer), end)]
            answer += tokens
            written = prompt.labels(name, deep, answer)[: (len(prompt.tokens) + end) // BLOCK_SIZE]
            self._write(allocation, written, len(expected))
            expected += written[len(expected) :]
            if name == "exact":
                digests = chain(prompt.root, [*prompt.tokens, *answer], BLOCK_SIZE)
                for index, digest in enumerate(digests):
                    allocation.publish(index, (RECIPES[name].form, digest), prompt.owner)
            call.down.send((tokens, name, deep))

    def _preempt(self, growing: Allocation) -> Allocation:
        victim = next(reversed(self._growing), growing)
        if victim is growing or growing not in self._growing:
            raise PreemptedError
        self._growing.pop(victim).set()
        return victim

    def _write(self, allocation: Allocation, labels: Sequence[Label], start: int) -> None:
        for index in range(start, len(labels)):
            self.memory[allocation.blocks[index]] = labels[index]
