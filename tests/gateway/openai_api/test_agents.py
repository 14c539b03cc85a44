"""Chat completions from a model that thinks and calls a tool, and the fields of vLLM's clients."""

import json

import openai
import pytest

from shoal.services.config.authentication import key_digest
from shoal.services.config.plan import chat_template_of
from shoal.services.config.settings import Settings
from shoal.services.infra.errors import ShoalError
from support.chats import ANSWER, ARGUMENTS, THOUGHT, WEATHER
from support.models import TOKENS
from support.services import LocalService, openai_client

USER = {"role": "user", "content": "How is Oslo?"}
TOOLS = [{"type": "function", "function": {"name": "weather", "parameters": WEATHER}}]


@pytest.fixture
def chat(reciter):
    with openai_client(reciter) as client:
        yield client.chat.completions


def prompt_of(service, **fields):
    body = {"messages": [USER], "return_token_ids": True, "max_tokens": 1} | fields
    tokens = service.http("/v1/chat/completions", body)[1]["prompt_token_ids"]
    return service.http("/detokenize", {"tokens": tokens})[1]["prompt"]


def test_a_loop_of_thinking_calling_and_answering(reciter, chat):
    first = chat.create(model="", messages=[USER], tools=TOOLS, verbosity="low")
    [choice] = first.choices
    [call], message = choice.message.tool_calls, choice.message
    assert (message.reasoning, message.reasoning_content, message.content) == (
        THOUGHT,
        THOUGHT,
        None,
    )
    assert (json.loads(call.function.arguments), choice.finish_reason) == (ARGUMENTS, "tool_calls")
    assert first.usage.completion_tokens_details.reasoning_tokens == 4

    result = {"role": "tool", "tool_call_id": call.id, "content": "Sleet"}
    messages = [USER, message.model_dump(), result]
    assert f"<think>{THOUGHT}</think><tool_call>" in prompt_of(reciter, messages=messages)
    second = chat.create(model="", messages=messages, tools=TOOLS)
    assert (second.choices[0].message.content, second.choices[0].finish_reason) == (ANSWER, "stop")


def test_the_thought_and_the_arguments_stream_over_both_protocols(reciter, chat):
    with chat.stream(model="", messages=[USER], tools=TOOLS) as stream:
        deltas = [event.chunk.choices[0].delta for event in stream if event.type == "chunk"]
        [call] = stream.get_final_completion().choices[0].message.tool_calls
    thoughts = [delta.reasoning for delta in deltas if hasattr(delta, "reasoning")]
    pieces = [delta.tool_calls[0].function.arguments for delta in deltas if delta.tool_calls]
    assert ("".join(thoughts), len(thoughts), len(pieces)) == (THOUGHT, 2, 4)
    assert json.loads(call.function.arguments) == ARGUMENTS
    replies = list(reciter.stream(messages=[USER], tools=[{"name": "weather"}]))
    assert [reply.reasoning for reply in replies if reply.reasoning] == thoughts
    assert [d.arguments for reply in replies for d in reply.tool_call_deltas] == pieces
    assert [c.arguments for reply in replies for c in reply.tool_calls] == ["".join(pieces)]
    assert replies[-1].usage.reasoning_tokens == 4


@pytest.mark.parametrize(
    ("extras", "thought"),
    [
        ({"tool_choice": "required"}, THOUGHT),
        ({"thinking_token_budget": 1}, "Hm, I"),
        ({"reasoning_effort": "none"}, None),
        ({"include_reasoning": False}, None),
    ],
)
def test_the_thought_is_as_the_request_allows_and_the_call_follows(chat, extras, thought):
    message = (
        chat.create(model="", messages=[USER], tools=TOOLS, extra_body=extras).choices[0].message
    )
    assert getattr(message, "reasoning", None) == thought
    assert json.loads(message.tool_calls[0].function.arguments) == ARGUMENTS


def test_the_templates_variables_and_the_prompts_ending_are_the_clients(reciter):
    variables = {"greeting": "Hello", "numbers": [1], "unset": None}
    assert prompt_of(reciter, chat_template_kwargs=variables).startswith("Hello<|im_start|>")
    assert prompt_of(reciter, add_generation_prompt=False).endswith("Oslo?<|im_end|>")
    begun = {"messages": [USER, {"role": "assistant", "content": "It is s"}]}
    begun["continue_final_message"] = True
    assert prompt_of(reciter, **begun).endswith("assistant:It is s")
    [choice] = reciter.http("/v1/chat/completions", begun)[1]["choices"]
    assert choice["message"]["content"] == "leeting."
    assert reciter.http("/v1/chat/completions", begun | {"add_generation_prompt": True})[0] == 400


def test_a_stop_string_and_special_tokens_may_be_shown(chat):
    def answer(**extras):
        return chat.create(model="", messages=[USER], extra_body=extras).choices[0].message.content

    assert answer(stop="ee") == "It is sl"
    assert answer(stop="ee", include_stop_str_in_output=True) == "It is slee"
    assert answer(ignore_eos=True, max_tokens=3) == ANSWER
    assert answer(ignore_eos=True, max_tokens=3, skip_special_tokens=False) == f"{ANSWER}<|im_end|>"


def test_tokens_may_be_allowed_banned_and_returned(sdk, tiny_tokenizer):
    def tokens(**extras):
        extras |= {"return_token_ids": True, "ignore_eos": True, "priority": 3}
        [choice] = sdk.completions.create(model="", prompt="a", seed=1, extra_body=extras).choices
        assert choice.prompt_token_ids == tiny_tokenizer.encode("a")
        return set(choice.token_ids)

    one, spaced, other = (tiny_tokenizer.encode(word)[0] for word in ("one", " one", " two"))
    allowed = {"allowed_token_ids": [one, spaced, other], "temperature": 100}
    assert tokens(**allowed) == {one, spaced, other}
    assert tokens(**allowed, bad_words=["one"]) == {other}


def test_a_prompt_may_be_cut_to_its_end(small, tiny_tokenizer):
    def kept(count, **fields):
        fields |= {"truncate_prompt_tokens": count, "return_token_ids": True, "max_tokens": 2}
        return list(small.generate(**fields).prompt_token_ids)

    assert kept(5, token_ids=TOKENS * 2) == TOKENS[-5:]
    assert kept(-1, token_ids=TOKENS * 2) == (TOKENS * 2)[-2046:]
    assert kept(3, prompt=" a" * 20_000 + " one two") == tiny_tokenizer.encode(" a one two")
    assert kept(9, messages=[USER]) == tiny_tokenizer.encode_chat([USER])[-9:]


@pytest.mark.parametrize(
    ("fields", "count"),
    [
        ({"prompt": " a" * 3000}, "3000 tokens"),
        ({"prompt": " a" * 30_000}, "at least 8192 tokens"),
        ({"prompt": " a" * 2000, "max_tokens": 100}, "would be 2100"),
    ],
    ids=["long", "far too long", "with its answer"],
)
def test_an_overlong_prompt_is_refused_in_the_words_that_clients_know(sdk, fields, count):
    with pytest.raises(openai.BadRequestError, match="maximum context length is 2048") as caught:
        sdk.completions.create(model="", **fields)
    assert (caught.value.code, count in caught.value.message) == ("context_length_exceeded", True)


def test_a_chat_with_no_limit_runs_to_the_contexts_end_and_reserves_less(reciter_checkpoint):
    tenancy = {"tiers": {"t": {"output_tokens_per_minute": 1100}}, "max_context": 1200}
    tenancy["tenants"] = {"one": {"key_sha256": key_digest("key"), "tier": "t"}}
    template = "{{ messages[0].content }}<|tell|>"
    with LocalService(reciter_checkpoint, prefill=0, chat_template=template, **tenancy) as service:
        both = service.generate(messages=[USER], n=2, key="key").answers
        assert [answer.text for answer in both] == [ANSWER] * 2
        reply = service.generate(messages=[USER], ignore_eos=True, key="key")
    assert reply.usage.prompt_tokens < 10  # so the template was ours
    assert reply.usage.prompt_tokens + reply.usage.completion_tokens == 1200


def test_a_chat_template_may_be_a_file_and_is_checked_at_the_start(tmp_path):
    (path := tmp_path / "own.jinja").write_text("{{ messages }}")
    assert chat_template_of(Settings(model="m", chat_template=str(path))) == "{{ messages }}"
    for given, cause in (("{% if %}", "chat_template: line 1"), (f"{path}.lost", "own.jinja.lost")):
        with pytest.raises(ShoalError, match=cause):
            chat_template_of(Settings(model="m", chat_template=given))


@pytest.mark.parametrize(("arguments", "written"), [('{"a": "b', '{"a": "b'), ([1], "[1]")])
def test_a_conversation_goes_on_after_a_malformed_call(small, arguments, written):
    call = {"id": "1", "function": {"name": "f", "arguments": arguments}}
    result = {"role": "tool", "tool_call_id": "1", "content": "That was malformed"}
    messages = [{"role": "assistant", "tool_calls": [call]}, result]
    assert f'"arguments": {written}}}' in prompt_of(small, messages=messages)
