"""The scheduler's core with a few workers, driven by hand."""

from dataclasses import replace

from shoal.services.kv_cache import keys
from shoal.services.recipes.recipe import EXACT, Recipe
from shoal.services.scheduler.core.costs import PrefillSpeed
from shoal.services.scheduler.core.messages import (
    Heartbeat,
    PlacementRequest,
    SchedulerPolicy,
    WorkerInfo,
)
from shoal.services.scheduler.core.scheduler import Scheduler
from shoal.services.scheduler.core.tenants import Tenant, Tier

RECIPES = {"exact": EXACT, "balanced": Recipe(6), "fast": Recipe(2)}
SPEEDS = {"full": PrefillSpeed(row_s=1e-4, pair_s=0)}  # 1 ms for a token, in all ten layers
TIER = Tier(tuple(RECIPES), "exact")
TIERS = {
    "a": TIER,
    "b": TIER,
    "gold": replace(TIER, priority=1),
    "timed": replace(TIER, ttft_target_s=10),
    "metered": replace(TIER, prompt_tokens_per_minute=6000),
    "terse": replace(TIER, output_tokens_per_minute=100),
}
POLICY = SchedulerPolicy(
    traits={"block_size": "16"},
    recipes=RECIPES,
    tenants={name: Tenant(name, tier) for name, tier in TIERS.items()},
    layers=10,
    chunk_tokens=512,
    short_prompt_tokens=256,
    max_batch=64,
    max_requests=1000,
    has_prefill_pool=True,
    heartbeat_timeout_s=10,
    recovery_s=60,
)


class Cluster:
    def __init__(self, prefills=("p1",), decodes=("d1",), capacity=10**6, **changes):
        self.now_s = 100.0
        self.core = Scheduler(replace(POLICY, **changes), "now", 0)
        self.decided = {}
        self._capacity = capacity
        self._links = dict.fromkeys(prefills, 257)
        for name in (*prefills, *decodes):
            self.join(name)

    def join(self, name, recipes=RECIPES):
        role = "prefill" if name.startswith("p") else "decode"
        member = WorkerInfo(name, role, POLICY.traits, frozenset(recipes), self._capacity)
        self.core.join(member, self.now_s)
        self.beat(name)

    def beat(self, name, **fields):
        self.core.fleet.hear(name, Heartbeat(SPEEDS, **{"links": self._links} | fields), self.now_s)
        self.decide()

    def submit(self, tokens, tenant="a", recipes=("exact",), overlap=None, text=None, **fields):
        """Prompts with the same `text` are the same. All have the same `opening` tokens."""
        ids = ([0] * fields.pop("opening", 0) + [text] * tokens)[:tokens]
        digests = [] if text is None else keys.chain(b"", ids, 16)[:-1]
        request = PlacementRequest(tenant, tokens, 10, recipes, keys.landmarks(digests, 16), 600)
        by_form = {}
        for (worker, form), held in (overlap or {}).items():
            by_form.setdefault(form, {})[worker] = held
        name = self.core.submit(replace(request, **fields), by_form, self.now_s)
        self.decide()
        return name

    def place(self, *arguments, **fields):
        """None if it has to wait."""
        return self.decided.get(self.submit(*arguments, **fields))

    def end(self, name):
        self.core.ended(name, self.now_s)
        self.decide()

    def wait(self, seconds, beating=()):
        self.now_s += seconds
        for name in beating:
            self.beat(name)
        gone = self.core.check(self.now_s)
        self.decide()
        return gone

    def decide(self):
        self.decided |= self.core.decide(self.now_s)
