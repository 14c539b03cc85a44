"""A simulated gateway and its clients. Requests are retried by the real gateway's rules."""

import asyncio
from collections import Counter
from collections.abc import Callable, Mapping, Sequence
from dataclasses import replace

from shoal.loadtest.fault_sim.decode import DecodeProcess, FailureNotice, TokenBatch
from shoal.loadtest.fault_sim.model import BLOCK_SIZE, TENANTS, LabelledRequest
from shoal.loadtest.fault_sim.scheduler import SchedulerProcess
from shoal.loadtest.fault_sim.worker import AttemptMessage, WorkerProcess
from shoal.loadtest.fault_sim.world import SimulatedProcess, SimulatedRpc, World, calling, require
from shoal.services.infra.errors import InvalidRequestError, LostError, ShoalError
from shoal.services.kv_cache import keys
from shoal.services.scheduler.core.attempts import Attempts
from shoal.services.scheduler.core.messages import Placement, PlacementRequest

_DEADLINE_S = 600
# These limits are written out again, so that a change to the real ones is noticed.
_MOST_ATTEMPTS = 13
_MOST_POISONINGS = 4


class GatewayProcess(SimulatedProcess):
    """Makes up requests, relays them, and checks what their clients get."""

    def __init__(
        self,
        world: World,
        find_scheduler: Callable[[], SchedulerProcess],
        workers: Mapping[str, WorkerProcess],
    ) -> None:
        super().__init__(world, "gateway")
        self.outcomes = Counter[str]()
        self._find_scheduler = find_scheduler
        self._workers = workers
        self._requests = 0
        # Each run has its own mix. One tenant shares more blocks, and long answers are preempted.
        every_scope = [(tenant, salt) for tenant in TENANTS for salt in ("", "", "other")]
        self._scopes = world.random.choice([[("gold", "")], every_scope])
        self._answer_lengths = [30, 600, 600] if world.random.random() < 0.2 else [1, 30, 30, 60]
        self._prefixes: list[Sequence[int]] = [
            [world.random.randrange(1000)] * world.random.randint(100, 600) for _ in range(2)
        ]

    async def serve_new_request(self) -> str:
        """Makes up a request and sees it to its end. Returns how it ended."""
        rng, request = self.world.random, self._new_request()
        allowed = request.tenant.tier.recipes
        recipes = rng.choice([allowed, allowed[-1:], allowed[-1:]])
        digests = keys.reusable_chain(request.root_digest, request.prompt, BLOCK_SIZE)
        landmarks = keys.landmarks(digests, BLOCK_SIZE)
        first = PlacementRequest(request.tenant.name, len(request.prompt), 0, recipes, landmarks, 0)
        first = replace(first, fingerprint=request.number.to_bytes())
        attempts = Attempts(first, request.max_tokens, deterministic=rng.random() < 0.2)
        client_leaves = self.world.chance(0.2)
        batches: list[TokenBatch] = []
        try:
            async with asyncio.timeout(rng.uniform(0, 5) if client_leaves else _DEADLINE_S):
                await self._relay(request, attempts, recipes, batches)
            outcome = "answered"
            self._prefixes.append([*request.prompt, *attempts.answer])
        except TimeoutError:
            outcome = "cancelled" if client_leaves else "late"
        except ShoalError as error:
            outcome = type(error).__name__
        self.world.note(f"request {request.number} ends: {outcome}")
        self.outcomes[outcome] += 1
        self._check(request, outcome, batches)
        return outcome

    def _new_request(self) -> LabelledRequest:
        """Returns a request whose prompt goes on from an earlier prompt or answer."""
        rng = self.world.random
        self._requests += 1
        suffix = [self._requests] * rng.choice([0, 1, 40, 200])
        tenant, salt = rng.choice(self._scopes)
        return LabelledRequest(
            self._requests,
            prompt=[*rng.choice(self._prefixes)[:800], *suffix],
            tenant=TENANTS[tenant],
            salt=salt,
            max_tokens=rng.choice(self._answer_lengths),
            is_poison=self.world.chance(0.01),
        )

    def _check(self, request: LabelledRequest, outcome: str, batches: Sequence[TokenBatch]) -> None:
        require(outcome != "late", "no request is left waiting until its deadline")
        answer = [token for batch in batches for token in batch.tokens]
        require(answer == request.answer[: len(answer)], "no token is lost or repeated")
        require(outcome != "answered" or answer == request.answer, "an answer is whole")
        depths = {batch.deep_tokens for batch in batches if batch.recipe != "exact"}
        require(len(depths) <= 1, "a resumed answer has the same cache, or an exact one")
        kills = sum(f"request {request.number} poisons" in line for line in self.world.log)
        require(kills <= _MOST_POISONINGS, "a request kills a bounded number of workers")
        # A kill or a freeze at the wrong moment looks like a crash that the request caused.
        counts = self.world.counts
        if counts["deaths"] == counts["poisonings"] and not counts["freezes"]:
            is_refused = outcome == InvalidRequestError.__name__
            require(request.is_poison or not is_refused, "only a deadly request is refused as one")

    async def _relay(
        self,
        request: LabelledRequest,
        attempts: Attempts,
        allowed: Sequence[str],
        batches: list[TokenBatch],
    ) -> None:
        """Makes attempts until one has ended the answer, and appends their tokens to `batches`."""
        while True:
            require(attempts.retries < _MOST_ATTEMPTS, "attempts are bounded")
            scheduler = self._find_scheduler()
            try:
                with calling(self, scheduler, scheduler.place) as reservation:
                    reservation.up.send(attempts.placement_request(_DEADLINE_S))
                    placement: Placement = await reservation.down.receive()
                    self.world.note(f"request {request.number}: {placement}")
                    if placement.note:
                        attempts.recipe_replaced(placement.recipe)
                    is_allowed = placement.recipe in ("exact", *allowed)
                    require(is_allowed, "no recipe is lossier than allowed")
                    failure = await self._attempt(
                        request, attempts, placement, reservation, batches
                    )
            except LostError:  # the scheduler was lost, which does not count against the request
                await asyncio.sleep(1)
                continue
            if failure is None:
                return
            if failure.failed_worker:
                await asyncio.sleep(attempts.failed(failure.failed_worker, "it failed"))
            else:
                self.world.record("preemptions", f"request {request.number} is preempted")
                attempts.preempted()

    async def _attempt(
        self,
        request: LabelledRequest,
        attempts: Attempts,
        placement: Placement,
        reservation: SimulatedRpc,
        batches: list[TokenBatch],
    ) -> FailureNotice | None:
        """Runs one attempt on its decode worker. Returns why another is needed, if it is."""
        worker = self._workers[placement.decode]
        assert isinstance(worker, DecodeProcess)
        message = AttemptMessage(
            request,
            placement,
            list(attempts.answer),
            attempts.answer_tokens,
            attempts.deep_tokens,
            attempts.was_preempted,
        )
        try:
            with calling(self, worker, worker.generate) as rpc:
                rpc.up.send(message)
                while True:
                    reply: TokenBatch | FailureNotice = await rpc.down.receive()
                    if isinstance(reply, FailureNotice):
                        return reply
                    batches.append(reply)
                    for token in reply.tokens:
                        attempts.heard(token, reply.recipe, reply.deep_tokens)
                    reservation.up.send(len(reply.tokens), may_repeat=True)
                    if reply.is_last:
                        return None
        except LostError:
            return FailureNotice(worker.name)
