"""Describes the model that a service serves, as its gateways see it."""

from collections.abc import Mapping
from dataclasses import dataclass, field

from shoal.services.engine.spec import VisionSpec
from shoal.services.infra.errors import UnknownModelError, quoted

_LAST_WRITE_S = 5


@dataclass(frozen=True)
class ServedModel:
    """Holds the limits, defaults and recipes that a gateway validates requests against."""

    model: str
    context: int
    vocabulary: int
    end_tokens: frozenset[int]
    generation: Mapping[str, float]  # defaults, by their names in generation_config.json
    recipes: tuple[str, ...]
    default_recipe: str
    timeout_s: float
    cache_traits: Mapping[str, str]  # what a cached block depends on, besides its request
    block_size: int
    deterministic: bool
    max_requests: int  # that the scheduler admits for each decode worker
    covered_tokens: int | None = None  # by calibration
    # The longest prompt for each recipe that has a limit.
    trusted_tokens: Mapping[str, int] = field(default_factory=dict)
    pruning: tuple[str, ...] = ()  # recipes that drop tokens, except those to be kept
    hiding: tuple[str, ...] = ()  # recipes that drop tokens, and can keep none
    thin: tuple[str, ...] = ()  # recipes that leave some of the prompt to a decode worker
    vision: VisionSpec | None = None
    media_origins: tuple[str, ...] = ()
    decode_model: str | None = None
    chat_template: str | None = None  # in place of the model's own
    aliases: tuple[str, ...] = ()
    adapters: tuple[str, ...] = ()  # the names of the LoRA adapters, in the workers' order

    @property
    def patience_s(self) -> float:
        """Returns how long to wait for a slow client, which should still hear of its deadline."""
        return self.timeout_s + _LAST_WRITE_S

    @property
    def names(self) -> tuple[str, ...]:
        """Returns all that a request may give as its model."""
        return self.model, *self.aliases, *self.adapters

    def require_model(self, name: str) -> None:
        """Raises UnknownModelError if a request names another model."""
        if name and name not in self.names:
            raise UnknownModelError(
                f"model: unknown model {quoted(name)}; this service has {', '.join(self.names)}"
            )

    def adapter_number(self, name: str | None) -> int:
        """Returns the number of the adapter that a request names, or 0 for the base model."""
        return self.adapters.index(name) + 1 if name in self.adapters else 0

    def reply_name(self, name: str | None) -> str:
        """Returns the model that a reply is to name."""
        return name if name and name in self.adapters else self.model
