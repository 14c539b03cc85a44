"""Gives a valid request for each route, and a valid value for each of its fields."""

from dataclasses import dataclass
from typing import Any

Json = dict[str, Any]


@dataclass(frozen=True)
class Route:
    """One way into the service, with the samples that the fuzzer starts from."""

    name: str  # an HTTP path, or a gRPC method
    minimal: Json  # the smallest request that is served
    fields: Json  # each may be added to it

    @property
    def is_http(self) -> bool:
        return self.name.startswith("/")


class Schema(dict[str, Any]):
    """A JSON object that is sent as text, once it has been grown."""


class ImageUrl(str):
    """A data URL whose image may be grown, as well as its text."""

    __slots__ = ()


PROMPTS = ("prompt", "messages", "token_ids", "batch")
"""A request has just one of these."""

_SCHEMA = {
    "type": "object",
    "properties": {
        "a": {"type": "string", "pattern": "a", "maxLength": 9},
        "b": {"type": "array", "items": {"$ref": "#/$defs/c"}, "minItems": 1},
    },
    "required": ["a"],
    "$defs": {"c": {"anyOf": [{"enum": ["a"]}, {"type": "integer", "minimum": 1}]}},
}
_IMAGE = ImageUrl("data:image/gif;base64,R0lGODdhAQABAIAAAAAAAAAAACwAAAAAAQABAAAIBAABBAQAOw==")
_USER = {"role": "user", "content": "a", "name": "a"}
_RESULT = {"role": "tool", "content": "a", "tool_call_id": "a"}
_SYSTEM = {"role": "system", "content": "a"}
_SAMPLING = {
    "model": "", "recipe": "exact", "n": 1, "max_tokens": 2, "min_tokens": 1, "stop": ["a"],
    "stop_token_ids": [5], "ignore_eos": True, "temperature": 1.0, "top_p": 1.0, "top_k": 1,
    "min_p": 0.5, "repetition_penalty": 1.0, "presence_penalty": 1.0, "frequency_penalty": 1.0,
    "seed": 1, "prompt_logprobs": 1, "cache_salt": "a", "deterministic": True, "keep": ["a"],
    "include_stop_str_in_output": True, "skip_special_tokens": False, "truncate_prompt_tokens": 9,
    "return_token_ids": True, "priority": 1, "allowed_token_ids": [5], "bad_words": ["a"],
}  # fmt: skip
_VARIABLES = {"enable_thinking": True, "a": "a", "b": [1]}
_TEMPLATE = {
    "reasoning_effort": "low",
    "add_generation_prompt": True,
    "continue_final_message": False,
}
_GRPC_TEMPLATE = _TEMPLATE | {"enable_thinking": True, "chat_template_kwargs": Schema(_VARIABLES)}
_GRAMMAR = 'root ::= "a" | "(" root ")"'

_CALL = {"id": "a", "name": "f", "arguments": Schema(a=[1])}
_MESSAGES = [
    _SYSTEM,
    {"role": "assistant", "tool_calls": [_CALL], "reasoning": "a"},
    _RESULT,
    _USER,
]
_WITH_MEDIA = [_USER | {"media": [{"image_url": _IMAGE, "at": 1, "low_detail": True}]}]
_TOOLS = [{"name": "f", "description": "a", "parameters": Schema(_SCHEMA), "strict": True}]
_GENERATE = _SAMPLING | {
    "prompt": "a",
    "messages": _MESSAGES,
    "token_ids": [5],
    "batch": [{"prompt": "a"}, {"messages": [_USER]}, {"token_ids": [5]}],
    "logit_bias": {5: 1.0},
    "logprobs": 1,
    "json_schema": Schema(_SCHEMA),
    "regex": "a",
    "choice": ["a"],
    "tools": _TOOLS,
    "tool_choice": "auto",
    "tool_name": "f",
    "parallel_tool_calls": False,
    "grammar": _GRAMMAR,
    "fit_max_tokens": True,
    "thinking_token_budget": 1,
    **_GRPC_TEMPLATE,
}
_TOKENIZE = {"prompt": "a", "model": "", "add_special_tokens": True}

_HTTP_CALL = {"id": "a", "function": {"name": "f", "arguments": Schema(a=[1])}}
_HTTP_CHAT = {
    "messages": [
        _SYSTEM,
        {"role": "assistant", "tool_calls": [_HTTP_CALL], "reasoning": "a"},
        _RESULT,
        _USER | {"content": [{"type": "text", "text": "a"}]},
    ],
    "tools": [{"function": _TOOLS[0] | {"parameters": _SCHEMA}}],
    "chat_template_kwargs": _VARIABLES,
    **_TEMPLATE,
}
_HTTP_MEDIA = [_USER | {"content": [{"type": "image_url", "image_url": {"url": _IMAGE}}]}]
_HTTP_GENERATE = _SAMPLING | {
    "max_completion_tokens": 2,
    "logit_bias": {"5": 1.0},
    "response_format": {"type": "json_schema", "json_schema": {"name": "a", "schema": _SCHEMA}},
    "structured_outputs": {"regex": "a"},
    "guided_json": _SCHEMA,
    "guided_regex": "a",
    "guided_choice": ["a"],
    "guided_grammar": _GRAMMAR,
    "stream": True,
    "stream_options": {"include_usage": True},
    "metadata": {"a": "a"},
}
_CHAT = {"messages": [_USER], "max_tokens": 2}
_CHAT_ONLY = {
    "logprobs": True,
    "top_logprobs": 0,
    "tool_choice": "auto",
    "thinking_token_budget": 1,
    "include_reasoning": False,
}

_ONE_ANSWER = {
    name: (_HTTP_GENERATE | _HTTP_CHAT)[name]
    for name in ("model", "stream", "temperature", "top_p", "top_k", "seed", "priority", "recipe",
                 "cache_salt", "deterministic", "chat_template_kwargs")
}  # fmt: skip
_FORMAT = {"type": "json_schema", "schema": _SCHEMA}
_TEXT = {"type": "text", "text": "a"}
_FUNCTION = _TOOLS[0] | {"type": "function", "parameters": _SCHEMA}
_RESPONSES = _ONE_ANSWER | {
    "input": [
        {"role": "user", "content": [_TEXT | {"type": "input_text"}]},
        {"type": "reasoning", "content": [_TEXT | {"type": "reasoning_text"}], "summary": [_TEXT]},
        {"type": "function_call", "call_id": "a", "name": "f", "arguments": Schema(a=[1])},
        {"type": "function_call_output", "call_id": "a", "output": "a"},
    ],
    "instructions": "a",
    "previous_response_id": "a",
    "store": True,
    "max_output_tokens": 2,
    "tools": [
        _FUNCTION,
        {"type": "namespace", "name": "a", "description": "a", "tools": [_FUNCTION]},
    ],
    "tool_choice": {"type": "function", "name": "f"},
    "parallel_tool_calls": False,
    "text": {"format": _FORMAT | {"name": "a"}},
    "reasoning": {"effort": "low", "summary": "auto"},
    "thinking_token_budget": 1,
    "include": ["reasoning.encrypted_content"],
    "metadata": {"a": "a"},
}
_THINKING = {"type": "thinking", "thinking": "a", "signature": "a"}
_TOOL_USE = {"type": "tool_use", "id": "a", "name": "f", "input": {"a": [1]}}
_TOOL_RESULT = {"type": "tool_result", "tool_use_id": "a", "content": [_TEXT]}
_COUNT_TOKENS = _ONE_ANSWER | {
    "messages": [
        {"role": "user", "content": "a"},
        {"role": "assistant", "content": [_THINKING, _TOOL_USE]},
        {"role": "user", "content": [_TOOL_RESULT, _TEXT]},
    ],
    "system": [_TEXT | {"cache_control": {"type": "ephemeral"}}],
    "tools": [
        {
            "name": "f",
            "description": "a",
            "input_schema": _SCHEMA,
            "strict": True,
            "eager_input_streaming": True,
        }
    ],
    "tool_choice": {"type": "tool", "name": "f"},
    "thinking": {"type": "enabled", "budget_tokens": 1},
    "output_config": {"effort": "low", "format": _FORMAT},
}

ROUTES = (
    Route("Generate", _CHAT, _GENERATE),
    Route("GenerateStream", _CHAT, _GENERATE | {"messages": _WITH_MEDIA}),
    Route(
        "Tokenize",
        {"messages": [_USER]},
        _TOKENIZE | _GRPC_TEMPLATE | {"messages": _MESSAGES, "tools": _TOOLS},
    ),
    Route("Detokenize", {"token_ids": [5]}, {"token_ids": [5], "model": ""}),
    Route(
        "/v1/completions",
        {"prompt": "a", "max_tokens": 2, "echo": True, "logprobs": 1},
        _HTTP_GENERATE | {"prompt": [[5], "a"], "echo": True, "logprobs": 1},
    ),
    Route(
        "/v1/chat/completions",
        _CHAT,
        _HTTP_GENERATE | _HTTP_CHAT | _CHAT_ONLY | {"parallel_tool_calls": False},
    ),
    Route(
        "/v1/tokenize", {"messages": [_USER]}, _TOKENIZE | _HTTP_CHAT | {"messages": _HTTP_MEDIA}
    ),
    Route("/v1/detokenize", {"tokens": [5]}, {"tokens": [5], "model": ""}),
    Route("/v1/responses", {"input": "a", "max_output_tokens": 2}, _RESPONSES),
    Route(
        "/v1/messages",
        _CHAT,
        _COUNT_TOKENS | {"max_tokens": 2, "stop_sequences": ["a"], "output_format": _FORMAT},
    ),
    Route("/v1/messages/count_tokens", {"messages": [_USER]}, _COUNT_TOKENS),
)
