"""The public Python client, and `shoal generate` on top of it."""

import asyncio
import json
import subprocess
import sys

import pytest

from shoal import client
from shoal.client import AsyncClient, Client, InvalidRequestError, Message
from shoal.proto.inference_pb2 import GenerateRequest
from support.models import ANSWER, TOKENS
from support.processes import shoal
from support.services import LocalService, tokens_of

GREEDY = {"temperature": 0, **ANSWER}
PROMPT = TOKENS[:20]


@pytest.fixture(scope="module")
def service(tiny):
    with LocalService(tiny, prefill=0) as running:
        yield running


def test_the_options_are_those_of_the_request():
    prompts = {"prompt", "messages", "token_ids", "batch", "n"}
    assert {*client.Options.__annotations__, *prompts} == {
        *GenerateRequest.DESCRIPTOR.fields_by_name
    }


def test_every_call_and_every_kind_of_prompt(service, expected):
    with Client(service.address) as own:
        assert own.generate(PROMPT, **GREEDY).token_ids == expected(PROMPT)
        assert tokens_of(own.stream(PROMPT, **GREEDY)) == expected(PROMPT)
        chat = [{"role": "system", "content": "Be brief"}, Message(role="user", content="Hi")]
        tokens = own.tokenize(chat)
        answers = own.generate_many([chat, tokens, own.detokenize(tokens)], n=2, **GREEDY)
        assert [answer.token_ids for answer in answers] == [expected(tokens)] * 6
        assert own.generate("a", json_schema={"const": "é"}).text == '"é"'
        tools = [{"name": "f", "parameters": {"additionalProperties": False}}]
        assert own.generate(chat, tools=tools, tool_name="f").tool_calls[0].arguments == "{}"

        stream = own.stream("a", max_tokens=2000, ignore_eos=True)
        next(stream)
        stream.close()
        service.wait_for_rest()


def test_the_async_client_gives_the_same(service, expected):
    async def converse():
        async with AsyncClient(service.address) as own:
            assert (await own.generate(PROMPT, **GREEDY)).token_ids == expected(PROMPT)
            assert tokens_of([one async for one in own.stream(PROMPT, **GREEDY)]) == expected(
                PROMPT
            )
            assert tokens_of(await own.generate_many([PROMPT], **GREEDY)) == expected(PROMPT)
            assert await own.detokenize(await own.tokenize("é 🐟")) == "é 🐟"
            with pytest.raises(client.UnknownModelError):
                await anext(own.stream("a", model="other"))

    asyncio.run(converse())


def test_errors_have_types_and_name_the_option(service):
    with Client(service.address) as own:
        for options in ({"top_p": 2}, {"seed": 2**70}, {"stop": [1]}):
            with pytest.raises(InvalidRequestError, match=f"^{next(iter(options))}: "):
                own.generate("a", **options)
        with pytest.raises(TypeError, match="did you mean max_tokens"):
            own.generate("a", max_token=1)
    with Client(service.address, timeout_s=0.05) as own, pytest.raises(client.DeadlineError):
        own.generate("a", max_tokens=2000, ignore_eos=True)


def test_a_chat_on_the_command_line_keeps_its_turns(service, tmp_path):
    messages, answers = [{"role": "system", "content": "Be brief"}], []
    for text in ("One", "Two", "Three"):
        messages.append({"role": "user", "content": text})
        answers.append(service.generate(messages=messages, regex="[a-z]{12}").text)
        messages.append({"role": "assistant", "content": answers[-1]})
    flags = f"--grpc-port={service.grpc_port}", "--system=Be brief"
    done = shoal("generate", "One", "--chat", "--regex=[a-z]{12}", *flags, input="Two\r\n\nThree")
    assert done.stdout.splitlines() == answers, done.stderr

    (tmp_path / "schema").write_text(json.dumps({"const": 7}), "utf-16")
    assert shoal("generate", "a", "--json-schema", tmp_path / "schema", *flags).stdout == "7\n"


def test_tools_calls_and_content_parts_may_be_in_openais_shape(service):
    call = {"id": "1", "type": "function", "function": {"name": "f", "arguments": '{"a": 1}'}}
    parts = [{"type": "text", "text": "One"}, {"type": "text", "text": "Two"}]
    messages = [
        {"role": "developer", "content": parts},
        {"role": "assistant", "content": None, "tool_calls": [call], "reasoning_content": "So"},
        {"role": "tool", "tool_call_id": "1", "content": "Done", "annotations": []},
    ]
    tools = [
        {"type": "function", "function": {"name": name, "parameters": {"const": {}}}}
        for name in "fg"
    ]
    named = {"type": "function", "function": {"name": "g"}}
    image = {"type": "image_url", "image_url": {"url": "data:image/png;base64,AAAA"}}
    with Client(service.address) as own:
        assert (
            own.tokenize(messages) == service.http("/tokenize", {"messages": messages})[1]["tokens"]
        )
        [made] = own.generate(messages, tools=tools, tool_choice=named).tool_calls
        with pytest.raises(InvalidRequestError, match=r"messages\.0\.media\.0: .* text alone"):
            own.generate([{"role": "user", "content": [image]}])
    assert (made.name, made.arguments) == ("g", "{}")


def test_the_client_imports_neither_torch_nor_ray():
    script = "import sys, shoal.client; print({'torch', 'ray', 'transformers'} & {*sys.modules})"
    assert subprocess.check_output([sys.executable, "-P", "-c", script], text=True) == "set()\n"
