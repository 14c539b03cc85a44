"""Checks a request's options, which is quick. Its prompts are checked as they are tokenised."""

import math
import re
from collections.abc import Collection

from shoal.proto.inference_pb2 import GenerateRequest, Tool
from shoal.services.config.served_model import ServedModel
from shoal.services.gateway.inputs import limits
from shoal.services.gateway.inputs.limits import require_at_most
from shoal.services.infra.errors import InvalidRequestError, quoted

_RANGES = {
    "max_tokens": (1, math.inf),
    "min_tokens": (0, math.inf),
    "n": (1, limits.SAMPLES),
    "temperature": (0, math.inf),
    "top_p": (0, 1),
    "top_k": (-1, math.inf),
    "min_p": (0, 1),
    "presence_penalty": (-2, 2),
    "frequency_penalty": (-2, 2),
    "repetition_penalty": (0.01, 100),
    "logprobs": (0, limits.TOP_LOGPROBS),
    "prompt_logprobs": (0, limits.TOP_LOGPROBS),
    "thinking_token_budget": (0, math.inf),
}
_STRING_LISTS = {  # with the most strings, and the most characters in each
    "stop": (limits.STOPS, limits.STOP_CHARS),
    "bad_words": (limits.BAD_WORDS, limits.BAD_WORD_CHARS),
}
_TOKEN_LISTS = {
    "stop_token_ids": limits.STOP_TOKENS,
    "logit_bias": limits.BIASES,
    "allowed_token_ids": limits.ALLOWED_TOKENS,
}
_MOST_BIAS = 100
_TOOL_CHOICES = ("auto", "none", "required")


def check_options(request: GenerateRequest, served: ServedModel) -> None:
    """Refuses a request that has any option out of range."""
    served.require_model(request.model)
    for field, value in request.ListFields():
        if field.name in _RANGES:
            _require_within(field.name, value, *_RANGES[field.name])
    answers = max(len(request.batch), 1) * max(request.n, 1)
    most = min(limits.ANSWERS, served.max_requests)
    require_at_most("batch" if request.batch else "n", answers, most, "answers")
    require_at_most("cache_salt", len(request.cache_salt), limits.SALT_CHARS, "characters")
    require_at_most("choice", len(request.choice), limits.GRAMMAR_CHARS, "strings")
    require_at_most("keep", len(request.keep), limits.KEEPS, "strings")
    for name, (most, most_chars) in _STRING_LISTS.items():
        require_at_most(name, len(getattr(request, name)), most, "strings")
        if not all(0 < len(text) <= most_chars for text in getattr(request, name)):
            raise InvalidRequestError(f"{name}: each string must have 1 to {most_chars} characters")
    if request.HasField("truncate_prompt_tokens") and request.truncate_prompt_tokens != -1:
        _require_within("truncate_prompt_tokens", request.truncate_prompt_tokens, 1, math.inf)
    for name, most in _TOKEN_LISTS.items():
        require_at_most(name, len(getattr(request, name)), most, "tokens")
        check_tokens(name, getattr(request, name), served)
    for token, bias in request.logit_bias.items():
        _require_within(f"logit_bias.{token}", bias, -_MOST_BIAS, _MOST_BIAS)
    _check_tool_choice(request)


def check_tokens(field: str, tokens: Collection[int], served: ServedModel) -> None:
    """Refuses token ids that are outside the vocabulary."""
    if tokens and not 0 <= min(tokens) <= max(tokens) < served.vocabulary:
        index, token = next((i, t) for i, t in enumerate(tokens) if not 0 <= t < served.vocabulary)
        raise InvalidRequestError(
            f"{field}: token id {token}, at index {index}, is out of range; "
            f"ids run from 0 to {served.vocabulary - 1}"
        )


def check_tools(tools: Collection[Tool]) -> None:
    """Refuses tools that are too many or too large, or whose names are invalid or repeated."""
    require_at_most("tools", len(tools), limits.TOOLS, "tools")
    chars = sum(len(tool.description) + len(tool.parameters) for tool in tools)
    require_at_most("tools", chars, limits.GRAMMAR_CHARS, "characters")
    seen = set()
    for index, tool in enumerate(tools):
        if not re.fullmatch(r"[\w.:/-]{1,128}", tool.name):
            raise InvalidRequestError(
                f"tools.{index}.name: {quoted(tool.name)} is not 1 to 128 letters, digits or _.:/-"
            )
        if tool.name in seen:
            raise InvalidRequestError(f"tools.{index}.name: {tool.name} is given twice")
        seen.add(tool.name)


def _check_tool_choice(request: GenerateRequest) -> None:
    check_tools(request.tools)
    choice, name = request.tool_choice, request.tool_name
    if choice and choice not in _TOOL_CHOICES:
        known = ", ".join(_TOOL_CHOICES)
        raise InvalidRequestError(f"tool_choice: {quoted(choice)} is not one of {known}")
    if choice == "required" and not request.tools:
        raise InvalidRequestError("tool_choice: a call is required, but there are no tools")
    if name and choice not in ("", "required"):
        raise InvalidRequestError(f"tool_name: cannot be given together with tool_choice {choice}")
    if name and all(tool.name != name for tool in request.tools):
        raise InvalidRequestError(f"tool_name: {quoted(name)} is not among the tools")


def _require_within(field: str, value: float, least: float, most: float) -> None:
    if not least <= value <= most or math.isinf(value):
        allowed = f"{least} or more" if math.isinf(most) else f"from {least} to {most}"
        raise InvalidRequestError(f"{field}: must be {allowed}, not {value}")
