"""Parses request bodies in OpenAI's form, with vLLM's extra fields, into gRPC requests."""

import re
from typing import Annotated, Any, ClassVar

from pydantic import BaseModel, Field, field_validator

from shoal.proto.inference_pb2 import DetokenizeRequest, GenerateRequest, Prompt, TokenizeRequest
from shoal.services.gateway.inputs import limits
from shoal.services.gateway.json_bodies import (
    Body,
    FailFastList,
    Integer,
    as_text,
    template_variables,
)
from shoal.services.gateway.openai_api.parts import (
    ChatMessage,
    NamedTool,
    ResponseFormat,
    StreamOptions,
    StructuredOutputs,
    ToolDefinition,
)
from shoal.services.infra import rpc
from shoal.services.infra.errors import InvalidRequestError, quoted

_NEUTRAL: dict[str, list[Any]] = {
    "best_of": [1],
    "echo": [False],
    "suffix": [""],
    "top_logprobs": [0],
    "tools": [[]],
    "tool_choice": ["none", "auto"],
    "parallel_tool_calls": [True, False],
    "functions": [[]],
    "function_call": ["none", "auto"],
    "modalities": [["text"]],
    "use_beam_search": [False],
    "length_penalty": [1],
    "spaces_between_special_tokens": [True, False],
    "add_generation_prompt": [True],
    "continue_final_message": [False],
    "chat_template_kwargs": [{}],
    "logits_processors": [[]],
    "vllm_xargs": [{}],
    "return_tokens_as_token_ids": [False],
    "return_token_strs": [False],
}
_SAME_IN_GRPC = (
    "model", "recipe", "n", "min_tokens", "temperature", "top_p", "top_k", "min_p",
    "presence_penalty", "frequency_penalty", "repetition_penalty", "seed", "stop", "stop_token_ids",
    "ignore_eos", "prompt_logprobs", "cache_salt", "deterministic", "keep", "priority", "bad_words",
    "allowed_token_ids", "include_stop_str_in_output", "skip_special_tokens",
    "truncate_prompt_tokens", "return_token_ids",
)  # fmt: skip


class TemplateFields(BaseModel):
    """The fields that say how a conversation is rendered, besides its messages and tools."""

    reasoning_effort: str | None = None
    chat_template_kwargs: dict[str, Any] | None = None
    add_generation_prompt: bool | None = None
    continue_final_message: bool | None = None

    def template_fields(self) -> dict[str, Any]:
        fields = {name: getattr(self, name) for name in TemplateFields.model_fields}
        return fields | {"chat_template_kwargs": template_variables(self.chat_template_kwargs)}


class GenerationBody(Body):
    """The fields that completions and chat completions share."""

    neutral = _NEUTRAL
    default_max_tokens: ClassVar[int | None] = None  # None for the gRPC request's own

    max_tokens: Integer | None = None
    max_completion_tokens: Integer | None = None
    min_tokens: Integer | None = None
    n: Integer | None = None
    temperature: float | None = None
    top_p: float | None = None
    top_k: Integer | None = None
    min_p: float | None = None
    presence_penalty: float | None = None
    frequency_penalty: float | None = None
    repetition_penalty: float | None = None
    logit_bias: dict[str, Any] | None = None
    seed: Integer | None = None
    stop: FailFastList[str] | None = None
    stop_token_ids: FailFastList[int] | None = None
    ignore_eos: bool | None = None
    include_stop_str_in_output: bool | None = None
    skip_special_tokens: bool | None = None
    truncate_prompt_tokens: Integer | None = None
    return_token_ids: bool | None = None
    allowed_token_ids: Annotated[FailFastList[int], Field(min_length=1)] | None = None
    bad_words: FailFastList[str] | None = None
    priority: Integer | None = None
    prompt_logprobs: Integer | None = None
    response_format: ResponseFormat | None = None
    structured_outputs: StructuredOutputs | None = None
    guided_json: dict[str, Any] | str | None = None
    guided_regex: str | None = None
    guided_choice: FailFastList[str] | None = None
    guided_grammar: str | None = None
    stream: bool | None = None
    stream_options: StreamOptions | None = None
    recipe: str | None = None
    cache_salt: str | None = None
    deterministic: bool | None = None
    keep: list[str] | None = None

    @field_validator("stop", mode="before")
    @classmethod
    def _one_stop_or_several(cls, stop: Any) -> Any:
        return [stop] if stop and isinstance(stop, str) else None if stop == "" else stop

    def is_neutral(self, name: str, value: Any) -> bool:
        return (name, value) == ("best_of", self.n) or super().is_neutral(name, value)

    def field_names(self) -> dict[str, str]:
        field_names = {field: name for name, (field, _) in self._constraints().items()}
        return field_names | {"max_tokens": self._limit_name, "token_ids": "prompt"}

    def request(self) -> GenerateRequest:
        constraints = self._constraints()
        if len(constraints) > 1:
            first, second, *_ = constraints
            raise InvalidRequestError(f"{first}: cannot be given together with {second}")
        for name, (_, value) in constraints.items():
            if not value:
                raise InvalidRequestError(f"{name}: it is empty")
        fields = {name: getattr(self, name) for name in _SAME_IN_GRPC} | dict(constraints.values())
        fields |= {"max_tokens": getattr(self, self._limit_name), "logit_bias": self._biases()}
        return rpc.built(GenerateRequest, fields | self._route_fields())

    def _route_fields(self) -> dict[str, Any]:
        raise NotImplementedError

    @property
    def _limit_name(self) -> str:
        return "max_tokens" if self.max_completion_tokens is None else "max_completion_tokens"

    def _biases(self) -> dict[int, float]:
        given = self.logit_bias or {}
        limits.require_at_most("logit_bias", len(given), limits.BIASES, "tokens")
        for token, bias in given.items():
            if not re.fullmatch("[0-9]{1,18}", token) or type(bias) not in (int, float):
                raise InvalidRequestError(
                    f"logit_bias: must map token ids to numbers, which {quoted(token)} does not"
                )
        return {int(token): bias for token, bias in given.items()}

    def _constraints(self) -> dict[str, tuple[str, Any]]:
        """Maps each structured-output field that is given to its gRPC field and its value."""
        outputs = self.structured_outputs or StructuredOutputs()
        given = {
            "response_format": ("json_schema", self.response_format and self.response_format.text),
            "structured_outputs.json": ("json_schema", outputs.schema_text),
            "structured_outputs.regex": ("regex", outputs.regex),
            "structured_outputs.choice": ("choice", outputs.choice),
            "structured_outputs.grammar": ("grammar", outputs.grammar),
            "guided_grammar": ("grammar", self.guided_grammar),
            "guided_json": ("json_schema", as_text(self.guided_json)),
            "guided_regex": ("regex", self.guided_regex),
            "guided_choice": ("choice", self.guided_choice),
        }
        return {name: pair for name, pair in given.items() if pair[1] is not None}


class CompletionBody(GenerationBody):
    """The body of `/v1/completions`."""

    default_max_tokens = 16  # as in OpenAI's API

    prompt: Any
    echo: bool | None = None
    logprobs: Integer | None = None

    @field_validator("logprobs", mode="before")
    @classmethod
    def _false_is_none(cls, logprobs: Any) -> Any:
        return None if logprobs is False else logprobs

    @property
    def prompts(self) -> list[str | list[int]]:
        given = self.prompt
        is_batch = isinstance(given, list) and given and isinstance(given[0], str | list)
        prompts: list[Any] = given if is_batch else [given]
        limits.require_at_most("prompt", len(prompts), limits.ANSWERS, "prompts")
        for prompt in prompts:
            if not isinstance(prompt, str) and not (
                isinstance(prompt, list) and set(map(type, prompt)) <= {int}
            ):
                raise InvalidRequestError(
                    "prompt: must be a string, a list of token ids, or a list of either"
                )
        return prompts

    @property
    def is_only_echo(self) -> bool:
        return bool(self.echo) and getattr(self, self._limit_name) == 0

    def is_neutral(self, name: str, value: Any) -> bool:
        return (name, value) == ("add_special_tokens", True) or super().is_neutral(name, value)

    def field_names(self) -> dict[str, str]:
        echoed = {"prompt_logprobs": "logprobs"} if self.prompt_logprobs is None else {}
        return super().field_names() | echoed

    def _route_fields(self) -> dict[str, Any]:
        if self.echo and self.truncate_prompt_tokens is not None:
            raise InvalidRequestError("echo: cannot be given together with truncate_prompt_tokens")
        prompts = [{"prompt" if isinstance(p, str) else "token_ids": p} for p in self.prompts]
        fields: dict[str, Any] = {"logprobs": self.logprobs, **prompts[0]}
        if len(prompts) > 1:
            fields = {
                "logprobs": self.logprobs,
                "batch": [rpc.built(Prompt, prompt) for prompt in prompts],
            }
        if self.echo and self.logprobs is not None:
            fields["prompt_logprobs"] = max(self.logprobs, self.prompt_logprobs or 0)
        if self.is_only_echo:  # the token that this makes is not sent
            fields["max_tokens"] = 1
        return fields


class ChatBody(TemplateFields, GenerationBody):
    """The body of `/v1/chat/completions`."""

    messages: Annotated[FailFastList[ChatMessage], Field(min_length=1, max_length=limits.MESSAGES)]
    logprobs: bool | None = None
    top_logprobs: Integer | None = None
    tools: Annotated[FailFastList[ToolDefinition], Field(max_length=limits.TOOLS)] | None = None
    tool_choice: NamedTool | str | None = None
    parallel_tool_calls: bool | None = None
    thinking_token_budget: Integer | None = None
    include_reasoning: bool | None = None

    def is_neutral(self, name: str, value: Any) -> bool:
        return (name, value) == ("add_special_tokens", False) or super().is_neutral(name, value)

    def field_names(self) -> dict[str, str]:
        return super().field_names() | {"logprobs": "top_logprobs", "tool_name": "tool_choice"}

    def _route_fields(self) -> dict[str, Any]:
        if self.top_logprobs and not self.logprobs:
            raise InvalidRequestError("top_logprobs: this needs logprobs to be true")
        choice = self.tool_choice
        return {
            "messages": [message.proto() for message in self.messages],
            "logprobs": (self.top_logprobs or 0) if self.logprobs else None,
            "tools": [tool.proto() for tool in self.tools or ()],
            "tool_choice": "required" if isinstance(choice, NamedTool) else choice,
            "tool_name": choice.function.name if isinstance(choice, NamedTool) else None,
            "parallel_tool_calls": self.parallel_tool_calls,
            "thinking_token_budget": self.thinking_token_budget,
            **self.template_fields(),
        }


class TokenizeBody(TemplateFields, Body):
    """The body of `/tokenize`."""

    neutral = _NEUTRAL

    prompt: str | None = None
    messages: Annotated[FailFastList[ChatMessage], Field(max_length=limits.MESSAGES)] | None = None
    tools: Annotated[FailFastList[ToolDefinition], Field(max_length=limits.TOOLS)] | None = None
    add_special_tokens: bool | None = None

    def request(self) -> TokenizeRequest:
        if self.prompt is None and not self.messages:
            raise InvalidRequestError("prompt: give a prompt or messages")
        fields = {
            "model": self.model,
            "prompt": self.prompt,
            "messages": [message.proto() for message in self.messages or ()],
            "tools": [tool.proto() for tool in self.tools or ()],
            "add_special_tokens": self.add_special_tokens is not False,
            **self.template_fields(),
        }
        return rpc.built(TokenizeRequest, fields)


class DetokenizeBody(Body):
    """The body of `/detokenize`."""

    tokens: FailFastList[int]

    def field_names(self) -> dict[str, str]:
        return {"token_ids": "tokens"}

    def request(self) -> DetokenizeRequest:
        return rpc.built(DetokenizeRequest, {"model": self.model, "token_ids": self.tokens})
