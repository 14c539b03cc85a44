"""Turns a request into work for decode workers: one piece for each answer."""

import secrets
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace
from itertools import takewhile

from shoal.proto import worker_pb2 as pb
from shoal.proto.inference_pb2 import GenerateRequest, TokenizeRequest, TokenSpan
from shoal.services.config.served_model import ServedModel
from shoal.services.engine.tokenizer import Tokenizer
from shoal.services.gateway.inputs import limits
from shoal.services.gateway.inputs.grammars import grammar_of
from shoal.services.gateway.inputs.media import Decoded, texts_of
from shoal.services.gateway.inputs.prompts import PromptTokenizer
from shoal.services.infra.errors import InvalidRequestError, quoted
from shoal.services.kv_cache import keys
from shoal.services.recipes.protection import Spelling
from shoal.services.scheduler.core.attempts import Attempts
from shoal.services.scheduler.core.messages import PlacementRequest
from shoal.services.scheduler.core.tenants import AUTO, Tenant

_DEFAULT_MAX_TOKENS = 1024
_NEUTRAL = {"temperature": 1.0, "top_p": 1.0, "top_k": 0, "min_p": 0.0, "repetition_penalty": 1.0}


@dataclass(frozen=True)
class PlannedRequest:
    request: pb.DecodeRequest  # which lacks only what differs from one attempt to the next
    attempts: Attempts
    note: str = ""  # for the report


class RequestPlanner:
    def __init__(self, offer: ServedModel, tokenizer: Tokenizer) -> None:
        self.prompts = PromptTokenizer(offer, tokenizer)
        self._offer = offer
        self._tokenizer = tokenizer

    def plan(
        self,
        request: GenerateRequest,
        tenant: Tenant,
        default_max_tokens: int | None,
        decoded: Decoded,
    ) -> list[PlannedRequest]:
        """Returns it in the order of the answers. The request must have passed `check_options`."""
        offer = self._offer
        recipes, common = self._recipes(request, tenant), self._common(request, tenant)
        is_scored = request.HasField("prompt_logprobs")
        common.deterministic = request.deterministic or offer.deterministic
        batch = secrets.token_hex(8) if request.n > 1 or request.batch else ""
        prompts = self.prompts.of(request, decoded)
        if any(prompt.tiles for prompt in prompts):
            recipes = self._able_to_see(recipes, is_scored)
        keeps = self._protected(request, [prompt.tokens for prompt in prompts], recipes)
        works = []
        for prompt, keep in zip(prompts, keeps, strict=True):
            tokens, tiles = prompt.tokens, _distinct(prompt.tiles)
            most = self._max_tokens(request, len(tokens), default_max_tokens)
            digests = keys.reusable_chain(common.scope.root, tokens, offer.block_size)
            landmarks = {} if is_scored else keys.landmarks(digests, offer.block_size)
            demand = PlacementRequest(
                tenant.name, len(tokens), most, recipes, landmarks, offer.timeout_s
            )
            demand = replace(demand, local=is_scored, batch=batch, has_pictures=bool(tiles))
            is_local = "exact" not in offer.recipes
            trusted, note = self._trusted(recipes, len(tokens))
            if trusted:
                demand = replace(demand, recipes=trusted)
            elif tiles and is_local:
                # Only a prefill worker reads pictures, and it has nothing safer.
                demand = replace(demand, recipes=recipes[:1])
                note = f"the prompt is longer than calibration trusts {recipes[0]} with"
            else:
                demand = replace(demand, recipes=("exact",), local=is_local)
            for sample in range(max(request.n, 1)):
                own = pb.DecodeRequest(tokens=tokens, max_tokens=most, keep=keep, tiles=tiles)
                own.MergeFrom(common)
                own.seed = (common.seed + sample + 2**63) % 2**64 - 2**63
                if not request.HasField("seed"):
                    own.seed = secrets.randbits(63)
                works.append(
                    PlannedRequest(own, Attempts(demand, most, common.deterministic), note)
                )
        _check_logprobs(request, works)
        return works

    def tokens(self, request: TokenizeRequest, decoded: Decoded) -> list[int]:
        return self.prompts.tokens(request, decoded)

    def _trusted(self, recipes: Sequence[str], tokens: int) -> tuple[tuple[str, ...], str]:
        """Returns the recipes that calibration trusts with so long a prompt, or why none is."""
        longest = [self._offer.trusted_tokens.get(name, tokens) for name in recipes]
        # The list goes from the most exact down, and a lossier recipe must not take one's place.
        if trusted := tuple(recipes[: len([*takewhile(lambda most: tokens <= most, longest)])]):
            return trusted, ""
        return (), (
            f"calibration trusts {recipes[0]} with prompts of up to {longest[0]} tokens, so this "
            "one took the recipe exact; see `shoal calibrate --max-context`"
        )

    def _protected(
        self, request: GenerateRequest, prompts: Sequence[list[int]], recipes: Sequence[str]
    ) -> list[list[TokenSpan]]:
        """For each prompt."""
        if not request.keep and not any(recipe in self._offer.pruning for recipe in recipes):
            return [[] for _ in prompts]
        spellings = [Spelling(self._tokenizer, tokens) for tokens in prompts]
        for index, text in enumerate(request.keep):
            if not text.strip() or not any(spelling.holds(text) for spelling in spellings):
                raise InvalidRequestError(f"keep.{index}: {quoted(text)} is not in the prompt")
        found = []
        chats = [prompt.messages for prompt in request.batch] or [request.messages]
        for spelling, messages in zip(spellings, chats, strict=True):
            turns = [
                (one.role, text)
                for one in messages
                for text in texts_of(one)
                if text or not one.media
            ]
            spans = spelling.protected(turns, request.keep)
            found.append([TokenSpan(start=span.start, end=span.stop) for span in spans])
        return found

    def _common(self, request: GenerateRequest, tenant: Tenant) -> pb.DecodeRequest:
        offer, tier = self._offer, tenant.tier
        chosen = {
            name: getattr(request, name)
            if request.HasField(name)
            else offer.generation.get(name, neutral)
            for name, neutral in _NEUTRAL.items()
        }
        repetition = chosen["repetition_penalty"]
        penalties = pb.Penalties(
            presence_penalty=request.presence_penalty,
            frequency_penalty=request.frequency_penalty,
            repetition_penalty=0 if repetition == 1 else repetition,
            logit_bias=request.logit_bias,
            min_tokens=request.min_tokens,
        )
        sharers = {"group": tenant.cache_group} if tenant.cache_group else {"tenant": tenant.name}
        root = keys.root_digest({**offer.cache_traits, **sharers, "salt": request.cache_salt})
        is_scored = request.HasField("prompt_logprobs")
        return pb.DecodeRequest(
            temperature=chosen["temperature"],
            top_p=chosen["top_p"],
            top_k=max(int(chosen["top_k"]), 0),
            min_p=chosen["min_p"],
            seed=request.seed,
            penalties=penalties if penalties.ByteSize() else None,
            grammar=grammar_of(request, self.prompts.dialect, self._tokenizer),
            logprobs=request.logprobs if request.HasField("logprobs") else None,
            prompt_logprobs=request.prompt_logprobs if is_scored else None,
            end_tokens=[*request.stop_token_ids, *(() if request.ignore_eos else offer.end_tokens)],
            scope=pb.Scope(root=root, owner=tenant.name, cap_bytes=tier.cache_bytes),
            priority=tier.priority,
            tbt_target_s=tier.tbt_target_s,
        )

    def _recipes(self, request: GenerateRequest, tenant: Tenant) -> tuple[str, ...]:
        recipe, allowed = request.recipe or tenant.tier.default_recipe, tenant.tier.recipes
        offered = self._offer.recipes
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
            return self._able_to_keep(request, allowed if recipe == AUTO else (recipe,))
        if "exact" in offered and "exact" not in allowed:
            raise InvalidRequestError(
                "prompt_logprobs: these take the recipe exact, which is not allowed for this key"
            )
        return ("exact",)

    def _able_to_keep(self, request: GenerateRequest, recipes: tuple[str, ...]) -> tuple[str, ...]:
        able = tuple(name for name in recipes if not request.keep or name not in self._offer.hiding)
        if not able:
            raise InvalidRequestError(
                f"keep: the recipe {recipes[0]} hides the prompt from the upper layers, and can "
                "keep none of it; use one that prunes or fills"
            )
        return able

    def _able_to_see(self, recipes: tuple[str, ...], is_scored: bool) -> tuple[str, ...]:
        """Only a prefill worker has the encoder."""
        if is_scored:
            raise InvalidRequestError("prompt_logprobs: a prompt with pictures cannot be scored")
        if not (able := tuple(name for name in recipes if name not in self._offer.thin)):
            raise InvalidRequestError(
                f"recipe: {recipes[0]} leaves the prompt's end to a decode worker, which cannot "
                "read pictures; use one that repairs or prunes"
            )
        return able

    def _max_tokens(self, request: GenerateRequest, prompt_tokens: int, default: int | None) -> int:
        context = self._offer.context
        room = context - prompt_tokens
        for name in ("max_tokens", "min_tokens"):
            if getattr(request, name) > room:
                raise InvalidRequestError(
                    f"{name}: {getattr(request, name)} is more than the {room} that a "
                    f"prompt of {prompt_tokens} tokens leaves of the context of {context}"
                )
        if 0 < request.max_tokens < request.min_tokens:
            raise InvalidRequestError(
                f"min_tokens: {request.min_tokens} is more than the most, {request.max_tokens}"
            )
        usual = default or self._offer.generation.get("max_new_tokens", _DEFAULT_MAX_TOKENS)
        return request.max_tokens or max(int(min(usual, room)), request.min_tokens)


def _distinct(tiles: Mapping[int, bytes]) -> list[pb.Tile]:
    starts: dict[bytes, list[int]] = {}
    for start, pixels in tiles.items():
        starts.setdefault(pixels, []).append(start)
    return [pb.Tile(pixels=pixels, starts=own) for pixels, own in starts.items()]


def _check_logprobs(request: GenerateRequest, works: list[PlannedRequest]) -> None:
    count, field = 0, "logprobs"
    if request.HasField("logprobs"):
        count += (request.logprobs + 1) * sum(work.request.max_tokens for work in works)
    if request.HasField("prompt_logprobs"):
        count += (request.prompt_logprobs + 1) * sum(len(work.request.tokens) for work in works)
        field = "prompt_logprobs"
    limits.require_at_most(field, count, limits.LOGPROBS, "log-probabilities in all")
