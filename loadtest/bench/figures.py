"""Defines what a part of `shoal bench` is given, and the table that it returns."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Any

from shoal.loadtest.traffic.planned import Load
from shoal.services.config.settings import Settings
from shoal.services.engine.tokenizer import Tokenizer
from shoal.services.engine.weights.checkpoint import Checkpoint
from shoal.services.evaluation.needles import make_needle
from shoal.services.infra.stages import Stage
from shoal.services.recipes.profile import Profile

_NEEDLE_TOKENS = 256  # the least in which facts can be buried


@dataclass(frozen=True)
class Figures:
    """Holds one part's results, as a table with named rows and columns."""

    title: str
    rows: Mapping[str, Mapping[str, Any]]  # every row has the same columns
    problem: str | None = None  # what makes the command fail


@dataclass(frozen=True)
class BenchContext:
    """Holds the model, the settings and the sizes that all parts share."""

    settings: Settings
    checkpoint: Checkpoint
    profile: Profile
    tokenizer: Tokenizer
    stage: Stage
    tokens: int
    rounds: int
    prose: Sequence[str]  # sentences to bury the facts in; empty for generated ones
    traces: Sequence[Load] = ()
    # `settings` has no drafts: most parts time answers that run on into loops, which would flatter.
    speculative_tokens: int = 0

    def prompt(self, tokens: int, seed: int) -> list[int]:
        """Returns a prompt of exactly this length, which ends in a question."""
        needle = make_needle(self.tokenizer, max(tokens + 32, _NEEDLE_TOKENS), seed, self.prose)
        return needle.prompt(self.tokenizer)[-tokens:]

    def changed(self, **changes: Any) -> Settings:
        """Returns the settings with these changes."""
        return self.settings.model_copy(update=changes)

    def cache_gib(self, tokens: int, dtype: str) -> float:
        """Returns the size of so many tokens' KV cache, at full depth."""
        spec = self.checkpoint.spec
        return tokens * spec.token_width * (4 if dtype == "float32" else 2) / 2**30
