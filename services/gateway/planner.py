"""Turns a client's request into one request to a decode worker for each of its answers."""

import hashlib
import secrets
from collections.abc import Mapping, Sequence
from copy import deepcopy
from dataclasses import dataclass, replace
from functools import cache, partial
from itertools import takewhile

from shoal.proto import worker_pb2 as pb
from shoal.proto.inference_pb2 import GenerateRequest, TokenizeRequest, TokenSpan
from shoal.services.config.served_model import ServedModel
from shoal.services.engine.tokenizer import SegmentMemo, Tokenizer
from shoal.services.gateway.chat.chat_format import ChatFormat
from shoal.services.gateway.chat.thoughts import ThoughtState
from shoal.services.gateway.inputs import limits
from shoal.services.gateway.inputs.grammars import grammar_of
from shoal.services.gateway.inputs.media import DecodedMedia, texts_of
from shoal.services.gateway.inputs.prompts import PromptTokenizer, context_limit
from shoal.services.infra.errors import ContextLengthError, InvalidRequestError, quoted
from shoal.services.kv_cache import keys
from shoal.services.recipes.protection import Spelling
from shoal.services.scheduler.core.attempts import OPEN_ENDED_TOKENS, Attempts
from shoal.services.scheduler.core.messages import PlacementRequest
from shoal.services.scheduler.core.tenants import AUTO, Tenant

_DEFAULT_MAX_TOKENS = 1024
_NEUTRAL = {"temperature": 1.0, "top_p": 1.0, "top_k": 0, "min_p": 0.0, "repetition_penalty": 1.0}


@dataclass(frozen=True)
class PlannedRequest:
    """One answer's request to a decode worker, and the record of the attempts at it."""

    request: pb.DecodeRequest  # which lacks only what differs from one attempt to the next
    attempts: Attempts
    thought: ThoughtState | None = None  # None unless the answer is a message of the assistant's
    note: str = ""  # why its recipe is not the one that was asked for


class RequestPlanner:
    """Tokenises a request, and settles its recipe, sampling and limits. It does no I/O."""

    def __init__(self, served: ServedModel, tokenizer: Tokenizer) -> None:
        self.chat = ChatFormat.of(tokenizer)
        self.prompts = PromptTokenizer(served, tokenizer, self.chat)
        self._served = served
        self._tokenizer = tokenizer

    def plan(
        self,
        request: GenerateRequest,
        tenant: Tenant,
        default_max_tokens: int | None,
        media: DecodedMedia,
        memo: SegmentMemo | None = None,
    ) -> list[PlannedRequest]:
        """Returns each answer's plan, in order. The request must have passed `check_options`."""
        served, samples = self._served, max(request.n, 1)
        recipes, common = self._recipes(request, tenant), self._common_fields(request, tenant)
        is_scored = request.HasField("prompt_logprobs")
        prompts = self.prompts.for_generation(request, media, memo)
        if any(prompt.tiles for prompt in prompts):
            recipes = self._recipes_for_images(recipes, is_scored)
        keeps = self._protected(request, [prompt.tokens for prompt in prompts], recipes)
        is_unlimited = not request.max_tokens and all(p.thought is not None for p in prompts)
        default = _longest_scored(request, served.context) if is_unlimited else default_max_tokens
        # One that is made to go on has as good as asked for all its room.
        is_open_ended = is_unlimited and not (request.ignore_eos or request.min_tokens)
        lengths = [self._max_tokens(request, len(prompt.tokens), default) for prompt in prompts]
        reserved = [min(n, OPEN_ENDED_TOKENS) if is_open_ended else n for n in lengths]
        grammar_after = cache(partial(self._grammar, request, max(lengths)))
        batch = secrets.token_hex(8) if request.n > 1 or request.batch else ""
        plans = []
        for prompt, keep, max_tokens, own in zip(prompts, keeps, lengths, reserved, strict=True):
            tokens, tiles = prompt.tokens, _distinct_tiles(prompt.tiles)
            grammar = grammar_after(prompt.thought or ThoughtState.NONE)
            decode = pb.DecodeRequest(
                tokens=tokens, max_tokens=max_tokens, keep=keep, tiles=tiles, grammar=grammar
            )
            decode.MergeFrom(common)
            digests = keys.reusable_chain(common.scope.root, tokens, served.block_size)
            first_attempt = PlacementRequest(
                tenant.name,
                prompt_tokens=len(tokens),
                answer_tokens=max_tokens,
                recipes=recipes,
                landmarks={} if is_scored else keys.landmarks(digests, served.block_size),
                timeout_s=served.timeout_s,
                local=is_scored,
                batch=batch,
                has_images=bool(tiles),
                sibling_tokens=samples * sum(reserved) - own,
                fingerprint=_fingerprint(decode, recipes),
            )
            first_attempt, note = self._within_calibration(first_attempt, common.scope.adapter)
            for sample in range(samples):
                seeded = deepcopy(decode)
                seeded.seed = (common.seed + sample + 2**63) % 2**64 - 2**63
                if not request.HasField("seed"):
                    seeded.seed = secrets.randbits(63)
                attempts = Attempts(first_attempt, max_tokens, common.deterministic, is_open_ended)
                plans.append(PlannedRequest(seeded, attempts, prompt.thought, note))
        _check_logprobs(request, plans)
        return plans

    def tokenize(self, request: TokenizeRequest, media: DecodedMedia) -> list[int]:
        return self.prompts.tokenize(request, media)

    def _grammar(
        self, request: GenerateRequest, max_tokens: int, state: ThoughtState
    ) -> pb.Grammar | None:
        return grammar_of(request, self.chat, state, self._end_tokens(request), max_tokens)

    def _end_tokens(self, request: GenerateRequest) -> list[int]:
        return [*request.stop_token_ids, *(() if request.ignore_eos else self._served.end_tokens)]

    def _bad_words(self, request: GenerateRequest) -> list[pb.BadWord]:
        """Returns each word's tokens at the start of a text, and after a space."""
        texts = (space + word.lstrip() for word in request.bad_words for space in ("", " "))
        spellings = dict.fromkeys(tuple(self._tokenizer.encode(t, whole=False)) for t in texts)
        known = (ids for ids in spellings if ids and max(ids) < self._served.vocabulary)
        return [pb.BadWord(tokens=ids) for ids in known]

    def _within_calibration(
        self, request: PlacementRequest, adapter: int
    ) -> tuple[PlacementRequest, str]:
        """Keeps to the recipes that calibration trusts with the prompt. A note says if none is."""
        recipes, tokens, longest = (
            request.recipes,
            request.prompt_tokens,
            self._served.trusted_tokens,
        )
        is_local = "exact" not in self._served.recipes
        if adapter:
            note = "calibration shows nothing of an adapter, so this took the recipe exact"
            exact = replace(request, recipes=("exact",), local=request.local or is_local)
            return exact, "" if recipes[0] == "exact" else note
        # The list goes from the most exact down, and a lossier recipe must not take one's place.
        if trusted := tuple(takewhile(lambda name: tokens <= longest.get(name, tokens), recipes)):
            return replace(request, recipes=trusted), ""
        if request.has_images and is_local:
            # Only a prefill worker reads images, and it has nothing safer.
            note = f"the prompt is longer than calibration trusts {recipes[0]} with"
            return replace(request, recipes=recipes[:1]), note
        return replace(request, recipes=("exact",), local=is_local), (
            f"calibration trusts {recipes[0]} with prompts of up to {longest[recipes[0]]} tokens, "
            "so this one took the recipe exact; see `shoal calibrate --max-context`"
        )

    def _protected(
        self, request: GenerateRequest, prompts: Sequence[list[int]], recipes: Sequence[str]
    ) -> list[list[TokenSpan]]:
        """Returns, for each prompt, the spans that pruning must not drop."""
        if not request.keep and not any(recipe in self._served.pruning for recipe in recipes):
            return [[] for _ in prompts]
        spellings = [Spelling(self._tokenizer, tokens) for tokens in prompts]
        for index, text in enumerate(request.keep):
            if not text.strip() or not any(spelling.holds(text) for spelling in spellings):
                raise InvalidRequestError(f"keep.{index}: {quoted(text)} is not in the prompt")
        protected = []
        chats = [prompt.messages for prompt in request.batch] or [request.messages]
        for spelling, messages in zip(spellings, chats, strict=True):
            turns = [
                (message.role, text)
                for message in messages
                for text in texts_of(message)
                if text or not message.media
            ]
            spans = spelling.protected(turns, request.keep)
            protected.append([TokenSpan(start=span.start, end=span.stop) for span in spans])
        return protected

    def _common_fields(self, request: GenerateRequest, tenant: Tenant) -> pb.DecodeRequest:
        """Returns the fields that are the same for all of the request's answers."""
        served, tier = self._served, tenant.tier
        sampling = {
            name: getattr(request, name)
            if request.HasField(name)
            else served.generation.get(name, neutral)
            for name, neutral in _NEUTRAL.items()
        }
        repetition = sampling["repetition_penalty"]
        penalties = pb.Penalties(
            presence_penalty=request.presence_penalty,
            frequency_penalty=request.frequency_penalty,
            repetition_penalty=0 if repetition == 1 else repetition,
            logit_bias=request.logit_bias,
            min_tokens=request.min_tokens,
            allowed_token_ids=request.allowed_token_ids,
            bad_words=self._bad_words(request),
        )
        sharers = {"group": tenant.cache_group} if tenant.cache_group else {"tenant": tenant.name}
        adapter = served.adapter_number(request.model)
        own = {"salt": request.cache_salt, "adapter": str(adapter)}
        root = keys.root_digest({**served.cache_traits, **sharers, **own})
        is_scored = request.HasField("prompt_logprobs")
        return pb.DecodeRequest(
            temperature=sampling["temperature"],
            top_p=sampling["top_p"],
            top_k=max(int(sampling["top_k"]), 0),
            min_p=sampling["min_p"],
            seed=request.seed,
            penalties=penalties if penalties.ByteSize() else None,
            logprobs=request.logprobs if request.HasField("logprobs") else None,
            prompt_logprobs=request.prompt_logprobs if is_scored else None,
            end_tokens=self._end_tokens(request),
            scope=pb.Scope(
                root=root, owner=tenant.name, cap_bytes=tier.cache_bytes, adapter=adapter
            ),
            deterministic=request.deterministic or served.deterministic,
            priority=tier.priority - (request.priority > 0),  # a client may only lower its own
            tbt_target_s=tier.tbt_target_s,
        )

    def _recipes(self, request: GenerateRequest, tenant: Tenant) -> tuple[str, ...]:
        """Returns the recipes that the scheduler may choose from, most exact first."""
        recipe, allowed = request.recipe or tenant.tier.default_recipe, tenant.tier.recipes
        offered = self._served.recipes
        if recipe not in (*offered, AUTO):
            known = ", ".join([*offered, AUTO])
            raise InvalidRequestError(
                f"recipe: unknown recipe {quoted(recipe)}; this service has {known}"
            )
        if recipe not in (*allowed, AUTO):
            raise InvalidRequestError(
                f"recipe: {recipe} is not allowed for this key; use {', '.join([*allowed, AUTO])}"
            )
        if not request.HasField("prompt_logprobs"):
            return self._recipes_for_keep(request, allowed if recipe == AUTO else (recipe,))
        if "exact" in offered and "exact" not in allowed:
            raise InvalidRequestError(
                "prompt_logprobs: these take the recipe exact, which is not allowed for this key"
            )
        return ("exact",)

    def _recipes_for_keep(
        self, request: GenerateRequest, recipes: tuple[str, ...]
    ) -> tuple[str, ...]:
        able = tuple(
            name for name in recipes if not request.keep or name not in self._served.hiding
        )
        if not able:
            raise InvalidRequestError(
                f"keep: the recipe {recipes[0]} hides the prompt from the upper layers, and can "
                "keep none of it; use one that prunes or fills"
            )
        return able

    def _recipes_for_images(self, recipes: tuple[str, ...], is_scored: bool) -> tuple[str, ...]:
        """Keeps the recipes that run wholly on a prefill worker, which has the vision encoder."""
        if is_scored:
            raise InvalidRequestError("prompt_logprobs: a prompt with images cannot be scored")
        if not (able := tuple(name for name in recipes if name not in self._served.thin)):
            raise InvalidRequestError(
                f"recipe: {recipes[0]} leaves the prompt's end to a decode worker, which cannot "
                "read images; use one that repairs or prunes"
            )
        return able

    def _max_tokens(self, request: GenerateRequest, prompt_tokens: int, default: int | None) -> int:
        room = self._served.context - prompt_tokens
        for name in ("min_tokens",) if request.fit_max_tokens else ("max_tokens", "min_tokens"):
            if (asked := getattr(request, name)) > room:
                raise ContextLengthError(
                    f"{name}: {asked} is more than the {room} that a prompt of {prompt_tokens} "
                    f"tokens leaves; {context_limit(self._served)}, and this would be "
                    f"{prompt_tokens + asked}"
                )
        if 0 < request.max_tokens < request.min_tokens:
            raise InvalidRequestError(
                f"min_tokens: {request.min_tokens} is more than the most, {request.max_tokens}"
            )
        default_tokens = default or self._served.generation.get(
            "max_new_tokens", _DEFAULT_MAX_TOKENS
        )
        return max(int(min(request.max_tokens or default_tokens, room)), request.min_tokens)


def _longest_scored(request: GenerateRequest, context: int) -> int:
    """Returns the longest answer whose log-probabilities, if it has any, are within the limit."""
    if not request.HasField("logprobs"):
        return context
    answers = max(len(request.batch), 1) * max(request.n, 1)
    shares = answers * (request.logprobs + 1) * (1 + request.HasField("prompt_logprobs"))
    return limits.LOGPROBS // shares


def _fingerprint(request: pb.DecodeRequest, recipes: Sequence[str]) -> bytes:
    """Hashes all that decides what the workers will compute, and whose request it is."""
    content = request.SerializeToString(deterministic=True)
    return hashlib.sha256(content + " ".join(recipes).encode()).digest()


def _distinct_tiles(tiles: Mapping[int, bytes]) -> list[pb.Tile]:
    """Lists each tile's pixels once, with every place where the prompt shows it."""
    starts: dict[bytes, list[int]] = {}
    for start, pixels in tiles.items():
        starts.setdefault(pixels, []).append(start)
    return [pb.Tile(pixels=pixels, starts=places) for pixels, places in starts.items()]


def _check_logprobs(request: GenerateRequest, plans: list[PlannedRequest]) -> None:
    count, field = 0, "logprobs"
    if request.HasField("logprobs"):
        count += (request.logprobs + 1) * sum(plan.request.max_tokens for plan in plans)
    if request.HasField("prompt_logprobs"):
        count += (request.prompt_logprobs + 1) * sum(len(plan.request.tokens) for plan in plans)
        field = "prompt_logprobs"
    limits.require_at_most(field, count, limits.LOGPROBS, "log-probabilities in all")
