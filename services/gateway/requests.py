"""A request as both APIs put it, and the checks that it must pass."""

import math
import secrets
from collections.abc import Mapping, Sequence
from dataclasses import dataclass

from shoal.proto import worker_pb2 as pb
from shoal.services.engine.tokenizer import Tokenizer
from shoal.services.errors import InvalidRequestError, UnknownModelError
from shoal.services.gateway.access import Access
from shoal.services.scheduler import keys
from shoal.services.scheduler.attempts import Attempts
from shoal.services.scheduler.messages import Demand
from shoal.services.scheduler.tenants import AUTO, Tenant

MAX_BODY_BYTES = 16 * 2**20
DEFAULT_MAX_TOKENS = 1024
_MAX_STOPS = 16
_MAX_STOP_CHARS = 256
_MAX_SALT_CHARS = 1024
_ROLES = ("system", "user", "assistant", "tool")
_QUOTED_CHARS = 80
_LAST_WRITE_S = 5


@dataclass(frozen=True)
class Offer:
    """What this service serves."""

    model: str
    context: int
    vocabulary: int
    end_tokens: frozenset[int]
    recipes: tuple[str, ...]
    default_recipe: str
    timeout_s: float
    access: Access
    cache_traits: Mapping[str, str]  # what a cached block depends on, besides its request
    block_size: int
    deterministic: bool
    max_open_requests: int  # for each tenant and each decode worker

    @property
    def patience_s(self) -> float:
        """For a slow client, which should still hear that its deadline has passed."""
        return self.timeout_s + _LAST_WRITE_S


@dataclass(frozen=True)
class Request:
    """None, or an empty value, stands for the default."""

    prompt: str = ""
    messages: Sequence[Mapping[str, str]] = ()
    token_ids: Sequence[int] = ()
    model: str | None = None
    recipe: str | None = None
    max_tokens: int | None = None
    default_max_tokens: int = DEFAULT_MAX_TOKENS
    temperature: float | None = None
    top_p: float | None = None
    seed: int | None = None
    stop: Sequence[str] = ()
    ignore_eos: bool = False
    cache_salt: str = ""
    deterministic: bool = False
    # What the client called these two, for error messages.
    token_ids_field: str = "token_ids"
    max_tokens_field: str = "max_tokens"

    @property
    def size(self) -> int:
        """In characters, tokens and messages."""
        messages = sum(1 + len(message["content"]) for message in self.messages)
        return len(self.prompt) + len(self.token_ids) + messages


def quoted(text: str) -> str:
    """A client's text, made fit for a one-line message and for a gRPC trailer."""
    return repr(text if len(text) <= _QUOTED_CHARS else text[:_QUOTED_CHARS] + "...")


def prepare(
    request: Request, tenant: Tenant, offer: Offer, tokenizer: Tokenizer
) -> tuple[pb.DecodeRequest, Attempts]:
    """Check and tokenise. The work lacks only what differs from one attempt to the next."""
    if request.model and request.model != offer.model:
        raise UnknownModelError(
            f"model: unknown model {quoted(request.model)}; this service has {offer.model}"
        )
    recipes = _recipes(request, tenant, offer)
    _check_options(request)
    tokens = _tokens(request, offer, tokenizer)
    room = offer.context - len(tokens)
    if request.max_tokens is not None and request.max_tokens > room:
        raise InvalidRequestError(
            f"{request.max_tokens_field}: {request.max_tokens} is more than the {room} that a "
            f"prompt of {len(tokens)} tokens leaves of the context of {offer.context}"
        )
    work = pb.DecodeRequest(
        tokens=tokens,
        max_tokens=request.max_tokens or min(request.default_max_tokens, room),
        temperature=1.0 if request.temperature is None else request.temperature,
        top_p=1.0 if request.top_p is None else request.top_p,
        seed=secrets.randbits(63) if request.seed is None else request.seed,
        end_tokens=() if request.ignore_eos else offer.end_tokens,
        scope=_scope(request, tenant, offer),
        priority=tenant.tier.priority,
        tbt_target_s=tenant.tier.tbt_target_s,
    )
    size = offer.block_size
    digests = keys.reusable_chain(work.scope.root, tokens, size)
    landmarks = keys.landmarks(digests, size)
    demand = Demand(tenant.name, len(tokens), work.max_tokens, recipes, landmarks, offer.timeout_s)
    return work, Attempts(demand, work.max_tokens, request.deterministic or offer.deterministic)


def _recipes(request: Request, tenant: Tenant, offer: Offer) -> tuple[str, ...]:
    recipe, allowed = request.recipe or tenant.tier.default_recipe, tenant.tier.recipes
    if recipe == AUTO:
        return allowed
    if recipe not in offer.recipes:
        known = ", ".join([*offer.recipes, AUTO])
        raise InvalidRequestError(
            f"recipe: unknown recipe {quoted(recipe)}; this service has {known}"
        )
    if recipe not in allowed:
        raise InvalidRequestError(
            f"recipe: {recipe} is not allowed for this key; use {', '.join([*allowed, AUTO])}"
        )
    return (recipe,)


def _scope(request: Request, tenant: Tenant, offer: Offer) -> pb.Scope:
    sharers = {"group": tenant.cache_group} if tenant.cache_group else {"tenant": tenant.name}
    root = keys.root_digest({**offer.cache_traits, **sharers, "salt": request.cache_salt})
    return pb.Scope(root=root, owner=tenant.name, cap_bytes=tenant.tier.cache_bytes)


def _check_options(request: Request) -> None:
    if request.max_tokens is not None and request.max_tokens < 1:
        raise InvalidRequestError(f"{request.max_tokens_field}: must be at least 1")
    if request.temperature is not None and not 0 <= request.temperature < math.inf:
        raise InvalidRequestError(f"temperature: must be 0 or more, not {request.temperature}")
    if request.top_p is not None and not 0 <= request.top_p <= 1:
        raise InvalidRequestError(f"top_p: must be from 0 to 1, not {request.top_p}")
    if request.seed is not None and not -(2**63) <= request.seed < 2**63:
        raise InvalidRequestError("seed: must fit in a signed 64-bit integer")
    if len(request.cache_salt) > _MAX_SALT_CHARS:
        raise InvalidRequestError(f"cache_salt: the limit is {_MAX_SALT_CHARS} characters")
    if len(request.stop) > _MAX_STOPS:
        raise InvalidRequestError(f"stop: {len(request.stop)} strings; the limit is {_MAX_STOPS}")
    if not all(0 < len(stop) <= _MAX_STOP_CHARS for stop in request.stop):
        raise InvalidRequestError(f"stop: each string must have 1 to {_MAX_STOP_CHARS} characters")


def _tokens(request: Request, offer: Offer, tokenizer: Tokenizer) -> Sequence[int]:
    given = [name for name in ("prompt", "messages", "token_ids") if getattr(request, name)]
    if not given:
        raise InvalidRequestError("prompt: it is empty; give a prompt, messages or token_ids")
    if len(given) > 1:
        raise InvalidRequestError(f"{given[0]}: cannot be given together with {given[1]}")
    field = request.token_ids_field if request.token_ids else given[0]
    limit = f"the context is {offer.context} tokens, and the answer needs at least one"
    for index, message in enumerate(request.messages):
        if message["role"] not in _ROLES:
            role, known = quoted(message["role"]), ", ".join(_ROLES)
            raise InvalidRequestError(f"messages.{index}.role: {role} is not one of {known}")
    # What cannot possibly fit is refused without the cost of tokenising it.
    chars = len(request.prompt) + sum(len(message["content"]) for message in request.messages)
    if request.messages and not chars:
        raise InvalidRequestError("messages: their content is empty")
    if chars > offer.context * tokenizer.longest_token_chars:
        raise InvalidRequestError(f"{field}: {chars} characters are too many; {limit}")
    if len(request.messages) > offer.context:
        raise InvalidRequestError(f"messages: {len(request.messages)} are too many; {limit}")
    tokens = request.token_ids
    if request.prompt:
        tokens = tokenizer.encode(request.prompt)
    elif request.messages:
        tokens = tokenizer.encode_chat(request.messages)
    if not tokens:
        raise InvalidRequestError(f"{field}: it is empty once tokenised")
    if len(tokens) >= offer.context:
        raise InvalidRequestError(f"{field}: {len(tokens)} tokens are too many; {limit}")
    for index, token in enumerate(tokens):
        if not 0 <= token < offer.vocabulary:
            raise InvalidRequestError(
                f"{field}: token id {token}, at index {index}, is out of range; "
                f"ids run from 0 to {offer.vocabulary - 1}"
            )
    return tokens
