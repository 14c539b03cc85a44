"""Simulated requests, retried by the gateway's real rules."""

import asyncio
from collections.abc import Callable, Mapping, Sequence
from contextlib import suppress

from shoal.loadtest.fault_sim.control import Control
from shoal.loadtest.fault_sim.model import BLOCK_SIZE, CONTEXT, TENANTS, Prompt
from shoal.loadtest.fault_sim.workers import Decode, Work, Worker
from shoal.loadtest.fault_sim.world import Call, Process, World, calling, require
from shoal.services.infra.errors import LostError, ShoalError
from shoal.services.kv_cache import keys
from shoal.services.scheduler.core.attempts import Attempts
from shoal.services.scheduler.core.messages import Placement, PlacementRequest

_DEADLINE_S = 300
_MOST_ATTEMPTS = 13
_MOST_POISONINGS = 4


class Gateway(Process):
    def __init__(
        self, world: World, locate: Callable[[], Control], workers: Mapping[str, Worker]
    ) -> None:
        super().__init__(world, "gateway")
        self.outcomes: dict[int, str] = {}
        self._locate = locate
        self._workers = workers
        self._made = 0
        self._openings: list[Sequence[int]] = [
            [world.random.randrange(1000)] * world.random.randint(100, 600) for _ in range(2)
        ]

    def new_prompt(self) -> Prompt:
        """Often it goes on from an earlier prompt, or from an earlier answer."""
        rng = self.world.random
        self._made += 1
        tokens = [*rng.choice(self._openings)[:800], *[self._made] * rng.choice([0, 1, 40, 200])]
        tenant, salt = rng.choice(list(TENANTS.values())), rng.choice(["", "", "", "other"])
        root = keys.root_digest({"tenant": tenant.name, "salt": salt})
        max_tokens, poison = rng.choice([1, 100, 500]), self.world.chance(0.01)
        return Prompt(self._made, tokens, tenant, salt, root, max_tokens, poison)

    async def ask(self, prompt: Prompt) -> None:
        rng, allowed = self.world.random, prompt.tenant.tier.recipes
        recipes = rng.choice([allowed, allowed[-1:], allowed[-1:]])
        digests = keys.reusable_chain(prompt.root, prompt.tokens, BLOCK_SIZE)
        landmarks = keys.landmarks(digests, BLOCK_SIZE)
        demand = PlacementRequest(prompt.tenant.name, len(prompt.tokens), 0, recipes, landmarks, 0)
        attempts = Attempts(demand, prompt.max_tokens, deterministic=rng.random() < 0.2)
        leaves = self.world.chance(0.2)
        try:
            async with asyncio.timeout(rng.uniform(0, 5) if leaves else _DEADLINE_S):
                await self._relay(prompt, attempts, recipes)
            outcome = "answered"
            self._openings.append([*prompt.tokens, *attempts.answer])
        except TimeoutError:
            outcome = "cancelled" if leaves else "late"
        except ShoalError as error:
            outcome = type(error).__name__
        self.world.note(f"request {prompt.number} ends: {outcome}")
        self.outcomes[prompt.number] = outcome
        require(outcome != "late", "no request is left waiting until its deadline")
        places = [token % CONTEXT for token in attempts.answer]
        require(places == list(range(len(places))), "no token is lost or repeated")
        require(outcome != "answered" or len(places) == prompt.max_tokens, "an answer is whole")
        caches = {token // CONTEXT for token in attempts.answer} - {0}
        require(len(caches) <= 1, "a resumed answer has the same cache, or an exact one")
        kills = sum(f"request {prompt.number} poisons" in line for line in self.world.log)
        require(kills <= _MOST_POISONINGS, "a request kills a bounded number of workers")

    async def _relay(self, prompt: Prompt, attempts: Attempts, allowed: Sequence[str]) -> None:
        while len(attempts.answer) < prompt.max_tokens:
            require(attempts.retries < _MOST_ATTEMPTS, "attempts are bounded")
            control, failed = self._locate(), None
            with suppress(LostError), calling(self, control, control.place) as booking:
                booking.up.send(attempts.demand(_DEADLINE_S))
                placement: Placement = await booking.down.receive()
                self.world.note(f"request {prompt.number}: {placement}")
                require(
                    placement.recipe in ("exact", *allowed), "no recipe is lossier than allowed"
                )
                failed = await self._attempt(prompt, attempts, placement, booking)
            if failed == "":
                self.world.note(f"request {prompt.number} is preempted")
                attempts.preempted()
            elif len(attempts.answer) < prompt.max_tokens:
                await asyncio.sleep(1 if failed is None else attempts.failed(failed, "it failed"))

    async def _attempt(
        self, prompt: Prompt, attempts: Attempts, placement: Placement, booking: Call
    ) -> str | None:
        """The worker that failed, or "" for a preemption."""
        decode = self._workers[placement.decode]
        assert isinstance(decode, Decode)
        answer, reserved = list(attempts.answer), attempts.answer_tokens
        try:
            with calling(self, decode, decode.generate) as call:
                call.up.send(Work(prompt, placement, answer, reserved, attempts.deep_tokens))
                while len(attempts.answer) < prompt.max_tokens:
                    if isinstance(message := await call.down.receive(), str):
                        return message
                    tokens, recipe, deep = message
                    for token in tokens:
                        attempts.heard(token, recipe, deep)
                    booking.up.send(len(tokens), may_repeat=True)
        except LostError:
            return decode.name
        return None
